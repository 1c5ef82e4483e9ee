"""Small tasks for the PPO agent's tests."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class MatchSignal(gym.Env):
    """Pays 1 for the action that matches a random bit, which the observation shows in any space."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        self.bit = self.step_count = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.observe(), {}

    def observe(self):
        self.bit = int(self.np_random.integers(2))
        return get_extreme_value(self.observation_space, self.bit)

    def step(self, action):
        assert np.asarray(action) in self.action_space, action
        distances = [np.abs(action - np.float64(get_extreme_value(self.action_space, bit))).sum() for bit in (0, 1)]
        reward, self.step_count = float(distances[self.bit] < distances[1 - self.bit]), self.step_count + 1
        return self.observe(), reward, self.step_count == 5, False, {}


def get_extreme_value(space, bit):
    """Return the lowest or the highest value of a space."""
    if isinstance(space, spaces.Dict):
        return {key: get_extreme_value(child, bit) for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(get_extreme_value(child, bit) for child in space)
    if isinstance(space, spaces.Text):
        return "text"
    if isinstance(space, spaces.Box):
        return (space.high if bit else space.low).copy()
    if isinstance(space, spaces.MultiBinary):
        return np.full(space.shape, bit, np.int8)
    return space.start + bit * ((space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1)


class CueRecall(gym.Env):
    """Shows one of two cues on the first step, and asks for it `delay` steps later."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)

    def __init__(self, delay=8):
        self.delay, self.cue, self.step_count = delay, 0, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.step_count = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action):
        self.step_count += 1
        terminated = self.step_count > self.delay
        success = bool(terminated and action == self.cue)
        return (
            np.float32([0, self.step_count == self.delay]),
            float(success),
            terminated,
            False,
            {"is_success": success},
        )


class GridGoal(gym.Env):
    """A goal task on a grid with unsigned coordinates, which terminates at its goal."""

    MOVES = np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])
    cells = spaces.Box(0, 4, (2,), np.uint8)
    observation_space = spaces.Dict(observation=cells, achieved_goal=cells, desired_goal=cells)
    action_space = spaces.Discrete(4)

    def __init__(self, takes_batches=True):
        self.axis = -1 if takes_batches else None
        self.achieved_goal, self.desired_goal = np.zeros((2, 2), np.uint8)

    def set_goal(self, goal):
        self.desired_goal = np.array(goal, np.uint8)

    def _get_obs(self):
        cell = self.achieved_goal
        return {"observation": cell.copy(), "achieved_goal": cell.copy(), "desired_goal": self.desired_goal.copy()}

    def compute_reward(self, achieved, desired, info):
        return np.all(achieved == desired, axis=self.axis).astype(float)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.achieved_goal, self.desired_goal = self.np_random.integers(0, 5, (2, 2)).astype(np.uint8)
        return self._get_obs(), {}

    def step(self, action):
        self.achieved_goal = np.clip(self.achieved_goal + self.MOVES[action], 0, 4).astype(np.uint8)
        success = np.array_equal(self.achieved_goal, self.desired_goal)
        return self._get_obs(), float(success), success, False, {"is_success": success}
