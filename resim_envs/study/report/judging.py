"""From a run's log to its row in the table of runs."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from resim_envs.study.report.criteria import TRAINING_WINDOW, choose_criterion, collect_evidence, get_target
from resim_envs.study.report.results import RunHistory
from resim_envs.study.report.run_loader import RunData
from resim_envs.study.statistics.measures import Criterion, Curve, Measures, compute_measures, compute_trailing_mean
from resim_envs.study.statistics.scoring import SCORE_TYPES, get_score_type


class Judgment(NamedTuple):
    """A run's columns in the table of runs, its history if it has a log, and the `rule` that decided `solved`."""

    row: dict[str, Any]
    history: RunHistory | None
    rule: str | None
    warnings: list[str]


def judge_runs(runs: Mapping[int, RunData], tasks: pd.Series, budget: int | None) -> dict[int, Judgment]:
    """Judge each of `runs` at its own length, or at `budget` if that is less. `tasks` has the same labels."""
    judgments = {}
    for task, labels in tasks[list(runs)].groupby(tasks, sort=False).groups.items():
        evidence = collect_evidence(task, [runs[label] for label in labels])
        for label in labels:
            judgments[label] = _judge_run(runs[label], choose_criterion(runs[label], evidence), budget or math.inf)
        # A failed run may have recorded nothing, so it is unsolved only where its task has a threshold.
        rows = [judgments[label].row for label in labels]
        if all(math.isnan(row.get("threshold", math.nan)) for row in rows) and any(row["finished"] for row in rows):
            for row in rows:
                row["solved"] = math.nan
    return judgments


def _judge_run(run: RunData, criterion: Criterion, budget: float) -> Judgment:
    length = run.log["global_step"].max() if len(run.log) else math.nan
    log = run.log[run.log["global_step"] <= budget]
    full_curve = _extract_curve(log, criterion)
    is_finite, is_infinite = np.isfinite(full_curve.scores), np.isinf(full_curve.scores)
    curve = Curve(*(values[is_finite] for values in full_curve))
    has_diverged = bool(is_infinite[is_finite | is_infinite][-1:].any())
    # What happened after the budget does not count.
    has_failed = (run.has_failed and not length >= budget) or (run.is_finished and has_diverged)
    is_finished = (run.is_finished or run.has_failed) and not has_failed
    has_reached_target = length <= budget and _has_stopped_at_target(run)

    warnings = []
    if is_infinite.any():
        consequence = "It ends so, and counts as failed" if has_diverged else "Those epochs are skipped"
        warnings.append(
            f"Warning: {run.name} has an infinite {criterion.metric} in {is_infinite.sum()} epochs. {consequence}."
        )
    if is_finished and not len(curve.steps):
        warnings.append(f"Warning: {run.name} has no {criterion.metric}, so it has no curve and no final score.")
    smoothed_curve = curve._replace(scores=compute_trailing_mean(curve, criterion.window))
    history = RunHistory(
        log.assign(score=full_curve.scores), criterion.metric, smoothed_curve, has_failed or has_reached_target
    )
    row: dict[str, Any] = {"finished": is_finished, "failed": has_failed}
    if not (is_finished or has_failed):
        return Judgment(row, history if len(log) else None, None, warnings)

    transitions = min(length, budget)
    measures, rule = compute_measures(curve, transitions, criterion), _describe_criterion(criterion)
    if _is_run_target(run, criterion):
        measures, rule = _apply_target(run, criterion, measures, has_reached_target, rule)
    if has_reached_target:
        measures = measures._replace(tf=math.nan)
    if has_failed:
        measures = Measures(0.0, math.nan, math.nan, math.nan, math.nan, measures.final_score)
    score_range = run.scoring.score_range or ((0, 1) if get_score_type(criterion.metric) == "success" else (None, None))
    seconds = log["seconds"].max() if "seconds" in log else math.nan
    row |= {
        "transitions": transitions,
        "seconds": run.final_metrics.get("seconds", seconds) if length <= budget else seconds,
    }
    row |= measures._asdict() | dict(zip(("score_min", "score_max"), score_range, strict=True))
    if len(run.log):
        row |= {"metric": criterion.metric, "threshold": criterion.threshold}
    return Judgment(row, history if len(log) else None, rule if is_finished else None, warnings)


