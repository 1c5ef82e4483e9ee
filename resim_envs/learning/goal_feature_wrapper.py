"""`GoalFeatureObservation`: the PPO agent's inputs for goal tasks, for any trainer."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from resim_envs.learning.normalizers import ObservationNormalizer
from resim_envs.tasks.spaces import is_goal_space

CALIBRATION_EPISODES = 20
CALIBRATION_STEPS = 50
CALIBRATION_ACTION_SCALE = 0.25


class GoalFeatureObservation(gym.ObservationWrapper[Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Turns a goal task's dict observations into one standardized vector with features of the way to the goal.

    It wraps a single environment or a vector environment. The scales are fixed: the constructor measures them in 20
    seeded episodes of at most 50 small random actions, so training and evaluation environments of one task agree and
    a saved policy needs no statistics. Call `reset` afterwards. `ObservationNormalizer` defines the features.
    """

    def __new__(cls, env: Any = None) -> Any:
        """Return a vector wrapper for a vector environment."""
        return _VectorGoalFeatureObservation(env) if isinstance(env, VectorEnv) else super().__new__(cls)

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.ObservationWrapper.__init__(self, env)
        self._normalizer, self.observation_space = _calibrate(env, env.observation_space, env.action_space)

    def observation(self, observation: dict[str, Any]) -> Any:
        """Return the features of one observation."""
        return self._normalizer(_add_batch_axis(observation))[0]


class _VectorGoalFeatureObservation(VectorWrapper):
    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        spaces = env.single_observation_space, env.single_action_space
        with getattr(env, "suspend_strategies", nullcontext)():  # a curriculum must not learn from these episodes
            self._normalizer, self.single_observation_space = _calibrate(env, *spaces)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observations, info = self.env.reset(seed=seed, options=options)
        return self.observations(observations), info

    def step(self, actions: Any) -> Any:
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        if "final_obs" in info:
            info["final_obs"] = final_observations = info["final_obs"].copy()
            for index in info["_final_obs"].nonzero()[0]:
                final_observations[index] = self._normalizer(_add_batch_axis(final_observations[index]))[0]
        return self.observations(observations), rewards, terminated, truncated, info

    def observations(self, observations: Any) -> Any:
        return self._normalizer(observations)


def _add_batch_axis(observation: dict[str, Any]) -> dict[str, Any]:
    return {key: np.asarray(value)[None] for key, value in observation.items()}


def _calibrate(env: Any, space: Any, action_space: Any) -> tuple[ObservationNormalizer, gym.spaces.Box]:
    """Return a normalizer with the statistics of fixed episodes, which all sub-environments run, and its space."""
    if not is_goal_space(space):
        raise ValueError(
            f"GoalFeatureObservation needs the keys observation, achieved_goal and desired_goal, got {space!r:.200}; "
            "make the sparse reacher with goal_dict=True"
        )
    normalizer, rows, is_vector = ObservationNormalizer(space, goal_features=True), [], isinstance(env, VectorEnv)
    action_space = gym.vector.utils.batch_space(action_space, 1)
    action_space.seed(0)
    for seed in range(CALIBRATION_EPISODES):
        observation, _ = env.reset(seed=[seed] * env.num_envs if is_vector else seed)
        for _ in range(CALIBRATION_STEPS):
            rows.append(normalizer.flatten(observation if is_vector else _add_batch_axis(observation))[0])
            action = action_space.sample()
            if action.dtype.kind == "f" and action_space.is_bounded():
                center = (action_space.low + action_space.high) / 2
                action = center + CALIBRATION_ACTION_SCALE * (action - center)
            observation, _, terminated, truncated, _ = env.step(
                action.repeat(env.num_envs, 0) if is_vector else action[0]
            )
            if np.any(terminated | truncated):
                break
    env.reset(seed=int(np.random.default_rng().integers(2**31)))  # a later unseeded reset must not repeat the above
    normalizer.update(np.array(rows))
    return normalizer, gym.spaces.Box(-np.inf, np.inf, normalizer.normalize(rows[0][None]).shape[1:], np.float32)
