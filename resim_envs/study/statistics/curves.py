"""The mean learning curve of several runs, with its 95% band."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

MAX_POINTS = 200


class Trace(NamedTuple):
    """A run's smoothed `scores` at rising `positions`, which are transitions or seconds.

    If `extends_last_score`, the run keeps counting after its end: it stopped for a reason that depends on how well it
    learned, so to drop it would bias the mean.
    """

    positions: np.ndarray
    scores: np.ndarray
    extends_last_score: bool


def average_traces(traces: Sequence[Trace]) -> pd.DataFrame:
    """Return the columns `position`, `runs`, `mean`, `mean_low`, `mean_high` and `variance` of non-empty `traces`.

    A run's score at a position is the last one that it logged up to there. The curve starts where every run has a
    score. The band is Student's t interval of the mean, and is NaN for a single run.
    """
    start = max(trace.positions[0] for trace in traces)
    positions = np.unique(np.concatenate([trace.positions for trace in traces]))
    positions = positions[positions >= start]
    if len(positions) > MAX_POINTS:
        evenly_spaced = np.linspace(start, positions[-1], MAX_POINTS)
        positions = np.unique(positions[np.searchsorted(positions, evenly_spaced, side="right") - 1])
    scores = pd.DataFrame(np.column_stack([_sample_trace(trace, positions) for trace in traces]))
    run_counts, means, variances = scores.count(axis=1), scores.mean(axis=1), scores.var(axis=1)
    margins = stats.t.ppf(0.975, run_counts - 1) * np.sqrt(variances / run_counts)
    columns = {"mean": means, "mean_low": means - margins, "mean_high": means + margins, "variance": variances}
    return pd.DataFrame({"position": positions, "runs": run_counts, **columns})


def _sample_trace(trace: Trace, positions: np.ndarray) -> np.ndarray:
    scores = trace.scores[np.searchsorted(trace.positions, positions, side="right") - 1]
    return np.where(trace.extends_last_score | (positions <= trace.positions[-1]), scores, np.nan)
