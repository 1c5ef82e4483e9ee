"""All that is reachable from an environment is restored, with its aliasing, and shared between snapshots."""

import collections
import functools
import importlib
import io
import random

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from state.replay_assertions import (
    assert_replays,
    assert_same,
    is_different,
    pass_through_file,
    run_actions,
    sample_actions,
)
from state.state_types import STATE_TYPES, Body, MixedEnv

from resim_envs import Snapshot, SnapshotError, make_vec, restore_state, save_state
from resim_envs.state import Restorable, members_of
from resim_envs.state.graph.topology import GraphState, intern_topology
from resim_envs.state.tree_nodes import estimate_bytes


class Base(gym.Env):
    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64), gym.spaces.Discrete(3)
    value = 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._get_obs(), {}

    def step(self, action):
        self.value = float(self.advance(int(action)))
        return self._get_obs(), self.value, False, False, {}

    def _get_obs(self):
        return np.array([self.value])


@pytest.mark.parametrize("state_type", STATE_TYPES)
def test_each_state_type_replays_from_a_file(state_type, tmp_path):
    for rare_step in (3, 12):
        assert_replays(
            MixedEnv([state_type], rare_step), MixedEnv([state_type], rare_step), through=pass_through_file(tmp_path)
        )


@settings(max_examples=40, phases=[Phase.generate], deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(sorted(STATE_TYPES)), min_size=1, max_size=5), st.integers(1, 30), st.data())
def test_random_mixes_of_state_replay_from_any_step_to_any_other(tmp_path_factory, state_types, rare_step, data):
    is_vector = data.draw(st.booleans())
    envs = [
        make_vec(MixedEnv, 1, state_types=state_types, rare_step=rare_step)
        if is_vector
        else MixedEnv(state_types, rare_step)
        for _ in "ab"
    ]
    envs[0].reset(seed=0)
    actions, snapshots, results = sample_actions(envs[0], 36), [], []
    for action in actions:
        snapshots.append(save_state(envs[0]))
        results.append(run_actions(envs[0], [action]))
    for step, index, uses_file in data.draw(
        st.lists(st.tuples(st.integers(0, 30), st.integers(0, 1), st.booleans()), min_size=3, max_size=6)
    ):
        snapshot = pass_through_file(tmp_path_factory.getbasetemp())(snapshots[step]) if uses_file else snapshots[step]
        restore_state(envs[index], snapshot)
        assert_same(
            [run_actions(envs[index], [action]) for action in actions[step : step + 6]], results[step : step + 6]
        )


class Wind(Base):
    def __init__(self):
        self.config = {"wind": 0}

    def advance(self, action):
        return self.config["wind"]


class Gusts(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.config = env.unwrapped.config

    def step(self, action):
        self.config["wind"] += 1
        return self.env.step(action)


class ClassCounter(Base):
    log = []
    total = 0

    def advance(self, action, memory=collections.deque(maxlen=2)):  # noqa: B006
        type(self).total += action
        self.log.append(action)
        memory.append(action)
        return self.total + len(self.log) + memory[0]


class SampledSpace(Base):
    def advance(self, action):
        return self.observation_space.sample()[0]


class Ported(gym.Env):
    def __init__(self):
        self.env = gym.make("CartPole-v1")
        self.observation_space, self.action_space = self.env.observation_space, self.env.action_space

    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed)

    def step(self, action):
        return self.env.step(action)


class TaskSwitch(gym.Wrapper):
    def __init__(self):
        self.tasks = [gym.make("Pendulum-v1", g=gravity, max_episode_steps=6) for gravity in (2.0, 9.0)]
        super().__init__(self.tasks[0])

    def reset(self, *, seed=None, options=None):
        self.env = self.tasks[self.env is self.tasks[0]]
        return self.env.reset(seed=seed or 3)


class PartlySelfSaving(Base):
    def __init__(self):
        self.body, self.world = Body(), {"score": 0}

    def advance(self, action):
        self.world["score"] += 1
        return self.body.move(action) + self.world["score"]

    def get_snapshot(self):
        return self.body.position

    def set_snapshot(self, data):
        self.body.position = data


