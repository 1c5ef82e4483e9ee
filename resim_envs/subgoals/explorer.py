"""`Subgoals`: Exploration Effort Partitioning on the steps of any trainer."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray

from resim_envs.learning.frames import EnvIndices, Frames, check_discrete_spaces
from resim_envs.learning.replay_buffer import NO_PELLET
from resim_envs.subgoals.candidates import SaveFunction
from resim_envs.subgoals.effort import EffortLearner, EffortModel, convert_to_arrays, convert_to_tensors
from resim_envs.subgoals.partitions import Partitions
from resim_envs.subgoals.pellets import Pellets
from resim_envs.subgoals.settings import SubgoalSettings

WARM_UP_FRACTION = 0.02
"""The effort model's first update comes after this fraction of the steps before the search for subgoals."""


class Subgoals:
    """Trains the effort model, finds subgoals and computes pellets, for `members` sub-environments with these spaces.

    `PelletWrapper` and `PelletVectorEnv` pass it their steps; a custom loop calls `begin` and `advance`. It uses only
    its own RNGs, so the same steps and `seed` give the same subgoals.
    """

    def __init__(
        self,
        observation_space: gym.Space[Any],
        action_space: gym.Space[Any],
        members: int = 1,
        settings: SubgoalSettings | None = None,
        seed: int = 0,
        device: str | torch.device = "cpu",
    ) -> None:
        self.space, self.action_count = check_discrete_spaces(observation_space, action_space)
        self.num_envs = members
        self.settings = settings = settings or SubgoalSettings()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            min_std = settings.effort_least_spread if settings.effort_standardise else None
            self.model = EffortModel(self.space, self.action_count, min_std, settings.convolutions).to(device)
        self.learner: EffortLearner | None = EffortLearner(self.model, self.space, members, settings, seed)
        """None once the effort model is frozen."""
        self.partitions = Partitions(self.model, members, settings)
        self.pellets = Pellets(members, settings)
        self.steps = 0
        self._call_count = 0
        self._ages = np.zeros(members, np.int64)
        """The steps of each running episode; 0 once it is done."""

    def __len__(self) -> int:
        return len(self.partitions)

    @property
    def wants_random_actions(self) -> bool:
        """Whether the search for subgoals is yet to begin. Until then the trainer should act uniformly at random."""
        return self.steps < self.settings.search_start

    def begin(self, env_indices: EnvIndices, frames: Frames, save: SaveFunction) -> NDArray[np.intp]:
        """Start episodes, and return their starting partitions, whose pellets count as collected and pay nothing.

        An episode that was still running counts as truncated.
        """
        if not len(self):
            self.partitions.add(frames[0], save(int(env_indices[0])))
        if self.learner:
            self.learner.ring.begin_episodes(env_indices, frames)
        self._end_episodes(env_indices[self._ages[env_indices] > 0])
        for env_index in env_indices.tolist():
            self.partitions.begin_episode(env_index)
        self.pellets.collected[env_indices] = False
        return self.pellets.enter_partitions(env_indices, self.partitions.find_nearest(frames))[0]

    def advance(
        self,
        env_indices: EnvIndices,
        frames: Frames,
        actions: NDArray[Any],
        done: NDArray[np.bool_],
        save: SaveFunction,
    ) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
        """Record one step. Return the pellet that each sub-environment collects, or `NO_PELLET`, and its reward.

        `frames` are those that `actions` led to: the final ones where episodes are `done`.
        """
        self.steps += len(env_indices)
        self._call_count += 1
        self._ages[env_indices] += 1
        if self.learner:
            self.learner.ring.append_steps(env_indices, frames, actions)
            self._train_effort_model(self.learner)
        done_indices = env_indices[done]
        if self._call_count % self.settings.check_frequency or self.wants_random_actions:
            collected = np.full(len(env_indices), NO_PELLET), np.zeros(len(env_indices), np.float32)
        else:
            # A final state gets no snapshot: it cannot be continued, and its sub-environment may be reset already.
            nearest = self.partitions.visit_states(
                env_indices, frames, self._ages, lambda index: None if index in done_indices else save(index)
            )
            collected = self.pellets.enter_partitions(env_indices, nearest)
        self._end_episodes(done_indices)
        self.partitions.nominate_candidates(self.steps)
        return collected

    def _end_episodes(self, env_indices: EnvIndices) -> None:
        for env_index in env_indices.tolist():
            self.pellets.end_episode(env_index)
            self.partitions.end_episode(env_index, self._ages[env_index], self.pellets.collected[env_index], self.steps)
            self._ages[env_index] = 0

    def _train_effort_model(self, learner: EffortLearner) -> None:
        warm_up_steps = int(WARM_UP_FRACTION * min(self.settings.search_start, self.settings.effort_steps))
        training_steps = min(self.steps, self.settings.effort_steps) - warm_up_steps
        while learner.update_count < training_steps // self.settings.effort_train_frequency:
            if learner.update():
                self.partitions.refresh_distances()
        if self.steps >= self.settings.effort_steps:
            learner.update_target()
            self.partitions.refresh_distances()
            self.learner = None

    def state_dict(self) -> dict[str, Any]:
        """Return the state as arrays, numbers and snapshots. It shares memory with this object: write it or copy it."""
        return {
            "model": convert_to_arrays(self.model.state_dict()),
            "learner": self.learner.state_dict() if self.learner else None,
            "partitions": self.partitions.state_dict(),
            "pellets": self.pellets.state_dict(),
            "clocks": (self.steps, self._call_count, self._ages),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the `state_dict` of an object with the same constructor arguments. It takes ownership of `state`."""
        self.model.load_state_dict(convert_to_tensors(state["model"]))
        self.learner = None
        if state["learner"] is not None:
            self.learner = EffortLearner(self.model, self.space, self.num_envs, self.settings, seed=0)
            self.learner.load_state_dict(state["learner"])
        self.partitions.load_state_dict(state["partitions"])
        self.pellets.load_state_dict(state["pellets"])
        self.steps, self._call_count, self._ages = state["clocks"]
