"""Custom environments and wrappers: what is saved without code, what raises, and what `check_snapshots` detects."""

import collections
import dataclasses
import enum
import itertools
import random

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.envs.mujoco.reacher_v5 import ReacherEnv
from gymnasium.envs.toy_text.frozen_lake import FrozenLakeEnv, generate_random_map
from state.replay_assertions import (
    assert_replays,
    assert_same,
    is_different,
    pass_through_file,
    run_actions,
    sample_actions,
)

from resim_envs import SnapshotError, check_snapshots, make_vec, restore_state, save_state
from resim_envs.reacher.env import SparseReacherEnv
from resim_envs.state import Adapter, Restorable, register_adapter


class Phase(enum.Enum):
    OUT, BACK = 1, 2


@dataclasses.dataclass
class Total:
    total: float = 0.0


GLOBAL_COUNTER = itertools.count()
Visit = collections.namedtuple("Visit", "position time")


class PhasedReacher(ReacherEnv):
    def __init__(self):
        super().__init__()
        self.phase, self.shoulder = 0, self.data.qpos[:1]

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.phase += 1
        if self.phase % 4 == 0:
            self.goal = self.goal + self.np_random.normal(size=2)
            self.model.dof_damping[0] *= 1.1
        return observation, reward + self.phase + self.goal.sum() + self.shoulder[0], *rest


class Walk(gym.Env):
    """Stores every type of serializable data, and its reward depends on each."""

    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64), gym.spaces.Discrete(3)

    def __init__(self):
        self.goals = gym.spaces.Box(0, 1, (1,), seed=0)
        self.rngs = [np.random.RandomState(0), random.Random(0), np.random.Generator(np.random.Philox(0))]
        self.move, self.scale = self.forward, lambda reward: reward / 2

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.phase, self.total = np.zeros(2), Phase.OUT, Total()
        self.position, self.same_total = self.state[1:], self.total
        self.visits, self.recent, self.seen = collections.defaultdict(int), collections.deque(maxlen=3), set()
        return self._get_obs(), {}

    def forward(self, action):
        self.position += action

    def backward(self, action):
        self.position -= action

    def step(self, action):
        self.move(action)
        self.move = self.backward if action == 0 else self.forward
        self.phase = Phase(3 - self.phase.value)
        self.state[0] += sum(rng.random() for rng in self.rngs) + self.goals.sample()[0]
        self.visits[action] += 1
        self.recent.append(Visit(self.position[0], self.visits[action]))
        self.seen.add(self.position[0])
        self.total.total += self.np_random.random()
        self.steps = getattr(self, "steps", 0) + 1
        reward = self.same_total.total + self.phase.value + self.recent[0].time + len(self.seen) + self.steps
        return self._get_obs(), self.scale(reward), False, False, {}

    def _get_obs(self):
        return self.state.copy()


