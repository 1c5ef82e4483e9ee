"""Measure every row of the speed table beside its peer, and print the table. Use an idle machine.

    python benchmarks/speed.py [--parts stepping snapshot_costs training race] [--out TABLE.md]

It needs the extras `atari`, `sb3` and `benchmarks`. The race takes about ten minutes, and the rest five.
"""

import importlib
from pathlib import Path
from typing import Literal, get_args

import tyro
from timing import HEADER, describe_machine

Part = Literal["stepping", "snapshot_costs", "training", "race"]


def main(parts: tuple[Part, ...] = get_args(Part), rounds: int = 9, out: Path | None = None) -> None:
    """Measure the rows of `parts`, each for `rounds` rounds."""
    rows = [str(row) for part in parts for row in importlib.import_module(part).measure_rows(rounds)]
    table = "\n".join([HEADER, *rows, "", f"Measured on {describe_machine()}.", ""])
    print(table)
    if out:
        out.write_text(table, encoding="utf-8")


if __name__ == "__main__":
    tyro.cli(main)
