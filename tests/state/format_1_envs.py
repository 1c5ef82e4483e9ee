"""The environments of the snapshots in tests/fixtures/format-1, which version 0.1.0 wrote. Never regenerate those.

Each file was saved after `reset(seed=0)` and `WARM_UP_STEPS` actions of `action_space.seed(0)`. The classes here are
named in the files, so their names and attributes must stay.
"""

import collections
import dataclasses
import enum
import random

import gymnasium as gym
import numpy as np
from gymnasium import wrappers

from resim_envs import ResimulationVectorEnv, make_vec
from resim_envs.curriculum import Starts, Strategy

WARM_UP_STEPS = 12
Visit = collections.namedtuple("Visit", "position time")


class Phase(enum.Enum):
    OUT, BACK = 1, 2


@dataclasses.dataclass
class Total:
    value: float = 0.0


class Engine:
    position = 0.0


class CustomEnv(gym.Env):
    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64), gym.spaces.Discrete(3)

    def __init__(self, speed=2.0):
        self.speed, self.engine, self.goals = speed, Engine(), gym.spaces.Box(0, 1, (1,), seed=0)
        self.rngs, self.move = [np.random.RandomState(0), random.Random(0)], self.move_forward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.phase, self.total = np.zeros(2), Phase.OUT, Total()
        self.view, self.alias = self.state[1:], self.total
        self.counts, self.visits, self.seen = collections.defaultdict(int), collections.deque(maxlen=3), set()
        return self._get_obs(), {}

    def move_forward(self, action):
        self.view += action * self.speed

    def step(self, action):
        self.move(action)
        self.phase, self.engine.position = Phase(3 - self.phase.value), self.engine.position + 1
        self.state[0] += sum(rng.random() for rng in self.rngs) + self.goals.sample()[0]
        self.counts[action] += 1
        self.visits.append(Visit(self.view[0], self.counts[action]))
        self.seen.add(self.view[0])
        self.total.value += self.np_random.random()
        reward = self.alias.value + self.phase.value + self.visits[0].time + len(self.seen) + self.engine.position
        return self._get_obs(), reward, False, False, {}

    def _get_obs(self):
        return self.state.copy()

    def get_snapshot(self):
        return self.engine.position

    def set_snapshot(self, data):
        self.engine.position = data


class CountingStrategy(Strategy):
    name = "counting"

    def __init__(self):
        self.call_count, self.first_states = 0, []

    def choose(self, history, count, rng):
        self.call_count += 1
        if len(history.episodes.member):
            self.first_states.append(history.episodes.first[:1])
        return Starts(self.first_states[self.call_count % len(self.first_states)]) if self.first_states else None


def make_wrapped_pendulum():
    env = wrappers.StickyAction(gym.make("Pendulum-v1", g=9.0), 0.3)
    env = wrappers.DelayObservation(wrappers.MaxAndSkipObservation(wrappers.TimeAwareObservation(env), 2), 2)
    return wrappers.RecordEpisodeStatistics(wrappers.NormalizeReward(wrappers.NormalizeObservation(env)))


def make_monitored_cartpole():
    from stable_baselines3.common.monitor import Monitor

    return Monitor(gym.make("CartPole-v1"))


def make_vector():
    envs = wrappers.vector.RecordEpisodeStatistics(make_vec("Acrobot-v1", 2, max_episode_steps=9))
    return wrappers.vector.NormalizeReward(wrappers.vector.NormalizeObservation(envs))


FACTORIES = {
    "taxi": lambda: gym.make("Taxi-v4"),
    "frozen-lake": lambda: gym.make("FrozenLake-v1", map_name="8x8"),
    "blackjack": lambda: gym.make("Blackjack-v1"),
    "hopper": lambda: gym.make("Hopper-v5"),
    "point-maze": lambda: gym.make("gymnasium_robotics:PointMaze_UMaze-v3"),
    "FetchReach": lambda: gym.make("gymnasium_robotics:FetchReach-v4"),
    "minigrid": lambda: gym.make("minigrid:MiniGrid-DoorKey-5x5-v0"),
    "babyai": lambda: gym.make("minigrid:BabyAI-GoToLocal-v0"),
    "atari": lambda: wrappers.AtariPreprocessing(gym.make("ale_py:ALE/Pong-v5", frameskip=1), screen_size=16),
    "wrappers": make_wrapped_pendulum,
    "monitor": make_monitored_cartpole,
    "custom": CustomEnv,
    "reacher-wrapped": lambda: wrappers.FrameStackObservation(gym.make("SparseReacher-v0"), 2),
    "vector": make_vector,
    "curriculum": lambda: ResimulationVectorEnv(
        make_vec("Pendulum-v1", 4, max_episode_steps=4), {CountingStrategy(): 0.5}
    ),
}
