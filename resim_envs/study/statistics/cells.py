"""A part's runs grouped by their factors into cells, and the effect of a contrast between cells."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from resim_envs.study.factors import TASK, UNSET
from resim_envs.study.statistics.analysis import MEASURES
from resim_envs.study.statistics.estimates import Estimate, estimate_mean_contrast, estimate_rate_contrast
from resim_envs.study.statistics.scoring import get_score_type

MAX_CELLS = 500

Cell = tuple[str, ...]
"""A level for each factor."""
CellWeights = dict[Cell, float]

_SELF_EXPLANATORY_FACTORS = (TASK, "algo", "method")


@dataclasses.dataclass(frozen=True)
class Effect:
    """A contrast on one measure. `verdict` is better, worse or unclear, by the interval; `note` says what limits it."""

    estimate: Estimate
    verdict: str
    note: str


def get_done_mask(runs: pd.DataFrame) -> pd.Series:
    """Return which `runs` have a result: those that finished and those that failed."""
    return runs["finished"] | runs["failed"]


class Cells:
    """The runs of each cell, in order of first appearance: all in `planned_runs`, those that ended in `runs`.

    `varying` are the factors that tell cells apart. A factor that follows from the task, such as a budget for each
    task, is not among them.
    """

    def __init__(self, runs: pd.DataFrame, factors: list[str]) -> None:
        groups = runs.groupby(factors or np.zeros(len(runs)), sort=False)
        if groups.ngroups > MAX_CELLS:
            raise ValueError(
                f"the factors {', '.join(factors)} make {groups.ngroups:,} cells, and the limit is {MAX_CELLS}; "
                "choose fewer with --factors, or fewer runs with --where"
            )
        self.factors = factors
        self.planned_runs = {key if factors else (): group for key, group in groups}
        done_runs = {cell: group[get_done_mask(group)] for cell, group in self.planned_runs.items()}
        self.runs = {cell: group for cell, group in done_runs.items() if len(group)}
        tasks = runs.groupby(runs[TASK] if TASK in factors else np.zeros(len(runs)))
        self.varying = [name for name in factors if np.max((runs if name == TASK else tasks)[name].nunique()) > 1]
        self.method_factors = [name for name in self.varying if name != TASK]
        self.measures = [
            name for name in MEASURES if name in runs and any(len(self.get_values(cell, name)) for cell in self.runs)
        ]

    def get_levels(self, cell: Cell) -> dict[str, str]:
        """Return the level of `cell` by factor."""
        return dict(zip(self.factors, cell, strict=True))

    def replace_levels(self, cell: Cell, levels: Mapping[str, str]) -> Cell:
        """Return the cell that has `levels` and is otherwise `cell`, or on another task its counterpart there."""
        replaced = {**self.get_levels(cell), **levels}
        if TASK in levels:
            for other in map(self.get_levels, self.runs):
                if all(other[name] == replaced[name] for name in {*self.varying, *levels}):
                    return tuple(other.values())
        return tuple(replaced.values())

    def format_label(self, cell: Cell, factors: Iterable[str] | None = None) -> str:
        """Return a short name for `cell`, from `factors` or else from all that vary."""
        displayed_factors = set(self.varying if factors is None else factors)
        fields = [
            level if factor in _SELF_EXPLANATORY_FACTORS else f"{factor}={level}"
            for factor, level in self.get_levels(cell).items()
            if factor in displayed_factors and level != UNSET
        ]
        return ", ".join(fields) or UNSET

    def get_values(self, cell: Cell, measure: str) -> np.ndarray:
        """Return `measure` for the runs of `cell`: TF of those that solve, and infinity for a threshold not reached."""
        runs = self.runs[cell]
        if measure.endswith("_to_threshold"):
            return runs.loc[runs["solved"].notna(), measure].fillna(math.inf).to_numpy()
        return (runs[runs["solved"] == 1] if measure == "tf" else runs)[measure].dropna().to_numpy()

    def tabulate(self, describe_cell: Callable[[Cell], Mapping[str, Any]]) -> pd.DataFrame:
        """Return a row for each cell with done runs: its levels, and the columns of `describe_cell`."""
        metrics = pd.DataFrame([describe_cell(cell) for cell in self.runs])
        levels = pd.DataFrame([self.get_levels(cell) for cell in self.runs])
        return levels.merge(metrics, left_index=True, right_index=True, suffixes=("_level", ""))

    def estimate_effect(self, weights: CellWeights, measure: str) -> Effect:
        """Return the weighted sum of the cells' means. For steps it is of their logarithms, and given as a ratio."""
        groups, signs = [self.get_values(cell, measure) for cell in weights], np.array(list(weights.values()))
        if not all(map(len, groups)):
            has_unsolved_cell = measure == "tf" and not all(self.get_values(cell, "solved").any() for cell in weights)
            return Effect(
                Estimate(), "", "a cell has no solving run" if has_unsolved_cell else f"a cell has no {measure}"
            )
        if self._mixes_criteria(weights, measure):
            return Effect(Estimate(), "", "the cells have different scores or thresholds")
        if measure == "steps_to_threshold":
            return self._estimate_steps_ratio(weights, groups, signs)
        estimate = (estimate_rate_contrast if measure == "solved" else estimate_mean_contrast)(groups, signs)
        return _judge_effect(estimate, estimate.low > 0, estimate.high < 0, "")

    def _mixes_criteria(self, cells: Iterable[Cell], measure: str) -> bool:
        """Return whether `cells` of one task were judged differently, so that `measure` cannot compare them."""
        criteria: dict[str | None, set[str]] = {}
        for cell in cells:
            runs, task_criteria = self.runs[cell], criteria.setdefault(self.get_levels(cell).get(TASK), set())
            if (column := "metric" if measure == "final_score" else "threshold") in runs:
                task_criteria.update(get_score_type(str(value)) for value in runs[column].dropna().unique())
        return any(len(task_criteria) > 1 for task_criteria in criteria.values())

    def _estimate_steps_ratio(self, weights: CellWeights, groups: list[np.ndarray], signs: np.ndarray) -> Effect:
        is_reached = np.array([np.isfinite(group).any() for group in groups])
        if not (is_reached[signs > 0].any() and is_reached[signs < 0].any()):
            return Effect(Estimate(), "", "one side never reaches the threshold")
        budgets = [self._get_budget(cell) for cell in weights]
        logs = [np.log(np.where(np.isinf(group), budget, group)) for group, budget in zip(groups, budgets, strict=True)]
        if any(np.isnan(group).any() for group in logs):
            return Effect(Estimate(), "", "some runs never reach the threshold, and their length is unknown")
        capped_count = sum(int(np.isinf(group).sum()) for group in groups)
        note = f"{capped_count} of {sum(map(len, groups))} runs count at their budget" if capped_count else ""
        ratio = Estimate(*np.exp(estimate_mean_contrast(logs, signs)))
        return _judge_effect(ratio, ratio.high < 1, ratio.low > 1, note)

    def _get_budget(self, cell: Cell) -> float:
        """Return the length of the cell's longest run, or of its task's if one failed, which must not count as fast."""
        groups = self.runs.values() if self.runs[cell]["failed"].any() else [self.runs[cell]]
        task = self.get_levels(cell).get(TASK)
        runs = pd.concat(group for group in groups if task is None or group[TASK].iloc[0] == task)
        return runs["transitions"].max() if "transitions" in runs else math.nan


def _judge_effect(estimate: Estimate, is_better: bool, is_worse: bool, note: str) -> Effect:
    if math.isnan(estimate.low):
        return Effect(estimate, "", note or "too few runs, or no variance, for an interval")
    return Effect(estimate, "better" if is_better else "worse" if is_worse else "unclear", note)
