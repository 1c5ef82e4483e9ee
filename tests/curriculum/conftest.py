import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import resim_envs


class Walk(gym.Env):
    """A point on a line that moves by its action. It observes its position, its goal and the elapsed steps."""

    observation_space = gym.spaces.Box(-1e9, 1e9, (3,), np.float64)
    action_space = gym.spaces.Box(-1e3, 1e3, (1,), np.float64)

    def __init__(self, length):
        self.length = length
        self.achieved_goal, self.desired_goal, self.steps = np.zeros(1), np.zeros(1), 0

    def get_observation(self):
        return np.array([*self.achieved_goal, *self.desired_goal, self.steps])

    def set_goal(self, goal):
        self.desired_goal = np.array(goal, np.float64)
        return self.get_observation()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.achieved_goal, self.desired_goal, self.steps = self.np_random.random(1), -self.np_random.random(1), 0
        return self.get_observation(), {}

    def step(self, action):
        self.achieved_goal, self.steps = self.achieved_goal + action, self.steps + 1
        return self.get_observation(), float(action[0]), self.steps == self.length, False, {"is_success": action[0] > 0}


@pytest.fixture
def make_walks():
    def make_curriculum(num_envs, algo, length=4, mode=AutoresetMode.SAME_STEP, **options):
        envs = resim_envs.make_vec(lambda: Walk(length), num_envs, autoreset_mode=mode)
        return resim_envs.ResimulationVectorEnv(envs, algo, **options)

    return make_curriculum


@pytest.fixture
def run_steps():
    def run_walk_steps(envs, step_count, first_observations=None):
        """Move sub-environment k by k + 1 on each step, and return `first_observations`, if any, and all later ones."""
        observations = [] if first_observations is None else [first_observations]
        for _ in range(step_count):
            observations.append(envs.step(np.arange(1.0, envs.num_envs + 1)[:, None])[0])
        return np.array(observations)

    return run_walk_steps
