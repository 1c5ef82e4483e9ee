"""Pellets: the reward for entering a subgoal's partition, once per episode."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from resim_envs.learning.frames import EnvIndices
from resim_envs.learning.replay_buffer import NO_PELLET
from resim_envs.subgoals.settings import SubgoalSettings

RATE_STEP_SIZE = 0.01
"""The weight of the newest episode in a subgoal's recent visit rate."""


def compute_pellet_values(visits: ArrayLike, scale: float = 1.0) -> NDArray[np.float64]:
    """Return `scale / sqrt(max(1, visits))`."""
    return scale / np.sqrt(np.maximum(1.0, visits))


class Pellets:
    """The visit counts of `max_subgoals` subgoals, and the pellets collected in each sub-environment's episode."""

    def __init__(self, num_envs: int, settings: SubgoalSettings) -> None:
        self._scale, self._is_binary = settings.pellet_scale, settings.pellet_input == "binary"
        self.visits = np.zeros(settings.max_subgoals, np.int64)
        """The episodes that entered each partition, or began in it."""
        self.recent_rates = np.zeros(settings.max_subgoals)
        self.episodes = 0
        self.collected = np.zeros((num_envs, settings.max_subgoals), np.bool_)
        self._update_values()

    def _update_values(self) -> None:
        # A late subgoal on a frequent path counts as if it had always been visited at its recent rate.
        visits = np.maximum(self.visits, self.recent_rates * self.episodes)
        self.values = compute_pellet_values(visits, self._scale).astype(np.float32)
        """The current reward of each pellet."""
        self.input_values = np.ones_like(self.values) if self._is_binary else self.values
        """The entry of each pellet in the observation, once it is collected."""

    def enter_partitions(
        self, env_indices: EnvIndices, partitions: NDArray[np.intp]
    ) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
        """Count first entries. Return the pellet that each sub-environment collects, or `NO_PELLET`, and its reward."""
        is_first = ~self.collected[env_indices, partitions]
        rewards = self.values[partitions] * is_first
        if is_first.any():
            self.collected[env_indices, partitions] = True
            np.add.at(self.visits, partitions[is_first], 1)
            self._update_values()
        return np.where(is_first, partitions, NO_PELLET), rewards

    def end_episode(self, env_index: int) -> None:
        """Count the sub-environment's finished episode in the recent visit rates."""
        self.episodes += 1
        self.recent_rates += RATE_STEP_SIZE * (self.collected[env_index] - self.recent_rates)
        self._update_values()

    def get_inputs(self) -> NDArray[np.float32]:
        """Return every sub-environment's pellet input: `input_values` for collected pellets, and 0 for the others."""
        return self.collected * self.input_values

    def state_dict(self) -> dict[str, Any]:
        """Return the counts."""
        return {name: getattr(self, name) for name in ("visits", "recent_rates", "episodes", "collected")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the counts from `state`."""
        vars(self).update(state)
        self._update_values()
