"""Choosing the metric and the threshold that a run is judged by."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pandas as pd

from resim_envs.study.factors import TASK, UNSET, format_level
from resim_envs.study.report.run_loader import RunData
from resim_envs.study.statistics.measures import Criterion
from resim_envs.study.statistics.scoring import SCORE_TYPES, get_score_type

SUCCESS_THRESHOLD = 0.9
BENCHMARK_THRESHOLD = 24.0
"""The return at which the sparse reacher counts as solved."""
TRAINING_WINDOW, EVALUATION_WINDOW = 100, 20


class TaskEvidence(NamedTuple):
    """What the runs of a task show of it, for those that record no criterion of their own.

    A task may report success only when it occurs, so a run that never succeeds cannot tell that the task has the key.
    """

    level: str
    reports_success: bool
    lowest_score: float
    highest_score: float


def collect_evidence(level: str, runs: Iterable[RunData]) -> TaskEvidence:
    """Return the evidence of the `runs` of the task `level`."""
    reports_success, extremes = False, []
    for run in runs:
        reports_success |= _has_values(run.log, "eval_success") or _has_values(run.log, "primary_success")
        scores = run.log.get(_choose_metric(run, run.scoring.score or "return"), pd.Series(dtype=float))
        extremes += [scores[np.isfinite(scores)].min(), scores[np.isfinite(scores)].max()]
    return TaskEvidence(level, reports_success, pd.Series(extremes).min(), pd.Series(extremes).max())


def choose_criterion(run: RunData, task: TaskEvidence) -> Criterion:
    """Return the run's `scoring`, completed from its target, or else from its task."""
    scoring = run.scoring
    metric = _choose_metric(run, scoring.score or _choose_score_type(run, task))
    threshold = scoring.threshold
    if threshold is None:
        threshold = get_target(run, get_score_type(metric))
    if threshold is None:
        threshold = _get_default_threshold(run, task, get_score_type(metric))
    is_evaluation = metric.startswith("eval_")
    # An epoch may contain one episode, so where one success is the highest score it must not decide.
    is_binary = get_score_type(metric) == "success" or (0 <= task.lowest_score <= task.highest_score <= 1)
    return Criterion(
        metric,
        threshold,
        floor=scoring.floor if scoring.floor is not None else 0.0 if threshold > 0 else -math.inf,
        window=scoring.window or (EVALUATION_WINDOW if is_evaluation else TRAINING_WINDOW),
        needs_full_window=is_evaluation or (is_binary and "primary_episodes" in run.log),
    )


def get_target(run: RunData, score_type: str) -> float | None:
    """Return the run's `--target-return` or `--target-success`."""
    target = run.flags.get(f"target_{score_type}")
    return target if isinstance(target, int | float) else None


def _choose_score_type(run: RunData, task: TaskEvidence) -> str:
    target_success = get_target(run, "success")
    if target_success is not None and run.scoring.threshold in (None, target_success):
        return "success"
    has_return_threshold = (run.scoring.threshold, get_target(run, "return")) != (None, None)
    return "success" if task.reports_success and not (has_return_threshold or _is_benchmark(run, task)) else "return"


def _choose_metric(run: RunData, score: str) -> str:
    if score not in SCORE_TYPES:
        return score
    is_evaluated = _has_values(run.log, "eval_return") or _has_values(run.log, "eval_success")
    return f"eval_{score}" if is_evaluated and f"eval_{score}" in run.log else f"primary_{score}"


def _get_default_threshold(run: RunData, task: TaskEvidence, score_type: str) -> float:
    if score_type == "success":
        return SUCCESS_THRESHOLD
    if score_type == "return" and _is_benchmark(run, task):
        return BENCHMARK_THRESHOLD
    spec = gym.registry.get(str(run.flags.get("env_id", task.level)).rpartition(":")[2])
    if score_type == "return" and spec and spec.reward_threshold is not None:
        return spec.reward_threshold
    if not run.flags and 0 <= task.lowest_score <= task.highest_score <= 1:
        return SUCCESS_THRESHOLD
    # A user's script that names no task and reaches the benchmark's threshold is assumed to run the benchmark.
    names_task = "env_id" in run.flags or task.level != UNSET
    return BENCHMARK_THRESHOLD if not names_task and task.highest_score >= BENCHMARK_THRESHOLD else math.nan


def _is_benchmark(run: RunData, task: TaskEvidence) -> bool:
    return bool(re.fullmatch(r"exp\d", format_level(TASK, run.flags.get("env_id", task.level))))


def _has_values(log: pd.DataFrame, column: str) -> bool:
    return column in log and bool(log[column].notna().any())
