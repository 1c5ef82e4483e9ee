"""Random actions for `Box`, `Discrete`, `MultiDiscrete` and `MultiBinary` spaces."""

from __future__ import annotations

import math
from bisect import bisect
from itertools import accumulate
from typing import Any

import numpy as np
from gymnasium import spaces

from resim_envs.tasks.spaces import get_symbol_ranges

MAX_ENUMERATED_ACTIONS = 64
SUPPORTED_SPACES: Any = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def sample_index(weights: list[float], rng: np.random.Generator) -> int:
    """Return an index with a probability proportional to its weight."""
    totals = list(accumulate(weights))
    return bisect(totals, rng.random() * totals[-1], 0, len(totals) - 1)


class ActionSampler:
    """Samples one action at a time. `action_count` is the number of actions if they can be enumerated, and else 0."""

    def __init__(self, space: Any) -> None:
        if not isinstance(space, SUPPORTED_SPACES):
            raise ValueError(
                f"the search needs Box, Discrete, MultiDiscrete or MultiBinary actions, got {space!r:.200}; "
                "convert them in a wrapper"
            )
        self.is_discrete = isinstance(space, spaces.Discrete)
        self._actions: list[Any] = []
        self.is_continuous = space.dtype.kind == "f"
        if self.is_continuous:
            low, high = space.low.astype(np.float64), space.high.astype(np.float64)
            # An unbounded side is taken to lie 2 from the other one, or 1 from 0.
            self._low = np.where(np.isfinite(low), low, np.where(np.isfinite(high), high - 2, -1))
            self._high = np.where(np.isfinite(high), high, self._low + 2)
            self._center, self._span = (self._low + self._high) / 2, self._high - self._low
        else:
            self._low, self._span = (values.reshape(space.shape) for values in get_symbol_ranges(space))
            if math.prod(self._span.ravel().tolist()) <= MAX_ENUMERATED_ACTIONS:
                offsets = np.array(list(np.ndindex(*self._span.ravel()))).reshape(-1, *space.shape)
                self._actions = (self._low + offsets).tolist()
        self.action_count = len(self._actions)

    def to_action(self, index: int) -> Any:
        """Return the enumerated action at `index`."""
        return self._actions[index]

    def to_index(self, action: Any) -> int:
        """Return the index of an enumerated action."""
        return self._actions.index(action.tolist() if isinstance(action, np.ndarray) else action)

    def to_probabilities(self, guide_output: Any) -> list[float]:
        """Return the probability of each enumerated action, for one row of a guide's output."""
        if self.is_discrete:
            return guide_output.tolist()
        return np.eye(self.action_count)[self.to_index(guide_output)].tolist()

    def sample(self, rng: np.random.Generator, amplitude: float = 1.0, center: Any = None) -> Any:
        """Return a uniform action. A continuous one lies in `amplitude` times the range about `center`, clipped."""
        if self.action_count:
            return self._actions[int(rng.random() * self.action_count)]
        uniform = rng.random(self._span.shape)
        if not self.is_continuous:
            return self._low + (uniform * self._span).astype(np.int64)
        return self._clip((self._center if center is None else center) + (uniform - 0.5) * (amplitude * self._span))

    def follow_guide(self, guide_output: Any, rng: np.random.Generator) -> Any:
        """Return the action for one row of a guide's output."""
        if self.is_discrete:
            return self._low + sample_index(guide_output.tolist(), rng)
        return self._clip(guide_output.reshape(self._span.shape)) if self.is_continuous else guide_output

    def _clip(self, action: Any) -> Any:
        return np.minimum(np.maximum(action, self._low), self._high)
