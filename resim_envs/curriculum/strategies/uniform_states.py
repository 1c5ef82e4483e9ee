"""The control for S: restart at uniformly sampled states."""

from __future__ import annotations

import numpy as np

from resim_envs.curriculum.history import History
from resim_envs.curriculum.strategies.segments import SegmentStrategy
from resim_envs.curriculum.swings import Swings, find_swings


class UniformStates(SegmentStrategy):
    """Restarts at states sampled uniformly from the episodes that S reads, one from each episode."""

    name = "uniform"

    def _find_segments(self, history: History, rng: np.random.Generator) -> Swings:
        # The maximum of independent random keys is a uniform sample, also when it is carried across calls.
        keys = (1 - rng.random(history.begins.shape)) * history.is_transition
        return find_swings(keys, history.begins, history.ends, self._carry, join=False)
