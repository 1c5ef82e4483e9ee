"""The measures of one learning curve, as pure functions. `solved` and `tf` follow Scholte (2022), section 4.1."""

import math
from typing import NamedTuple

import numpy as np

FINAL_FRACTION = 0.1


class Curve(NamedTuple):
    """A run's scored epochs: the transitions and seconds so far, the mean score, and the number of episodes."""

    steps: np.ndarray
    seconds: np.ndarray
    scores: np.ndarray
    episodes: np.ndarray


class Criterion(NamedTuple):
    """How one run is judged. `metric` is a column of its log, and `threshold` is NaN if none is known.

    If `needs_full_window`, one epoch at the threshold does not solve: the mean of `window` episodes must reach it.
    """

    metric: str
    threshold: float
    floor: float
    window: int
    needs_full_window: bool

    @property
    def is_evaluation(self) -> bool:
        """Whether the scores come from periodic evaluation, which is sparse and not evenly spaced."""
        return self.metric.startswith("eval_")


class Measures(NamedTuple):
    """The measures of one run. NaN stands for a threshold that is unknown or never reached, or for no episodes."""

    solved: float
    tf: float
    first_hit: float
    steps_to_threshold: float
    seconds_to_threshold: float
    final_score: float


def compute_measures(curve: Curve, transitions: float, criterion: Criterion) -> Measures:
    """Judge the `curve` of a run of `transitions`.

    `tf` is the fraction of epochs that score at least the threshold, and `first_hit` the transitions at the end of the
    first. One lucky epoch decides that, so `steps_to_threshold` uses the mean over `criterion.window` episodes. An
    evaluation stands for the transitions up to the next one.
    """
    final_score, trailing_means = math.nan, compute_trailing_mean(curve, criterion.window)
    if len(curve.steps) and criterion.is_evaluation:
        final_score = float(trailing_means[-1])
    elif len(curve.steps):
        is_final = curve.steps >= min(curve.steps[-1], math.floor((1 - FINAL_FRACTION) * transitions) + 1)
        final_score = float(np.average(curve.scores[is_final], weights=curve.episodes[is_final]))
    if math.isnan(criterion.threshold):
        return Measures(math.nan, math.nan, math.nan, math.nan, math.nan, final_score)
    is_hit = curve.scores >= criterion.threshold
    # The margin absorbs the rounding of cumulative sums, where the threshold is the best possible score.
    is_reached = trailing_means >= criterion.threshold - 1e-9
    is_reached &= np.cumsum(curve.episodes) >= criterion.window
    tf = float(is_hit.mean()) if len(is_hit) else math.nan
    if criterion.is_evaluation and len(is_hit):
        tf = float(np.diff(curve.steps, append=transitions) @ is_hit / max(transitions, 1))
    return Measures(
        solved=float((is_reached if criterion.needs_full_window else is_hit).any() and final_score > criterion.floor),
        tf=tf,
        first_hit=_get_first(curve.steps, is_hit),
        steps_to_threshold=_get_first(curve.steps, is_reached),
        seconds_to_threshold=_get_first(curve.seconds, is_reached),
        final_score=final_score,
    )


def _get_first(values: np.ndarray, mask: np.ndarray) -> float:
    return float(values[mask.argmax()]) if mask.any() else math.nan


def compute_trailing_mean(curve: Curve, window: int) -> np.ndarray:
    """Return, for each epoch, the mean score of the fewest latest epochs with `window` episodes, or else of all."""
    episodes = np.concatenate([[0], np.cumsum(curve.episodes)])
    totals = np.concatenate([[0], np.cumsum(curve.scores * curve.episodes)])
    start = np.maximum(np.searchsorted(episodes, episodes[1:] - window, side="right") - 1, 0)
    return (totals[1:] - totals[start]) / (episodes[1:] - episodes[start])