def _extract_curve(log: pd.DataFrame, criterion: Criterion) -> Curve:
    """Return a point for each row of `log`, whose score is NaN if no episode ended."""

    def get_column(name: str, default: float = math.nan) -> np.ndarray:
        return log[name].to_numpy() if name in log else np.full(len(log), default, float)

    source = "eval" if criterion.is_evaluation else "primary"
    scores = get_column(criterion.metric)
    episodes = get_column(f"{source}_episodes", criterion.window if criterion.is_evaluation else 1)
    if criterion.metric == f"{source}_success" and criterion.metric in log:
        # An episode that reports no success has failed.
        scores = np.where(np.isnan(scores) & ~np.isnan(get_column(f"{source}_return")), 0, scores)
    scores = np.where(np.isfinite(episodes) & (episodes > 0), scores, math.nan)
    return Curve(get_column("global_step"), get_column("seconds"), scores, episodes)


def _has_stopped_at_target(run: RunData) -> bool:
    if "solved" in run.final_metrics:
        return bool(run.final_metrics["solved"])
    # Format 1 does not record why a run ended. It was the target if the budget had room for another epoch.
    total_timesteps = run.flags.get("total_timesteps")
    has_target = any(get_target(run, score_type) is not None for score_type in SCORE_TYPES)
    if not (run.is_finished and has_target and isinstance(total_timesteps, int)):
        return False
    steps = run.log["global_step"].to_numpy()
    return bool(steps[-1] + np.diff(steps, prepend=0).max() <= total_timesteps)


def _is_run_target(run: RunData, criterion: Criterion) -> bool:
    """Return whether `criterion` is the one that the run stops at: by evaluation, or in format 1 by training."""
    is_same_window = run.scoring.window in (None, TRAINING_WINDOW)
    is_same_source = criterion.is_evaluation == ("solved" in run.final_metrics or run.has_failed)
    return (
        is_same_window and is_same_source and criterion.threshold == get_target(run, get_score_type(criterion.metric))
    )


def _apply_target(
    run: RunData, criterion: Criterion, measures: Measures, has_reached_target: bool, rule: str
) -> tuple[Measures, str]:
    """Return `measures` and `rule` with the run's own verdict, which rests on more than its log shows."""
    if criterion.is_evaluation:
        rule = f"A run solves if fresh episodes confirmed its target, an {criterion.metric} of {criterion.threshold:g}."
        measures = measures._replace(solved=0.0, steps_to_threshold=math.nan, seconds_to_threshold=math.nan)
    # In format 1 the agent averaged single episodes, while the mean of full epochs can fall just short.
    if has_reached_target and math.isnan(measures.steps_to_threshold):
        last_row = run.log.iloc[-1]
        steps = run.final_metrics.get("solved_step") or last_row["global_step"]
        seconds = run.final_metrics.get("solved_seconds") or last_row.get("seconds", math.nan)
        if criterion.is_evaluation or not math.isnan(measures.first_hit):
            first_hit = np.fmin(measures.first_hit, steps)
            measures = Measures(1.0, math.nan, first_hit, steps, seconds, measures.final_score)
    return measures, rule


def _describe_criterion(criterion: Criterion) -> str:
    if math.isnan(criterion.threshold):
        return f"No threshold is known, so runs are compared by their {criterion.metric} alone; give --threshold."
    mean = f"the mean {criterion.metric} of the last {criterion.window} episodes"
    ending = f", and its final score is above {criterion.floor:g}" if math.isfinite(criterion.floor) else ""
    if criterion.needs_full_window:
        return f"A run solves if {mean} reaches {criterion.threshold:g}{ending}."
    return (
        f"A run solves if some epoch's {criterion.metric} is at least {criterion.threshold:g}{ending}. "
        f"Steps to the threshold use {mean}."
    )


def describe_rules(judgments: Mapping[int, Judgment], tasks: pd.Series | None, budget: int | None) -> list[str]:
    """Return a note for each rule that `judgments` followed, with its tasks if there are several rules."""
    rule_tasks: dict[str, dict[str, None]] = {}
    for label, judgment in judgments.items():
        if judgment.rule:
            rule_tasks.setdefault(judgment.rule, {}).update({} if tasks is None else {tasks[label]: None})
    notes = [
        f"{', '.join(names)}: {rule}" if names and len(rule_tasks) > 1 else rule for rule, names in rule_tasks.items()
    ]
    if budget:
        return [*notes, f"Runs are truncated at {budget:,} transitions. A shorter run is judged where it ended."]
    return notes
