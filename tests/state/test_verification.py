"""Action replay, and the verification that selects a backend or names what cannot be saved."""

import itertools
import time

import gymnasium as gym
import numpy as np
import pytest
from state.replay_assertions import (
    assert_replays,
    assert_same,
    is_different,
    make,
    pass_through_file,
    run_actions,
    sample_actions,
)

from resim_envs import ResimulationVectorEnv, Snapshot, SnapshotError, make_vec, restore_state, save_state, set_goal
from resim_envs.state import Restorable, members_of
from resim_envs.state.action_replay import Backend
from resim_envs.state.adapter_stack import get_stack
from resim_envs.state.tree_nodes import estimate_bytes

HIDDEN = {"counter": itertools.count(), "is_open": False, "stepped": set()}
INDEX = np.arange(1)


def integrate(position):
    """A generator, whose state cannot be read."""
    while True:
        position += yield position


class Engine(gym.Env):
    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64), gym.spaces.Discrete(3)
    difficulty = 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.engine, self.desired_goal = integrate(self.np_random.random()), np.array([9.0])
        self.achieved_goal = np.array([next(self.engine)])
        return self._get_obs(), {}

    def step(self, action):
        self.achieved_goal = np.array([self.engine.send(self.difficulty * action + self.np_random.normal())])
        return self._get_obs(), -abs(self.achieved_goal - self.desired_goal)[0], False, False, {}

    def set_goal(self, goal):
        self.desired_goal = goal

    def _get_obs(self):
        return np.concatenate([self.achieved_goal, self.desired_goal])


class WornEngine(Engine):
    """Its engine has state that outlives resets, and that matters."""

    def __init__(self):
        self.wear = (step for step in itertools.count())

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward - next(self.wear), *rest


class Pendulums(gym.Env):
    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (6,), np.float64), gym.spaces.Discrete(3)

    def __init__(self):
        self.pymunk = pytest.importorskip("pymunk")
        self.space, self.bodies = self.pymunk.Space(), []
        self.space.gravity = 0, -9
        self.space.add(self.pymunk.Segment(self.space.static_body, (-9, 0), (9, 0), 0.1))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        for body in self.bodies:
            self.space.remove(body, *body.shapes)
        self.bodies = [self.pymunk.Body(1, 1) for _ in range(3)]
        for height, body in enumerate(self.bodies):
            body.position = self.np_random.normal(0, 0.1), 0.6 + height
            self.space.add(body, self.pymunk.Circle(body, 0.5))
        return self._get_obs(), {}

    def step(self, action):
        self.bodies[0].apply_impulse_at_local_point((0.2 * (int(action) - 1), 0))
        self.space.step(0.05)
        return self._get_obs(), 0.0, False, False, {}

    def _get_obs(self):
        return np.array([tuple(body.position) for body in self.bodies]).ravel()


class Reseeding(Engine):
    def reset(self, *, seed=None, options=None):
        self.rng = np.random.default_rng(seed)
        self.achieved_goal, self.desired_goal = self.rng.random(1), self.rng.random(1)
        return self._get_obs(), {}

    def step(self, action):
        return self._get_obs(), self.rng.random(), False, False, {}


def make_time_limited_factory(cls, step_count=12):
    return lambda: gym.wrappers.TimeLimit(cls(), step_count)


@pytest.mark.parametrize(
    ("cls", "backend"),
    [(Reseeding, Backend.GRAPH), (Engine, Backend.REPLAY), (Pendulums, Backend.REBUILD), (WornEngine, Backend.HISTORY)],
)
def test_the_fastest_exact_backend_is_selected(cls, backend, tmp_path):
    envs = make_vec(make_time_limited_factory(cls), 2)
    assert_replays(envs, make_vec(make_time_limited_factory(cls), 2), steps=40, through=pass_through_file(tmp_path))
    assert get_stack(envs.envs[0]).backend is backend


@pytest.mark.parametrize(
    "create",
    [
        make_time_limited_factory(Engine),
        make_time_limited_factory(Pendulums),
        lambda: make("BipedalWalker-v3", max_episode_steps=9),
    ],
)
def test_taking_snapshots_changes_nothing_that_is_returned(create):
    envs, control = make_vec(create, 1), make_vec(create, 1)
    actions = sample_actions(envs, 45)
    assert_same(envs.reset(seed=0), control.reset(seed=0))
    results = run_actions(envs, actions[:30]) + [
        (save_state(envs), *run_actions(envs, [action]))[1] for action in actions[30:]
    ]
    assert_same(results, run_actions(control, actions))


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_branches_goals_and_time_limits_are_part_of_the_log(mode):
    envs = make_vec(make_time_limited_factory(Engine), 1, vectorization_mode=mode)
    sub_envs, actions = members_of(envs), sample_actions(envs, 14)
    envs.reset(seed=0)
    run_actions(envs, actions[:5])
    start, unbranched = sub_envs.save(INDEX), run_actions(envs, actions[:2])
    sub_envs.restore(INDEX, start, np.ones(1, np.uint64), np.array([[3.0]]), reset_elapsed_steps=True)
    assert is_different(run_actions(envs, actions[:2])[0][0][0, 0], unbranched[0][0][0, 0])
    observation = set_goal(envs, [4.0])
    envs.set_attr("difficulty", 2.0)
    snapshot, expected = save_state(envs), run_actions(envs, actions)
    assert [result[3][0] for result in expected].index(True) == 9
    assert_same(restore_state(envs, snapshot)[0], observation)
    assert_same(run_actions(envs, actions), expected)
    assert (sub_envs.uses_action_replay(), sub_envs.replayed_steps) == (True, 5 + 7)
    envs.close()


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_snapshots_of_one_episode_share_its_log(mode, tmp_path):
    envs = make_vec(Engine, 1, vectorization_mode=mode)
    envs.reset(seed=0)
    snapshots = [(envs.step([1]), save_state(envs))[1] for _ in range(200)]
    envs.close()
    Snapshot.concatenate(snapshots).save(tmp_path / "batch")
    assert (tmp_path / "batch").stat().st_size < 200 * 300
    assert estimate_bytes(Snapshot.concatenate(snapshots)) < 200 * 1000


