"""Replay buffers for continuous actions: `TransitionReplay`, and `HindsightReplay`, which relabels goals."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import create_empty_array
from numpy.typing import NDArray

from resim_envs.learning.normalizers import ObservationNormalizer
from resim_envs.learning.ring_buffer import Columns, EpisodeRing
from resim_envs.learning.sparse_goal_reward import SparseGoalReward
from resim_envs.tasks import require_finite

Array = NDArray[Any]
CANDIDATES_PER_SAMPLE = 5  # bounds the factor by which preferred transitions are oversampled
ASSUMED_EPISODE_STEPS = 50  # of a task without a time limit
MOVE_SPEED = 0.5  # the least speed that is movement, relative to one that takes an episode from start to goal
MIN_MOVING_FRACTION = 0.02


class Transitions(NamedTuple):
    """A sample of a replay buffer, one transition a row. Observations are an `ObservationNormalizer`'s raw rows."""

    observations: Any
    next_observations: Any
    actions: Any
    rewards: Any
    """After relabeling, 0 unless the step meets the goal. Then it is 1, or 1 / (1 - gamma) if that terminates."""
    terminated: Any
    extra_rewards: Any
    """After relabeling, the part of the reward that does not depend on the goal. Otherwise 0."""
    goal_discounts: Any
    """Where the episode achieved the new goal k steps after this one, gamma ** k. Otherwise 0."""


class TransitionReplay(EpisodeRing):
    """The newest `size` observations, split evenly between `num_envs` sub-environments and the added trajectories.

    An episode begins with `begin_episodes`, so no transition spans a reset or a restart. Up to `preferred_fraction` of
    a sample consists of preferred transitions, which here are those of `add_trajectory`.
    """

    action_vectors: Array
    rewards: Array
    terminated: Array
    """These three describe the step that led to each observation."""

    def __init__(
        self,
        normalizer: ObservationNormalizer,
        action_size: int,
        num_envs: int,
        size: int,
        preferred_fraction: float = 0.5,
        extra_columns: Columns | None = None,
    ) -> None:
        columns: Columns = {"action_vectors": ((action_size,), np.float32), "rewards": ((), np.float32)}
        columns |= {"terminated": ((), np.bool_), **(extra_columns or {})}
        row = normalizer.flatten(create_empty_array(normalizer.space, 1))[0]
        super().__init__(spaces.Box(0, 1, row.shape, row.dtype), num_envs + 1, size, columns)
        self._preferred_fraction, self._trajectory_index = preferred_fraction, num_envs

    def add_steps(
        self,
        env_indices: Array,
        rows: Array,
        actions: Array,
        rewards: Array,
        terminated: Array,
        info: Mapping[str, Any],
    ) -> Array:
        """Store one step of each of `env_indices`, which led to the observations `rows`, and return their slots."""
        require_finite(rewards, "reward")
        slots = self.append_steps(env_indices, rows, np.zeros((), np.int32))
        self.action_vectors[slots], self.rewards[slots], self.terminated[slots] = actions, rewards, terminated
        return slots

    def add_trajectory(self, rows: Array, actions: Array, rewards: Array, terminated: bool) -> None:
        """Store an episode of T steps and T + 1 `rows` from elsewhere. Only later trajectories overwrite it."""
        env_indices = np.array([self._trajectory_index])
        self.begin_episodes(env_indices, rows[:1])
        is_terminal = terminated & (np.arange(len(rewards)) == len(rewards) - 1)
        for step in np.arange(len(rewards))[:, None]:
            self.add_steps(env_indices, rows[step + 1], actions[step], rewards[step], is_terminal[step], {})

    def sample(self, count: int, rng: np.random.Generator) -> Transitions:
        """Return `count` transitions. Raises `ValueError` if the buffer has none."""
        return self._gather(*self._sample_positions(count, rng)[:2])

    def sample_observations(self, count: int, rng: np.random.Generator) -> tuple[Array, Any]:
        """Return the arguments of `ObservationNormalizer.update`: rows, and an index of those with true goals."""
        return self.frames[self.get_slots(*self.sample_positions(count, rng)[:2])], slice(None)

    def _gather(self, env_indices: Array, positions: Array) -> Transitions:
        slots, zeros = self.get_slots(env_indices, positions + 1), np.zeros(len(positions), np.float32)
        observations = self.frames[self.get_slots(env_indices, positions)], self.frames[slots]
        step = self.action_vectors[slots], self.rewards[slots], self.terminated[slots]
        return Transitions(*observations, *step, zeros, zeros.copy())

    def _sample_positions(self, count: int, rng: np.random.Generator) -> tuple[Array, Array, Array]:
        """Return each transition's sub-environment and position, and the steps from there to its episode's end."""
        env_indices, positions, remaining = self.sample_positions(count * (1 + CANDIDATES_PER_SAMPLE), rng)
        preferred = count + self._is_preferred(env_indices[count:], positions[count:]).nonzero()[0]
        preferred, selected = preferred[: int(self._preferred_fraction * count)], np.arange(count)
        selected[rng.permutation(count)[: len(preferred)]] = preferred
        return env_indices[selected], positions[selected], remaining[selected]

    def _is_preferred(self, env_indices: Array, positions: Array) -> Array:
        return env_indices == self._trajectory_index