def make_reward_with_closure():
    history = []
    return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: history.append(reward) or len(history))


@pytest.mark.parametrize(
    "create",
    [
        *(lambda: Gusts(Wind()), ClassCounter, SampledSpace, PartlySelfSaving, make_reward_with_closure),
        *(lambda: Restorable(Ported()), lambda: make_vec(Ported, 2), lambda: make_vec(TaskSwitch, 2)),
    ],
)
def test_state_beyond_the_attributes_of_one_layer(create, tmp_path):
    assert_replays(create(), create(), through=pass_through_file(tmp_path))


def test_a_restore_writes_in_place_but_not_into_returned_observations():
    env = Gusts(Wind())
    config = env.config
    env.reset(seed=0)
    snapshot = save_state(env)
    env.step(0)
    restore_state(env, snapshot)
    assert env.config is config is env.unwrapped.config
    stacked = gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 2)
    stacked.reset(seed=0)
    snapshot, observation = save_state(stacked), stacked.env.step(0)[0]
    expected = observation.copy()
    restore_state(stacked, snapshot)
    assert_same(observation, expected)


def test_the_callers_samples_of_the_action_space_do_not_repeat():
    env = Wind()
    env.reset(seed=0)
    env.action_space.seed(0)
    snapshot, samples = save_state(env), []
    for _ in range(2):
        restore_state(env, snapshot)
        samples.append([env.action_space.sample() for _ in range(20)])
    assert samples[0] != samples[1]


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_snapshots_share_unchanged_arrays_in_memory_and_in_a_file(mode, tmp_path):
    class Terrain(Base):
        def __init__(self):
            self.maps = [np.arange(50_000.0).reshape(200, 250), np.ones((200, 250))]

        def advance(self, action):
            return self.value + self.maps[0][0, 1]

    envs = make_vec(Terrain, 1, vectorization_mode=mode)
    envs.reset(seed=0)
    batch = Snapshot.concatenate([(envs.step([0]), save_state(envs))[1] for _ in range(40)])
    envs.close()
    batch.save(tmp_path / "batch")
    assert (tmp_path / "batch").stat().st_size < 900_000
    assert max(map(estimate_bytes, (batch, Snapshot.load(tmp_path / "batch")))) < 900_000


class GlobalNoise(Base):
    def advance(self, action):
        return np.random.normal() + random.random()  # noqa: NPY002


def test_global_rngs_are_private_to_each_sub_environment():
    envs, control = make_vec(GlobalNoise, 2), make_vec(GlobalNoise, 2)
    actions, outer_state = sample_actions(envs, 8), (np.random.get_state()[1:3], random.getstate())  # noqa: NPY002
    control.reset(seed=0)
    expected = np.array([result[1] for result in run_actions(control, actions)])
    envs.reset(seed=0)
    snapshot = save_state(envs, indices=0)
    run_actions(envs, actions[:3])
    restore_state(envs, snapshot, indices=0)
    actual = np.array([result[1] for result in run_actions(envs, actions[3:])])
    assert_same([actual[:, 0], actual[:, 1]], [expected[:5, 0], expected[3:, 1]])
    assert_same((np.random.get_state()[1:3], random.getstate()), outer_state)  # noqa: NPY002
    restore_state(envs, snapshot, indices=0, seed=1)
    assert is_different(run_actions(envs, actions[:1])[0][1][0], expected[0, 0])


def test_a_restart_preserves_what_the_sub_environments_share():
    config = {"wind": 1}

    def create():
        env = Wind()
        env.config = config
        return env

    envs = make_vec(create, 2)
    envs.reset(seed=0)
    sub_envs, index = members_of(envs, for_resimulation=True), np.arange(1)
    records = sub_envs.save(index)
    config["wind"] = 2
    sub_envs.restore(index, records, None, None)
    assert envs.step([0, 0])[1].tolist() == [2, 2]


FOREIGN_CLASSES = ["subprocess:Popen", "enum:Enum", "gymnasium.envs.registration:EnvSpec"]


