"""A rollout of a vector environment, and its relabeling in hindsight."""

from __future__ import annotations

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from resim_envs.learning.normalizers import ObservationNormalizer

Array = NDArray[Any]


class Rollout(NamedTuple):
    """Transitions, each field of shape (steps, num_envs, ...). Observations are a normalizer's raw rows."""

    observations: Array
    next_observations: Array
    """Where each transition led: at an episode's end, its final observation."""
    memory_states: Array
    actions: Array
    rewards: Array
    terminated: Array
    truncated: Array
    successes: Array
    """Whether each step meets the success criterion: 1, 0, or NaN where the task does not say."""
    infos: Array
    """One vector info for each step."""

    @property
    def done(self) -> Array:
        """Marks the last transition of each episode."""
        return self.terminated | self.truncated

    def find_episode_ends(self) -> NDArray[np.intp]:
        """Return the step at which each transition's episode ends, or the number of steps if it is unfinished."""
        steps = np.where(self.done, np.arange(len(self.rewards))[:, None], len(self.rewards))
        return np.minimum.accumulate(steps[::-1])[::-1]


def compute_goal_rewards(env: gym.Env[Any, Any], achieved: Array, desired: Array, info: Any) -> Array:
    """Return the task's `compute_reward` of a batch. Raises `ValueError` unless it gives one reward for each goal."""
    rewards = np.asarray(env.get_wrapper_attr("compute_reward")(achieved, desired, info), np.float64)
    if rewards.shape != (len(achieved),):
        raise ValueError(
            f"the task's compute_reward returned shape {rewards.shape} for goals of shape {achieved.shape}; it must "
            "take batches and return one reward for each goal, for example with np.linalg.norm(..., axis=-1)"
        )
    return rewards


def relabel_rollout(rollout: Rollout, env: gym.Env[Any, Any], normalizer: ObservationNormalizer) -> Rollout:
    """Return the rollout as if each episode's goal had been the one that its last state achieved (HER's "final").

    `compute_reward` gets one info, with a batch for every array that all steps' infos have. A termination that the
    original goal caused becomes a truncation, and reaching the new goal terminates if reaching a goal does.
    """
    step_count, num_envs = shape = rollout.rewards.shape
    ends = np.minimum(rollout.find_episode_ends(), step_count - 1)
    observations, next_observations = rollout.observations.copy(), rollout.next_observations.copy()
    goals = next_observations[ends, np.arange(num_envs), normalizer.achieved_goal]
    observations[..., normalizer.desired_goal] = next_observations[..., normalizer.desired_goal] = goals
    achieved, original = normalizer.get_goals(np.concatenate(rollout.next_observations))
    _, desired = normalizer.get_goals(np.concatenate(next_observations))
    keys = set.intersection(*({key for key in info if isinstance(info[key], np.ndarray)} for info in rollout.infos))
    info = {key: np.concatenate([each[key] for each in rollout.infos]) for key in keys}
    rewards, best_rewards = (compute_goal_rewards(env, achieved, each, info) for each in (desired, achieved))
    was_reached = (compute_goal_rewards(env, achieved, original, info) >= best_rewards).reshape(shape)
    if env.has_wrapper_attr("compute_terminated"):
        first_info = {key: values[0] for key, values in info.items()}
        goal_terminates = bool(env.get_wrapper_attr("compute_terminated")(achieved[0], achieved[0], first_info))
    else:
        goal_terminates = bool(was_reached.any() and rollout.terminated[was_reached].all())
    terminated = rollout.terminated
    if goal_terminates:
        terminated = terminated & ~was_reached | (rewards >= best_rewards).reshape(shape)
    return rollout._replace(
        observations=observations,
        next_observations=next_observations,
        rewards=rewards.reshape(shape),
        terminated=terminated,
        truncated=rollout.done & ~terminated,
    )