class Shaping(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.base, self.previous = env.unwrapped, 0.0

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        reward, self.previous = reward + observation[0] - self.previous, observation[0]
        return observation, reward, terminated, truncated, info


class Doubled(gym.ObservationWrapper):
    def observation(self, observation):
        return 2 * observation


class ChangingLake(FrozenLakeEnv):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        fresh = FrozenLakeEnv(desc=generate_random_map(4, seed=int(self.np_random.integers(1000))))
        self.P, self.desc = fresh.P, fresh.desc
        return super().reset()


class CountingReacher(SparseReacherEnv):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.count = getattr(self, "count", 0) + 1
        return observation, reward + self.count, *rest


def make_cartpole():
    return gym.make("CartPole-v1")


@pytest.mark.parametrize(
    "build", [PhasedReacher, Walk, ChangingLake, CountingReacher, lambda: Doubled(Shaping(make_cartpole()))]
)
def test_attributes_are_saved_without_code(build, tmp_path):
    assert_replays(build(), build(), through=pass_through_file(tmp_path))
    check_snapshots(build())


def test_an_attribute_made_after_the_snapshot_goes_away():
    env = Walk()
    env.reset(seed=0)
    snapshot = save_state(env)
    env.step(1)
    restore_state(env, snapshot)
    assert not hasattr(env, "steps")


def test_a_seed_branches_every_rng():
    env = Walk()
    env.reset(seed=0)
    snapshot = save_state(env)

    def sample_rngs(seed):
        restore_state(env, snapshot, seed=seed)
        return [rng.random() for rng in (env.np_random, *env.rngs)] + [env.goals.sample()[0]]

    assert sample_rngs(1) == sample_rngs(1)
    assert sample_rngs(None) == sample_rngs(None)
    assert all(len({*three}) == 3 for three in zip(sample_rngs(1), sample_rngs(2), sample_rngs(None), strict=True))


def test_a_window_survives_a_restore():
    pygame = pytest.importorskip("pygame")
    env = Walk()
    env.window = None
    env.reset(seed=0)
    before = save_state(env)
    env.window = window = pygame.Surface((2, 2))
    restore_state(env, save_state(env))
    restore_state(env, before)
    assert env.window is window


class Engine:
    def __init__(self):
        self.turns = 0


class Motorized(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.engine, self.fuel = Engine(), 100

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.engine.turns, self.fuel = self.engine.turns + 1, self.fuel - 2
        return observation, reward + self.engine.turns + self.fuel, *rest


class SelfSaving(Motorized):
    def get_snapshot(self):
        return {"turns": self.engine.turns}

    def set_snapshot(self, data):
        self.engine.turns = data["turns"]


def test_two_methods_cover_the_rest():
    assert_replays(SelfSaving(make_cartpole()), SelfSaving(make_cartpole()))


def test_a_registered_adapter_covers_the_rest():
    class Car(Walk):
        def __init__(self):
            super().__init__()
            self.engine = Engine()

        def forward(self, action):
            self.engine.turns += 1
            self.position += self.engine.turns

    class CarAdapter(Adapter):
        ignored = frozenset({"engine"})

        def save(self):
            return self.env.engine.turns

        def load(self, data, rng):
            self.env.engine.turns = data

    register_adapter(Car, CarAdapter)
    assert_replays(Car(), Car())


def test_a_restore_that_fails_half_way_is_undone():
    class FailingRestore(SelfSaving):
        def set_snapshot(self, data):
            if data["turns"] == 0:
                raise RuntimeError("not that one")
            super().set_snapshot(data)

    env = FailingRestore(make_cartpole())
    env.reset(seed=0)
    start = save_state(env)
    env.step(0)
    before = save_state(env)
    with pytest.raises(RuntimeError, match="not that one"):
        restore_state(env, start)
    assert save_state(env) == before


class Silent(Walk):
    _get_obs = None

    def reset(self, *, seed=None, options=None):
        self.position = np.zeros(2)
        return self.position, {}

    def step(self, action):
        self.position += action
        return self.position, 0.0, False, False, {}


class Noisy(gym.ObservationWrapper):
    def observation(self, observation):
        return observation + self.np_random.normal(size=4).astype(np.float32)


class Shifted(gym.Wrapper):
    def step(self, action):
        observation, *rest = self.env.step(action)
        observation = observation + 1
        return observation, *rest


class MirroredCartPole(CartPoleEnv):
    def step(self, action):
        observation, *rest = super().step(action)
        return -observation, *rest


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (Silent, "Silent"),
        (lambda: Noisy(make_cartpole()), "Noisy"),
        (lambda: Shifted(CartPoleEnv()), "Shifted"),
        (MirroredCartPole, "MirroredCartPole"),
    ],
)
def test_an_observation_that_cannot_be_computed_again_needs_restorable(build, named):
    env, control = build(), build()
    for each in (env, control):
        each.reset(seed=0)
    with pytest.raises(SnapshotError, match=f"{named}.*Restorable"):
        save_state(env)
    assert_same(run_actions(env, sample_actions(env, 3)), run_actions(control, sample_actions(env, 3)))
    assert_replays(Restorable(build()), Restorable(build()))
    assert_replays(gym.vector.SyncVectorEnv([build] * 2), make_vec(build, 2))


def test_a_wrapper_that_transforms_observations_in_step_restores_them():
    class Scaled(gym.wrappers.MaxAndSkipObservation):
        def step(self, action):
            observation, *rest = super().step(action)
            return 100 * observation, *rest

    for env in Shifted(make_cartpole()), Scaled(make_cartpole(), 2):
        for observation in (env.reset(seed=0)[0] if step == 0 else env.step(0)[0] for step in range(3)):
            assert_same(restore_state(env, save_state(env))[0], observation)


@pytest.mark.parametrize("vectorize", [lambda build: build(), lambda build: make_vec(build, 2)])
def test_the_check_names_the_layer_with_hidden_state(vectorize):
    def build():
        return Shaping(gym.wrappers.TransformReward(make_cartpole(), lambda reward: reward + next(GLOBAL_COUNTER)))

    with pytest.raises(SnapshotError, match=r"TransformReward does not replay exactly: the reward of step 1"):
        check_snapshots(vectorize(build))


def test_the_check_sees_infos_and_follows_a_policy():
    class LateLeak(gym.Wrapper):
        def step(self, action):
            *rest, _ = self.env.step(action)
            return *rest, {"leak": next(GLOBAL_COUNTER) if self.unwrapped.state[0] > -0.2 else 0}

    env = LateLeak(gym.make("MountainCar-v0"))
    check_snapshots(env)
    with pytest.raises(SnapshotError, match=r"LateLeak.*the info of step"):
        check_snapshots(env, lambda observation: 2 * int(observation[1] > 0), steps=50)


def test_branches_of_a_stochastic_task_differ():
    env = gym.make("FrozenLake8x8-v1")
    env.reset(seed=0)
    snapshot, futures = save_state(env), []
    for seed in (1, 1, 2):
        restore_state(env, snapshot, seed=seed)
        futures.append(run_actions(env, [1] * 20))
    assert_same(futures[0], futures[1])
    assert is_different(futures[0], futures[2])
