"""Parameters are not state: signatures, `set_attr`, `restore_parameters=False`; and restores are atomic."""

import dataclasses
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv
from state.replay_assertions import assert_same, is_different, make, pass_through_file, run_actions, sample_actions

from resim_envs import SnapshotError, make_vec, restore_state, save_state
from resim_envs.state import members_of

INDEX = np.arange(1)


@dataclasses.dataclass
class Road:
    friction: float = 0.0


class Car(gym.Env):
    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64), gym.spaces.Discrete(2)

    def __init__(self, speed=1.0, road=None, position=0.0, power=1.0, render_scale=1, seed=0):
        self.speed, self._road, self.position = speed, road or Road(), position
        self.engine, self.render_scale, self.seed, self.bonuses = {"power": power}, render_scale, seed, np.zeros(1)

    def reset(self, *, seed=None, options=None):
        return self._get_obs(), {}

    def step(self, action):
        self.position += self.speed * self.engine["power"] - self._road.friction
        return self._get_obs(), self.position + self.bonuses[0], False, False, {}

    def tune(self, power):
        self.engine["power"], self.bonuses[0] = power, 100

    def _get_obs(self):
        return np.array([self.position])


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (Car, lambda: Car(5.0), "speed=5"),
        (Car, lambda: Car(road=Road(0.5)), "'friction': 0.5"),
        (lambda: make_vec(Car, power=2), lambda: make_vec(Car, power=3), "power=3"),
        (lambda: FrozenLakeEnv(is_slippery=False), FrozenLakeEnv, "P="),
    ],
)
def test_other_parameters_raise_however_the_task_was_built(source, target, message):
    source = source()
    source.reset()
    with pytest.raises(SnapshotError, match=message):
        restore_state(target(), save_state(source))


def test_display_settings_seeds_and_recorders_do_not_count():
    source, target = Car(position=3.0), gym.wrappers.RecordEpisodeStatistics(Car(render_scale=2, seed=7))
    source.reset()
    assert restore_state(target, save_state(source))[0] == 3
    assert target.unwrapped.render_scale == 2
    assert restore_state(source, save_state(target))[0] == 3
    maze = make("PointMaze_UMaze-v3")
    observation = maze.reset(seed=0)[0]
    assert_same(restore_state(make("PointMaze_UMaze-v3", width=50), save_state(maze))[0], observation)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_restart_keeps_what_the_trainer_set_also_after_a_resume(mode, tmp_path):
    envs, resumed = (make_vec(Car, 1, vectorization_mode=mode) for _ in range(2))
    envs.reset()
    old = members_of(envs).save(INDEX)
    envs.set_attr("speed", 2.0)
    envs.set_attr("position", 50.0)
    envs.call("tune", 3.0)
    restore_state(resumed, pass_through_file(tmp_path)(save_state(envs)))
    for each in (envs, resumed):
        members_of(each).restore(INDEX, old, None, None)
        assert each.step([0])[1] == 106
        each.close()


def test_a_restart_keeps_a_model_that_the_trainer_changed():
    class Gravity(gym.Wrapper):
        def set_gravity(self, value):
            self.unwrapped.model.opt.gravity[2] = value

    envs = make_vec(lambda: Gravity(make("InvertedPendulum-v5")), 1)
    observations = envs.reset(seed=0)[0]
    snapshot = save_state(envs)
    envs.call("set_gravity", -2.0)
    envs.step(envs.action_space.sample())
    assert_same(restore_state(envs, snapshot, learned=False)[0], observations)
    assert envs.envs[0].unwrapped.model.opt.gravity[2] == -2
    restore_state(envs, snapshot)
    assert envs.envs[0].unwrapped.model.opt.gravity[2] == -9.81


def make_heavy_hopper():
    env = make("Hopper-v5")
    env.unwrapped.model.body_mass[:] *= 2
    env.unwrapped.model.opt.gravity[2] = -3
    return env


def make_long_cartpole():
    env = gym.make("CartPole-v1")
    env.unwrapped.length = 2.0
    return env


@pytest.mark.parametrize(
    ("create_source", "create_target"),
    [
        (lambda: gym.make("Pendulum-v1"), lambda: gym.make("Pendulum-v1", g=3.0)),
        (lambda: gym.make("CartPole-v1"), make_long_cartpole),
        (lambda: make("Hopper-v5"), make_heavy_hopper),
        (Car, lambda: Car(2.0, Road(0.5), power=4.0)),
        (lambda: gym.make("SparseReacher-v0"), lambda: gym.make("SparseReacher-v0", elbow_friction=0.0)),
    ],
)
def test_the_dynamic_state_alone_moves_into_other_parameters(create_source, create_target):
    source, target, control = create_source(), create_target(), create_target()
    actions = sample_actions(source, 5)
    observation = source.reset(seed=0)[0]
    control.reset(seed=0)
    target.reset(seed=1)
    run_actions(target, actions[:2])
    assert_same(restore_state(target, save_state(source), restore_parameters=False)[0], observation)
    actual, expected, original = (
        [result[0] for result in run_actions(env, actions)] for env in (target, control, source)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert is_different(actual, original)


def test_an_interrupt_at_any_line_of_a_restore_leaves_one_state_or_the_other():
    envs = make_vec(lambda: gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 2), 2)
    envs.reset(seed=0)
    old = save_state(envs)
    run_actions(envs, sample_actions(envs, 3))
    current, actions = save_state(envs), sample_actions(envs, 2)
    futures = [(restore_state(envs, snapshot), run_actions(envs, actions))[1] for snapshot in (old, current)]

    def trace(frame, event, argument):
        nonlocal remaining_lines
        remaining_lines -= event == "line"
        if remaining_lines == 0:
            raise KeyboardInterrupt
        return trace

    for line_count in range(1, 10**6, 23):
        restore_state(envs, current)
        remaining_lines, previous_trace = line_count, sys.gettrace()
        try:
            sys.settrace(trace)
            restore_state(envs, old)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(previous_trace)
        results = run_actions(envs, actions)
        assert not all(is_different(results, future) for future in futures), line_count
    assert line_count > 200


def add_one(values):
    values += 1


def test_an_argument_that_a_function_modifies_is_state():
    class Filling(Car):
        def __init__(self, levels):
            super().__init__()
            self.levels = levels

        def step(self, action):
            add_one(self.levels)
            return super().step(action)

    source, target = Filling(np.zeros(1)), Filling(np.zeros(1))
    source.step(0)
    restore_state(target, save_state(source))
    assert target.levels == 1
