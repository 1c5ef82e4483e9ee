"""Interleaved timing: contenders alternate in short rounds, so a change in the machine's load affects them all."""

import csv
import os
import platform
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

Work = Callable[[], int]
"""Runs a short workload, and returns its step count."""


class Row(NamedTuple):
    """One line of a table: the rates or seconds of two contenders in each round."""

    label: str
    reference_label: str
    actual: np.ndarray
    reference: np.ndarray
    unit: str = "steps/s"

    def __str__(self) -> str:
        ratios = self.reference / self.actual if self.unit == "s" else self.actual / self.reference
        low, ratio, high = (f"{each:.3g}" for each in np.percentile(ratios, [25, 50, 75]))
        actual, reference = (
            f"{float(f'{np.median(each):.3g}'):,.10g} {self.unit}" for each in (self.actual, self.reference)
        )
        return f"| {self.label} | {actual} | {self.reference_label} | {reference} | **{ratio}x** ({low} to {high}) |"


HEADER = "| What | Ours | Beside | Theirs | Ratio (quartiles) |\n|---|---|---|---|---|"


def measure_rates(contenders: Mapping[str, Work], rounds: int, seconds: float = 0.1) -> dict[str, np.ndarray]:
    """Return each contender's steps a second in each round, by the wall clock. A first round warms up."""
    rates = {name: np.empty(rounds + 1) for name in contenders}
    for round_index in range(rounds + 1):
        for name, work in contenders.items():
            start, steps = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - start) < seconds:
                steps += work()
            rates[name][round_index] = steps / elapsed
    return {name: each[1:] for name, each in rates.items()}


def read_step_rate(run_directory: str, first_row: int) -> float:
    """Return a run's steps a second, from the row `first_row` of its progress.csv to the last."""
    rows = list(csv.DictReader(Path(run_directory, "progress.csv").read_text().splitlines()))
    steps, seconds = (float(rows[-1][name]) - float(rows[first_row][name]) for name in ("global_step", "seconds"))
    return steps / seconds


def describe_machine() -> str:
    """Describe the processor, and the Python."""
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = match[1] if (match := re.search(r"model name\s*: (.*)", info)) else platform.machine()
    vectors = next((f" with {each}" for each in ("avx512f", "avx2") if each in info), "")
    return f"{os.cpu_count()} cores of {name}{vectors}, Python {platform.python_version()}"
