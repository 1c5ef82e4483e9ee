"""Studies: sweeps of runs, their statistics, and the report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["ResultFrames", "load_results"]


class ResultFrames(NamedTuple):
    """The data frames that `load_results` returns."""

    runs: pd.DataFrame
    """One row for each run, with the columns of the report's `runs.csv`."""
    curves: pd.DataFrame
    """One row for each epoch of each run: `run`, `part`, the factors, `seed`, `score` and its `progress.csv` row."""


def load_results(
    source: str | PathLike[str],
    *,
    budget: int | None = None,
    where: Mapping[str, Any] | None = None,
    **scoring: Any,
) -> ResultFrames:
    """Return the runs and the learning curves in `source`, as `resim report` measures them.

    Args:
        source: A sweep's directory, a directory of runs, or a CSV table, which has no curves.
        budget: The number of transitions at which to truncate every run.
        where: The level, or list of levels, that a run must have in each named column.
        scoring: The report's `threshold`, `floor`, `score`, `window` and `score_range`.
    """
    # Imported here, so that a sweep's processes do not load pandas.
    from resim_envs.study.factors import format_level, normalize_column_name
    from resim_envs.study.report.source import read_source

    levels: dict[str, Sequence[str]] = {}
    for name, values in (where or {}).items():
        column = normalize_column_name(name)
        levels[column] = [format_level(column, v) for v in (values if isinstance(values, list | tuple) else [values])]
    results = read_source(Path(source), scoring, budget, levels)
    return ResultFrames(results.runs.reset_index(drop=True), results.join_logs())
