"""The steps of successful episodes that a policy imitates."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from resim_envs.learning.rollout import Rollout
from resim_envs.search import select_cloning_steps

MAX_EPISODES = 200
MAX_EPISODE_STEPS = 5000
MAX_BYTES = 2**29


class CloningSteps(NamedTuple):
    """Steps to imitate, one a row."""

    observations: NDArray[Any]
    """A normalizer's raw rows."""
    actions: NDArray[Any]
    """As the action head selects them."""


class CloningBuffer:
    """Stores the last 200 episodes without their loops, in at most 512 MB or else one episode."""

    def __init__(self) -> None:
        self._episodes: list[CloningSteps] = []
        self._joined: CloningSteps | None = None
        self._unfinished: dict[int, CloningSteps] = {}  # by sub-environment

    def __len__(self) -> int:
        return len(self._episodes)

    def add(self, observations: NDArray[Any], actions: NDArray[Any]) -> None:
        """Add an episode, with an action for each observation."""
        steps = select_cloning_steps(observations, len(actions))
        self._episodes, self._joined = [*self._episodes, CloningSteps(observations[steps], actions[steps])], None
        sizes = np.cumsum([episode.observations.nbytes for episode in reversed(self._episodes)])
        del self._episodes[: -int(np.clip(sizes.searchsorted(MAX_BYTES), 1, MAX_EPISODES))]

    def add_successes(self, rollout: Rollout) -> None:
        """Add the episodes that end in success. Pass every rollout, in order."""
        for index in range(rollout.rewards.shape[1]):
            steps = CloningSteps(rollout.observations[:, index], rollout.actions[:, index])
            if earlier := self._unfinished.get(index):
                steps = CloningSteps(*map(np.concatenate, zip(earlier, steps, strict=True)))
            offset, start = len(steps.actions) - len(rollout.actions), 0
            for step in np.flatnonzero(rollout.done[:, index]).tolist():
                if rollout.successes[step, index] == 1:
                    self.add(*(field[start : offset + step + 1] for field in steps))
                start = offset + step + 1
            self._unfinished[index] = CloningSteps(*(field[start:][-MAX_EPISODE_STEPS:].copy() for field in steps))

    def sample(self, rng: np.random.Generator, count: int) -> CloningSteps:
        """Return `count` uniformly sampled steps."""
        self._joined = self._joined or CloningSteps(*map(np.concatenate, zip(*self._episodes, strict=True)))
        rows = rng.integers(len(self._joined.actions), size=count)
        return CloningSteps(*(field[rows] for field in self._joined))

    def state_dict(self) -> dict[str, Any]:
        """Return the finished and the unfinished episodes."""
        unfinished = {index: tuple(steps) for index, steps in self._unfinished.items()}
        return {"episodes": list(map(tuple, self._episodes)), "unfinished": unfinished}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replace the episodes by those of `state_dict`."""
        self._episodes, self._joined = list(map(CloningSteps._make, state["episodes"])), None
        self._unfinished = {index: CloningSteps(*steps) for index, steps in state["unfinished"].items()}
