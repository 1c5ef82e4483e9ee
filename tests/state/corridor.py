"""A small goal task that follows the protocol for user-defined tasks."""

import gymnasium as gym
import numpy as np


class Corridor(gym.Env):
    """A user's goal task, with integer positions."""

    observation_space = gym.spaces.Dict(
        {key: gym.spaces.Box(-99, 99, (1,), np.int64) for key in ("observation", "achieved_goal", "desired_goal")}
    )
    action_space = gym.spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.achieved_goal, self.desired_goal = np.array([0]), self.np_random.integers(20, 99, size=1)
        return self._get_obs(), {}

    def step(self, action):
        self.achieved_goal = self.achieved_goal + action
        return self._get_obs(), self.compute_reward(self.achieved_goal, self.desired_goal, {}), False, False, {}

    def set_goal(self, goal):
        self.desired_goal = goal

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired).sum(axis=-1)

    def _get_obs(self):
        position = self.achieved_goal
        return {
            "observation": position.copy(),
            "achieved_goal": position.copy(),
            "desired_goal": self.desired_goal.copy(),
        }
