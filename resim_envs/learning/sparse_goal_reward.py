"""What a goal task's `compute_reward` means: whether it is sparse, and which steps meet which goals."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from resim_envs.learning.rollout import compute_goal_rewards
from resim_envs.runs.global_rngs import isolate_global_rngs
from resim_envs.tasks import get_image_layout, is_goal_space, require_finite

Array = NDArray[Any]
RESET_COUNT = 32
REFERENCE_PAIR_COUNT = 4
PATH_FRACTIONS = (0, 0.003, 0.01, 0.03, 0.1, 0.2, 0.4, 0.7, 1)  # of the way from a start to its goal
LEVEL_TOLERANCE = 1e-4  # relative to the bonus; absorbs float32 rounding


class SparseGoalReward:
    """Splits `env`'s reward into a fixed `bonus` for meeting the goal, and a rest that does not depend on the goal.

    The constructor probes `env` with 32 seeded resets and one step, so equal tasks give equal results. The other
    attributes and the methods apply only if `is_sparse`. Goals are flat rows, and `info` has a batch for each key.
    """

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        self._env, space = env, env.observation_space
        self.step_count = 0
        """The simulator steps of the probe."""
        self.is_sparse = False
        """Whether the task has goal vectors, and the goal selects one of exactly two values of `compute_reward`."""
        if not (is_goal_space(space) and env.has_wrapper_attr("compute_reward")):
            return
        self._space: Any = space["desired_goal"]  # type: ignore[index]
        if get_image_layout(self._space):
            return
        with isolate_global_rngs(0):
            resets = [_copy_goals(env.reset(seed=seed)[0]) for seed in range(RESET_COUNT)]
            actions: Any = env.action_space
            info = env.step(np.zeros_like(actions.low).clip(actions.low, actions.high))[-1]
        self.step_count = 1
        starts, goals = np.stack(resets, axis=1)
        require_finite(goals - starts, "goals")
        distances = np.linalg.norm(goals - starts, axis=1)
        self.distance = float(np.sqrt(np.mean(distances**2)))
        """The root mean square distance between a reset's achieved and desired goal."""
        numbers = {key: np.asarray(value) for key, value in info.items() if np.isscalar(value) or np.ndim(value)}
        self.example_info = {key: value for key, value in numbers.items() if value.dtype.kind in "biuf"}
        """The numeric entries of one step's info."""
        farthest = distances.argsort()[-REFERENCE_PAIR_COUNT:]
        self._reference_goals = np.concatenate([starts[farthest], goals[farthest]])
        achieved = np.concatenate([starts + fraction * (goals - starts) for fraction in PATH_FRACTIONS])
        infos = {key: value[None].repeat(len(achieved), 0) for key, value in self.example_info.items()}
        rewards = self._compute_rewards(achieved, np.tile(goals, (len(PATH_FRACTIONS), 1)), infos)
        self._example_miss_reward, self.bonus = float(rewards.min()), float(np.ptp(rewards))
        gaps = np.minimum(rewards - rewards.min(), rewards.max() - rewards)
        self.is_sparse = bool(gaps.max() < LEVEL_TOLERANCE * self.bonus)

    def compute_baselines(self, achieved: Array, info: Mapping[str, Array]) -> Array:
        """Return what each step earns for a goal that it misses, in bonuses, relative to the probe's step."""
        count = len(self._reference_goals)  # they lie so far apart that no step meets them all
        infos = {key: values.repeat(count, 0) for key, values in info.items()}
        goals = np.tile(self._reference_goals, (len(achieved), 1))
        rewards = self._compute_rewards(achieved.repeat(count, 0), goals, infos).reshape(-1, count)
        return (rewards.min(1) - self._example_miss_reward) / self.bonus

    def compute_hits(self, achieved: Array, desired: Array, info: Mapping[str, Array], baselines: Array) -> Array:
        """Return whether each step meets its `desired` goal, given the step's result of `compute_baselines`."""
        rewards = self._compute_rewards(achieved, desired, info)
        return rewards > self._example_miss_reward + (baselines + 0.5) * self.bonus

    def _compute_rewards(self, achieved: Array, desired: Array, info: Mapping[str, Array]) -> Array:
        shape, dtype = (-1, *self._space.shape), self._space.dtype
        achieved, desired = (goals.reshape(shape).astype(dtype, copy=False) for goals in (achieved, desired))
        return compute_goal_rewards(self._env, achieved, desired, info)


def _copy_goals(observation: Mapping[str, Any]) -> Array:
    return np.array([np.ravel(observation[key]) for key in ("achieved_goal", "desired_goal")], np.float64)
