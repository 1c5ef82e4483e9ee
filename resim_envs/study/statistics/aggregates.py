"""Methods compared across tasks, on their runs' normalized final scores."""

import itertools
from collections.abc import Mapping

import numpy as np
import pandas as pd

from resim_envs.study.factors import TASK, UNSET
from resim_envs.study.statistics import estimates
from resim_envs.study.statistics.cells import Cells
from resim_envs.study.statistics.scoring import get_score_type

MAX_METHODS_FOR_ALL_PAIRS = 5
PROFILE_POINTS = 101

MethodScores = Mapping[str, Mapping[str, np.ndarray]]
"""The normalized final scores of the runs, by method and task."""


def normalize_scores(cells: Cells) -> tuple[MethodScores, pd.DataFrame]:
    """Return the normalized scores, and a table of the scores that map to 0 and to 1 on each task.

    Those are the runs' own `score_min` and `score_max`, or else the task's lowest and highest final score. Runs of one
    task that have different types of score count as different tasks.
    """
    runs = pd.concat(
        group.reindex(columns=["final_score", "metric", "score_min", "score_max"]).assign(
            task=cells.get_levels(cell).get(TASK, UNSET), method=cells.format_label(cell, cells.method_factors)
        )
        for cell, group in cells.runs.items()
    ).dropna(subset="final_score")
    score_types = runs["metric"].map(lambda metric: get_score_type(str(metric)))
    has_several_types = score_types.groupby(runs[TASK]).transform("nunique") > 1
    runs[TASK] = runs[TASK].mask(has_several_types, runs[TASK] + " (" + score_types + ")")
    scores: dict[str, dict[str, np.ndarray]] = {method: {} for method in runs["method"].unique()}
    ranges = []
    for task, task_runs in runs.groupby(TASK, sort=False):
        low, high = task_runs["score_min"].min(), task_runs["score_max"].max()
        if not low < high:
            low, high = task_runs["final_score"].min(), task_runs["final_score"].max()
        ranges.append({TASK: task, "score_min": low, "score_max": high})
        for method, method_runs in task_runs.groupby("method"):
            scores[method][task] = (method_runs["final_score"].to_numpy() - low) / (high - low or 1)
    return scores, pd.DataFrame(ranges)


def select_common_tasks(scores: MethodScores) -> MethodScores:
    """Return the largest block of methods and tasks in which every method ran on every task.

    A mean over other tasks would not be comparable. Blocks of several methods come first.
    """

    def select_block(tasks: list[str]) -> MethodScores:
        return {
            method: {task: task_scores[task] for task in tasks}
            for method, task_scores in scores.items()
            if task_scores.keys() >= set(tasks)
        }

    def rank_block(block: MethodScores) -> tuple[bool, int]:
        return len(block) > 1, sum(map(len, block.values()))

    return max((select_block(list(task_scores)) for task_scores in scores.values()), key=rank_block)


def tabulate_interquartile_means(scores: MethodScores) -> pd.DataFrame:
    """Return a row for each method."""
    return pd.DataFrame(
        {"method": method, "tasks": len(task_scores), "runs": sum(map(len, task_scores.values()))}
        | estimates.estimate_interquartile_mean(list(task_scores.values())).to_columns("iqm")
        for method, task_scores in scores.items()
    )


def tabulate_performance_profiles(scores: MethodScores) -> pd.DataFrame:
    """Return a row for each method and each of `PROFILE_POINTS` thresholds, which span 0 to 1 and all scores."""
    all_scores = np.concatenate([values for task_scores in scores.values() for values in task_scores.values()])
    thresholds = np.linspace(min(0, all_scores.min()), max(1, all_scores.max()), PROFILE_POINTS)
    return pd.concat(
        pd.DataFrame(
            {"method": method, "normalized_score": thresholds}
            | estimates.estimate_performance_profile(list(task_scores.values()), thresholds).to_columns("fraction")
        )
        for method, task_scores in scores.items()
    )


def tabulate_improvement_probabilities(scores: MethodScores, baseline: str) -> pd.DataFrame:
    """Return a row for each pair of methods, over their common tasks; of many methods, those with `baseline`."""
    methods = sorted(scores, key=lambda method: method != baseline)
    rows = []
    for second, first in itertools.combinations(methods, 2):
        tasks = [task for task in scores[first] if task in scores[second]]
        if tasks and (second == methods[0] or len(methods) <= MAX_METHODS_FOR_ALL_PAIRS):
            estimate = estimates.estimate_improvement_probability(
                [scores[first][task] for task in tasks], [scores[second][task] for task in tasks]
            )
            rows.append({"method": first, "against": second, "tasks": len(tasks)} | estimate.to_columns("probability"))
    return pd.DataFrame(rows)