def test_a_replay_appears_in_no_statistics():
    envs = make_vec(lambda: gym.wrappers.RecordEpisodeStatistics(make_time_limited_factory(Engine, 4)()), 1)
    sub_envs = members_of(envs)
    envs.reset(seed=0)
    run_actions(envs, sample_actions(envs, 4))
    sub_envs.restore(INDEX, sub_envs.save(INDEX), None, None)
    assert envs.get_attr("episode_count") == (1,)


def test_an_opaque_object_needs_a_restorable():
    env = Engine()
    env.reset(seed=0)
    with pytest.raises(SnapshotError, match=r"Engine: its attribute `engine` is a builtins.generator.*Restorable"):
        save_state(env)
    assert_replays(Restorable(Engine()), Restorable(Engine()))


def test_an_engine_that_was_changed_behind_the_log_is_noticed():
    env = Restorable(Engine())
    env.reset(seed=0)
    env.unwrapped.engine.send(1.0)
    env.step(0)
    with pytest.raises(SnapshotError, match="another observation"):
        restore_state(env, save_state(env))


class Leaking(gym.RewardWrapper):
    def reward(self, reward):
        self.bonus = next(HIDDEN["counter"])
        return reward + self.bonus


class Clocked(Engine):
    def step(self, action):
        return super().step(time.perf_counter())


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (
            lambda: gym.wrappers.ClipReward(Leaking(gym.make("CartPole-v1")), -1),
            r"^Leaking does not.*`bonus` of Leaking",
        ),
        (Clocked, r"Clocked: its attribute `engine`.*action replay is not exact"),
    ],
)
def test_hidden_state_is_named_before_training_and_only_where_snapshots_are_needed(create, message):
    envs = make_vec(create, 3)
    with pytest.raises(SnapshotError, match=message):
        ResimulationVectorEnv(envs, "s")
    curriculum = ResimulationVectorEnv(envs, "none")
    curriculum.reset(seed=0)
    assert len(run_actions(curriculum, sample_actions(curriculum, 60))) == 60
    with pytest.raises(SnapshotError, match=message):
        save_state(envs)


class RareDoor(Reseeding):
    def step(self, action):
        HIDDEN["stepped"].add(id(self))
        return self._get_obs(), float(HIDDEN["is_open"]), False, False, {}


def test_verification_steps_only_scratch_instances_and_continues_during_training(monkeypatch):
    envs = make_vec(RareDoor, 1)
    sub_envs = members_of(envs, for_resimulation=True)
    assert HIDDEN["stepped"] and id(envs.envs[0].unwrapped) not in HIDDEN["stepped"]
    envs.reset(seed=0)
    records = sub_envs.save(INDEX)

    def run_restarts(count):
        for _ in range(count):
            sub_envs.restore(INDEX, records, None, None)
            envs.step([0])

    run_restarts(20)
    monkeypatch.setitem(HIDDEN, "is_open", True)
    with pytest.raises(SnapshotError, match="RareDoor no longer replays exactly: the reward"):
        run_restarts(70)


def test_a_task_that_scratch_instances_cannot_run_is_saved_with_a_warning():
    class NeedsOptions(Reseeding):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=options["level"])

    envs = make_vec(NeedsOptions, 1)
    envs.reset(options={"level": 3})
    with pytest.warns(RuntimeWarning, match="NeedsOptions are not verified: its reset.. raised TypeError"):
        snapshot = save_state(envs)
    expected = envs.step([0])
    restore_state(envs, snapshot)
    assert_same(envs.step([0]), expected)


def test_a_task_that_cannot_be_scanned_still_runs():
    class HalfProtocol(Engine):
        def reset(self, **arguments):
            self.inner = Engine()
            self.inner.get_snapshot = list
            return super().reset(**arguments)

    envs = make_vec(make_time_limited_factory(HalfProtocol, 3), 1)
    envs.reset(seed=0)
    assert len(run_actions(envs, sample_actions(envs, 9))) == 9
    with pytest.raises(SnapshotError, match="only one of get_snapshot"):
        save_state(envs)
