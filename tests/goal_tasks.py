"""Small goal tasks for the SAC agent and its parts."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Carry(gym.Env):
    """A hand in a square carries a box while they are within `reach`. With an infinite reach, the hand is the box.

    It follows only Gymnasium-Robotics' convention, and so has no `set_goal`.
    """

    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, scale=1.0, levels=(-1.0, 0.0), reach=np.inf, terminates=False, action_cost=0.0, dense=False):
        self.scale, self.levels, self.reach = scale, levels, reach
        self.terminates, self.action_cost, self.dense = terminates, action_cost, dense
        keys = {"observation": 4, "achieved_goal": 2, "desired_goal": 2}
        self.observation_space = spaces.Dict(
            {key: spaces.Box(-np.inf, np.inf, (n,), np.float64) for key, n in keys.items()}
        )
        self.hand, self.box, self.goal = np.zeros((3, 2))

    def _get_obs(self):
        state = np.concatenate([self.hand, self.box - self.hand])
        parts = {"observation": state, "achieved_goal": self.box, "desired_goal": self.goal}
        return {key: self.scale * part for key, part in parts.items()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hand, self.box, self.goal = self.np_random.uniform(-1, 1, (3, 2))
        return self._get_obs(), {}

    def step(self, action):
        move = np.clip(self.hand + 0.25 * action, -2, 2) - self.hand
        self.box = self.box + move * (np.linalg.norm(self.box - self.hand) < self.reach)
        self.hand = self.hand + move
        observation, is_success = self._get_obs(), bool(np.linalg.norm(self.box - self.goal) < 0.2)
        info = {"is_success": is_success, "cost": self.action_cost * float(np.square(action).sum())}
        reward = self.compute_reward(observation["achieved_goal"], observation["desired_goal"], info)
        return observation, float(reward), self.terminates and is_success, False, info

    def compute_reward(self, achieved_goal, desired_goal, info):
        distances = np.linalg.norm(achieved_goal - desired_goal, axis=-1) / self.scale
        return (-distances if self.dense else np.where(distances < 0.2, *self.levels[::-1])) - info["cost"]


class CarryWithSetGoal(Carry):
    """The same, with the attributes that let a curriculum choose its goals."""

    achieved_goal = property(lambda self: self.scale * self.box)
    desired_goal = property(lambda self: self.scale * self.goal)

    def set_goal(self, goal):
        self.goal = np.asarray(goal, np.float64) / self.scale
        return self._get_obs()
