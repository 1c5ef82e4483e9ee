"""The table of runs, which is all that the statistics see, whether it came from a directory or a file."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from resim_envs.study.factors import format_level
from resim_envs.study.name_validation import require_known
from resim_envs.study.statistics.measures import Curve, Measures

NUMBER_COLUMNS = ("transitions", "seconds", "threshold", *Measures._fields, "score_min", "score_max")
RESERVED_COLUMNS = ("run", "part", "seed", "finished", "failed", "metric", *NUMBER_COLUMNS)
"""Every other column is a factor."""

Filter = Mapping[str, Sequence[str]]
"""The accepted levels by column, as typed: an entry is a level, or several that commas separate."""


class RunHistory(NamedTuple):
    """A run's `progress.csv` with a column `score`, and the smoothed `curve` of its `metric`.

    `has_stopped_early` means that it failed or stopped at its target, so that its length depends on how it learned.
    """

    log: pd.DataFrame
    metric: str
    curve: Curve
    has_stopped_early: bool


@dataclasses.dataclass
class Results:
    """`runs` has the factors and `seed` as text, and those of `RESERVED_COLUMNS` that are known.

    `histories` are by row label, and only a directory gives them. `notes` say, by part, how the runs were judged.
    `analysis` is the study's table of that name.
    """

    title: str
    runs: pd.DataFrame
    description: str = ""
    analysis: dict[str, Any] = dataclasses.field(default_factory=dict)
    notes: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    histories: dict[int, RunHistory] = dataclasses.field(default_factory=dict)

    def join_logs(self) -> pd.DataFrame:
        """Return the rows of all logs, each with its run's name, part, levels and seed."""
        labels = self.runs.filter(["run", "part", *list_factors(self.runs), "seed"])
        if not self.histories:
            return labels[:0]
        logs = pd.concat({label: history.log for label, history in self.histories.items()}).droplevel(1)
        return labels.merge(logs, left_index=True, right_index=True, suffixes=("_level", "")).reset_index(drop=True)


def list_factors(runs: pd.DataFrame) -> list[str]:
    """Return the names of the factor columns."""
    return [column for column in runs.columns if column not in RESERVED_COLUMNS]


def match_levels(runs: pd.DataFrame, column: str, text: str) -> list[str]:
    """Return the levels of `column` that `text` names. A level that is spelt exactly beats an equal number."""
    levels = list(runs[column].unique())
    if text in levels:
        return [text]
    matches = []
    for name in (format_level(column, item.strip()) for item in text.split(",")):
        numbers = pd.to_numeric(pd.Series(levels), errors="coerce")
        is_equal = (numbers == pd.to_numeric(name, errors="coerce")) | (pd.Series(levels).str.lower() == name.lower())
        if name not in levels and is_equal.sum() == 1:
            name = levels[is_equal.argmax()]
        require_known(name, levels, f"level of {column}")
        matches.append(name)
    return matches


def select_runs(runs: pd.DataFrame, where: Filter) -> pd.DataFrame:
    """Return the rows that have one of the given levels in each named column. Raises `ValueError` if none has."""
    for column, texts in where.items():
        require_known(column, [name for name in ("part", *list_factors(runs), "seed") if name in runs], "column")
        runs = runs[runs[column].isin([level for text in texts for level in match_levels(runs, column, text)])]
    return runs
