"""What the search has seen: a uniform sample of its steps, and the range of each feature."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

MIN_SAMPLE_SIZE, MAX_SAMPLE_SIZE = 16, 2048
MAX_SAMPLE_BYTES = 2**23


class Coverage(NamedTuple):
    """A sample of observations, and their features without noise. Those that are hardest to change come first."""

    observations: Any
    steps: NDArray[np.int64]
    """The step count at which each observation was seen."""
    names: list[str]
    features: NDArray[np.float64]
    """One row for each observation."""
    lows: NDArray[np.float64]
    """The least value of each feature, over all steps."""
    highs: NDArray[np.float64]
    trajectory_features: NDArray[np.float64]
    """One row for each observation of the best trajectory; none if there is no trajectory."""


class StepSample:
    """A reservoir sample of encoded steps."""

    def __init__(self, row: bytes, features: NDArray[np.float64], rng: np.random.Generator) -> None:
        self.rows, self.steps = [row], [0]
        self._capacity = min(max(MAX_SAMPLE_BYTES // len(row), MIN_SAMPLE_SIZE), MAX_SAMPLE_SIZE)
        self._batch_count, self._rng = 0, rng
        self.lows, self.highs = features.copy(), features.copy()
        """The extreme features of each sub-environment."""

    def add_batch(self, rows: list[bytes], features: NDArray[np.float64], step_count: int) -> None:
        """Offer one sub-environment's step to the sample, and extend the ranges by all."""
        np.minimum(self.lows, features, out=self.lows)
        np.maximum(self.highs, features, out=self.highs)
        self._batch_count += 1
        index = len(self.rows) if len(self.rows) < self._capacity else int(self._rng.random() * self._batch_count)
        if index < self._capacity:
            self.rows[index : index + 1] = [rows[self._batch_count % len(rows)]]
            self.steps[index : index + 1] = [step_count]


def rank_features(features: NDArray[np.float64], step_sizes: NDArray[np.float64]) -> NDArray[np.intp]:
    """Return the indices of the columns: those with more than two values first, then by their spread in steps."""
    spreads = features.std(axis=0)
    has_many_values = ((features != features.min(axis=0)) & (features != features.max(axis=0))).any(axis=0)
    return np.lexsort((-spreads / (step_sizes + 0.01 * spreads + 1e-9), ~has_many_values))