@pytest.mark.parametrize("name", ["posix:system", "builtins:eval", "shutil:rmtree", "numpy:load", *FOREIGN_CLASSES])
def test_a_file_cannot_install_a_callable_from_outside_the_environment(name, tmp_path):
    env = Wind()
    env.rule = abs
    env.reset(seed=0)
    before = save_state(env)
    record = before._records[0]
    nodes = [node._replace(name=name) if node.name == "builtins:abs" else node for node in record.graph.topology.nodes]
    forged = type(record)(record.signature, GraphState(intern_topology(tuple(nodes)), record.graph.chunks))
    Snapshot(None, np.array([forged])).save(tmp_path / "forged")
    with pytest.raises(SnapshotError, match="outside the environment's packages"):
        restore_state(env, Snapshot.load(tmp_path / "forged"))
    assert env.rule is abs


def test_a_file_never_unpickles(tmp_path):
    env = Wind()
    env.log = io.StringIO()
    env.reset(seed=0)
    snapshot = save_state(env)
    env.log.write("text")
    with pytest.raises(SnapshotError, match="without running code"):
        restore_state(env, pass_through_file(tmp_path)(snapshot))
    restore_state(env, snapshot)
    assert env.log.getvalue() == ""


class GoalCaches(Base):
    def __init__(self):
        self.goal, self.get_offset = 0.0, functools.lru_cache(8)(lambda action: action + self.goal)

    @functools.lru_cache  # noqa: B019
    def get_distance(self, action):
        return action * self.goal

    def advance(self, action):
        if self.np_random.random() < 0.1:
            self.goal += 1
            self.get_distance.cache_clear()
            self.get_offset.cache_clear()
        return self.get_distance(action) + self.get_offset(action)


class LongChains(Base):
    def __init__(self):
        self.head, self.trail = Body(), ()
        for index in range(1500):
            body = Body(index)
            self.head, body.neighbor, self.trail = body, self.head, (index, self.trail)

    def advance(self, action):
        self.head, self.trail = self.head.neighbor, (action + self.trail[0], self.trail)
        return self.head.move(action) + self.trail[0]


class Market(Base):
    def __init__(self):
        pandas = pytest.importorskip("pandas")
        self.prices = pandas.DataFrame({"price": np.arange(99.0)}, pandas.date_range("2020", periods=99))
        self.today, self.interval = pandas.Timestamp("2020"), pandas.Timedelta(days=1)

    def advance(self, action):
        self.today += action * self.interval
        return self.prices.loc[self.today, "price"]


class LibraryContainers(Base):
    def __init__(self):
        self.graph = self.matrix = None

    def advance(self, action):
        if self.graph is None:
            self.graph = pytest.importorskip("networkx").DiGraph()
            self.matrix = pytest.importorskip("scipy.sparse").lil_array((3, 3))
        self.graph.add_edge(action, len(self.graph))
        self.matrix[action, 0] += 1
        return self.graph.out_degree(action) + self.matrix[1, 0]


@pytest.mark.parametrize("create", [GoalCaches, LongChains, Market, LibraryContainers])
def test_caches_long_chains_and_library_objects_replay_from_a_file(create, tmp_path):
    assert_replays(create(), create(), through=pass_through_file(tmp_path))


def test_a_file_can_install_a_class_only_from_a_module_that_the_environment_imports(tmp_path, monkeypatch):
    (tmp_path / "enemy_classes.py").write_text("class Enemy: pass")
    monkeypatch.syspath_prepend(tmp_path)
    module, source, target = importlib.import_module("enemy_classes"), Wind(), Wind()
    source.enemy_class = module.Enemy
    source.reset(seed=0)
    snapshot = pass_through_file(tmp_path)(save_state(source))
    with pytest.raises(SnapshotError, match="outside the environment's packages"):
        restore_state(target, snapshot)
    monkeypatch.setitem(globals(), "enemy_classes", module)
    restore_state(target, snapshot)
    assert target.enemy_class is module.Enemy