class Relabeling(NamedTuple):
    """The settings of `HindsightReplay`."""

    gamma: float = 0.95
    future_fraction: float = 0.6
    """The probability of a goal that the episode achieved later."""
    random_fraction: float = 0.2
    """The probability of a goal that another sampled transition achieved. The rest keep their true goal."""
    trivial_keep_fraction: float = 0.2
    """The probability that a new goal stays which is met before and after the step. Else a true goal replaces it."""
    preferred_fraction: float = 0.5


class HindsightReplay(TransitionReplay):
    """A `TransitionReplay` that relabels goals (Andrychowicz et al. 2017), for a `goal_reward` that `is_sparse`.

    It also prefers the transitions after which the achieved goal still moves. Meeting a relabeled goal terminates
    if meeting the true goal has mostly done so. A termination after `time_limit` steps counts as a truncation.
    """

    baselines: Array
    speeds: Array
    """Of the achieved goal, in the unit of `MOVE_SPEED`."""
    last_moves: Array
    """By episode: the position to which the achieved goal last moved."""

    def __init__(
        self,
        normalizer: ObservationNormalizer,
        action_size: int,
        num_envs: int,
        size: int,
        goal_reward: SparseGoalReward,
        time_limit: int | None,
        settings: Relabeling,
    ) -> None:
        columns: Columns = {"baselines": ((), np.float32), "speeds": ((), np.float32), "last_moves": ((), np.int64)}
        for key, value in goal_reward.example_info.items():
            columns[f"info/{key}"] = value.shape, np.bool_ if value.dtype == np.bool_ else np.float64
        super().__init__(normalizer, action_size, num_envs, size, settings.preferred_fraction, columns)
        self._goal_reward, self._settings, self._time_limit = goal_reward, settings, time_limit or math.inf
        self._speed_unit = goal_reward.distance / (time_limit or ASSUMED_EPISODE_STEPS)
        self._achieved, self._desired = normalizer.achieved_goal, normalizer.desired_goal
        self._hit_counts = np.zeros(2, np.int64)  # the steps that met their true goal: not terminal, and terminal

    def add_steps(
        self,
        env_indices: Array,
        rows: Array,
        actions: Array,
        rewards: Array,
        terminated: Array,
        info: Mapping[str, Any],
    ) -> Array:
        """Store steps as `TransitionReplay` does, with their vector `info`. A missing entry counts as 0."""
        positions = self.counts[env_indices]
        previous, achieved = self.frames[self.get_slots(env_indices, positions - 1)], rows[:, self._achieved]
        slots = super().add_steps(env_indices, rows, actions, rewards, terminated, info)
        for key in self._goal_reward.example_info:
            getattr(self, f"info/{key}")[slots] = info.get(key, 0)
        self.baselines[slots] = self._goal_reward.compute_baselines(achieved, self._gather_info(slots))
        self.rewards[slots] = hits = self._compute_hits(slots, achieved, previous[:, self._desired])
        terminated = terminated & (self.ages[slots] != self._time_limit)
        self._hit_counts += np.bincount(terminated[hits], minlength=2)
        self.terminated[slots] = terminated & ~hits  # a termination by the true goal does not apply to other goals
        self.speeds[slots] = np.linalg.norm(achieved - previous[:, self._achieved], axis=1) / self._speed_unit
        has_moved = self.speeds[slots] > MOVE_SPEED
        self.last_moves[self.episodes[slots[has_moved]]] = positions[has_moved]
        return slots

    def sample(self, count: int, rng: np.random.Generator) -> Transitions:
        """Return `count` transitions with relabeled goals, in random order."""
        env_indices, positions, remaining = self._sample_positions(count, rng)
        batch, slots = self._gather(env_indices, positions), self.get_slots(env_indices, positions + 1)
        delays = rng.integers(remaining)
        goals, is_future = self._choose_goals(batch, slots, self.get_slots(env_indices, positions + 1 + delays), rng)
        batch.goal_discounts[is_future] = self._settings.gamma ** delays[is_future]
        batch.observations[:, self._desired] = batch.next_observations[:, self._desired] = goals
        hits = self._compute_hits(slots, batch.next_observations[:, self._achieved], goals)
        rewards, terminated = hits.astype(np.float32), batch.terminated
        if self._hit_counts[1] > self._hit_counts[0]:  # a goal that terminates counts as met forever
            rewards, terminated = rewards / (1 - self._settings.gamma), terminated | hits
        return batch._replace(rewards=rewards, terminated=terminated, extra_rewards=self.baselines[slots])

    def sample_observations(self, count: int, rng: np.random.Generator) -> tuple[Array, Any]:
        """Return rows in which the achieved goal has just moved, if there are enough. Half get an achieved goal."""
        env_indices, positions, _ = self.sample_positions(count, rng)
        slots = self.get_slots(env_indices, positions + 1)
        moving_slots = slots[self.speeds[slots] > MOVE_SPEED]
        rows = self.frames[moving_slots if len(moving_slots) >= MIN_MOVING_FRACTION * count else slots]
        rows[1::2, self._desired] = rows[:-1:2, self._achieved]
        return rows, slice(None, None, 2)

    def count_idle_steps(self, env_indices: Array) -> Array:
        """Return the steps since each running episode last moved its achieved goal, or else since it began."""
        positions = self.counts[env_indices] - 1
        slots = self.get_slots(env_indices, positions)
        return np.minimum(self.ages[slots], positions - self.last_moves[self.episodes[slots]])

    def state_dict(self) -> dict[str, Any]:
        """Return the used slots and the counts of met goals, for a checkpoint."""
        return super().state_dict() | {"hit_counts": self._hit_counts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the buffer from `state`."""
        super().load_state_dict(state)
        self._hit_counts = state["hit_counts"]

    def _choose_goals(
        self, batch: Transitions, slots: Array, future_slots: Array, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Return the new goals, and where they are those of `future_slots`."""
        settings, true_goals = self._settings, batch.observations[:, self._desired]
        uniforms, other_rows = rng.random((2, len(slots))), rng.permutation(len(slots))
        goal_slots = np.where(uniforms[0] < settings.future_fraction, future_slots, slots[other_rows])
        goals, is_true = (
            self.frames[goal_slots, self._achieved],
            uniforms[0] >= settings.future_fraction + settings.random_fraction,
        )
        goals[is_true] = true_goals[is_true]
        was_met = self._compute_hits(slots, batch.observations[:, self._achieved], goals)
        is_trivial = was_met & self._compute_hits(slots, batch.next_observations[:, self._achieved], goals)
        is_replaced = is_trivial & ~is_true & (uniforms[1] >= settings.trivial_keep_fraction)
        goals[is_replaced] = true_goals[other_rows[is_replaced]]
        return goals, (uniforms[0] < settings.future_fraction) & ~is_replaced

    def _is_preferred(self, env_indices: Array, positions: Array) -> Array:
        last_moves = self.last_moves[self.episodes[self.get_slots(env_indices, positions)]]
        return super()._is_preferred(env_indices, positions) | (positions < last_moves)

    def _gather_info(self, slots: Array) -> dict[str, Array]:
        return {key: getattr(self, f"info/{key}")[slots] for key in self._goal_reward.example_info}

    def _compute_hits(self, slots: Array, achieved: Array, goals: Array) -> Array:
        return self._goal_reward.compute_hits(achieved, goals, self._gather_info(slots), self.baselines[slots])
