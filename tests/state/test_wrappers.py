"""Gymnasium's wrappers, single and vector."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers as W
from state.replay_assertions import V, assert_replays, assert_same, is_different, run_actions, sample_actions

from resim_envs import SnapshotError, make_vec, restore_state, save_state

SINGLE = {
    W.TimeLimit: {"max_episode_steps": 9},
    W.Autoreset: {},
    W.RecordEpisodeStatistics: {},
    W.StickyAction: {"repeat_action_probability": 0.5, "repeat_action_duration": (1, 3)},
    W.RepeatAction: {"num_repeats": 2},
    W.DelayObservation: {"delay": 3},
    W.TimeAwareObservation: {},
    W.FrameStackObservation: {"stack_size": 3},
    W.NormalizeObservation: {},
    W.NormalizeReward: {},
    W.MaxAndSkipObservation: {"skip": 3},
    W.ClipAction: {},
    W.RescaleAction: {"min_action": np.float32(0), "max_action": np.float32(1)},
    W.DiscretizeAction: {"bins": 5},
    W.TransformAction: {"func": np.negative, "action_space": None},
    W.TransformObservation: {"func": np.negative, "observation_space": None},
    W.FlattenObservation: {},
    W.ReshapeObservation: {"shape": (1, 3)},
    W.RescaleObservation: {"min_obs": np.float32(0), "max_obs": np.float32(1)},
    W.DtypeObservation: {"dtype": np.float64},
    W.DiscretizeObservation: {"bins": 4},
    W.TransformReward: {"func": abs},
    W.ClipReward: {"min_reward": -1.0},
}
RENDERING = {
    W.AddRenderObservation: {},
    W.RenderCollection: {},
    W.AddWhiteNoise: {"probability_of_noise_per_pixel": 0.1},
    W.ObstructView: {"obstructed_pixels_ratio": 0.1, "obstruction_width": 4},
}
VECTOR = {
    V.RecordEpisodeStatistics: {},
    V.NormalizeObservation: {},
    V.NormalizeReward: {},
    V.DictInfoToList: {},
    V.FlattenObservation: {},
    V.RescaleObservation: {"min_obs": np.float32(0), "max_obs": np.float32(1)},
    V.TransformObservation: {"func": np.negative},
    V.ClipAction: {},
    V.ClipReward: {"min_reward": -1.0},
}


def make_pendulum(**options):
    return gym.make("Pendulum-v1", max_episode_steps=20, **options)


@pytest.mark.parametrize("wrapper", [*SINGLE, *RENDERING])
def test_single_wrappers_replay(wrapper):
    def build():
        if wrapper in SINGLE:
            return wrapper(make_pendulum(), **SINGLE[wrapper])
        return wrapper(make_pendulum(render_mode="rgb_array"), **RENDERING[wrapper])

    assert_replays(build(), build(), steps=30 if wrapper in SINGLE else 3)


@pytest.mark.parametrize("wrapper", VECTOR)
def test_vector_wrappers_replay(wrapper):
    def build():
        return wrapper(make_vec("Pendulum-v1", 2, max_episode_steps=7), **VECTOR[wrapper])

    assert_replays(build(), build())


@pytest.mark.parametrize("wrapper", [W.DelayObservation, W.MaxAndSkipObservation, W.FrameStackObservation])
def test_the_observation_comes_back_at_every_step_of_an_episode(wrapper):
    env = wrapper(make_pendulum(), **SINGLE[wrapper])
    seen = [(env.reset(seed=0)[0], save_state(env))]
    seen += [(env.step(action)[0], save_state(env)) for action in sample_actions(env, 7)]
    for observation, snapshot in seen:
        assert_same(restore_state(env, snapshot)[0], observation)


def test_a_snapshot_from_step_k_ends_after_the_rest_of_the_episode():
    env = gym.make("Pendulum-v1", max_episode_steps=50)
    env.reset(seed=0)
    run_actions(env, sample_actions(env, 18))
    snapshot = save_state(env)
    for _ in range(3):
        restore_state(env, snapshot)
        assert [env.step(action)[3] for action in sample_actions(env, 32)] == [False] * 31 + [True]


def test_learned_state_is_preserved_on_request():
    env = W.NormalizeObservation(make_pendulum())
    env.reset(seed=0)
    snapshot, raw = save_state(env), env.unwrapped._get_obs()
    run_actions(env, sample_actions(env, 10))
    statistics = copy.deepcopy(vars(env.obs_rms))
    observation = restore_state(env, snapshot, learned=False)[0]
    assert_same(vars(env.obs_rms), statistics)
    np.testing.assert_allclose(observation, (raw - statistics["mean"]) / np.sqrt(statistics["var"] + 1e-8), rtol=1e-6)
    restore_state(env, snapshot)
    assert is_different(vars(env.obs_rms), statistics)


def test_a_resumed_episode_counts_from_where_it_resumed():
    env = W.RecordEpisodeStatistics(make_pendulum())
    env.reset(seed=0)
    run_actions(env, sample_actions(env, 15))
    restore_state(env, save_state(env), learned=False)
    steps = [env.step(action) for action in sample_actions(env, 5)]
    assert steps[-1][4]["episode"]["l"] == 5
    assert steps[-1][4]["episode"]["r"] == sum(step[1] for step in steps)


def test_stateless_wrappers_and_checkers_do_not_count():
    env = make_pendulum()
    raw = env.reset(seed=0)[0]
    other = W.TransformObservation(make_pendulum(disable_env_checker=True, g=10), np.negative, None)
    assert_same(restore_state(other, save_state(env))[0], -raw)
    assert_same(restore_state(env, save_state(other))[0], raw)


@pytest.mark.parametrize(
    ("other", "named"),
    [
        (lambda: make_pendulum(g=3.0), "g=3"),
        (lambda: gym.make("Pendulum-v1"), "max_episode_steps=200"),
        (lambda: W.FrameStackObservation(make_pendulum(), 2), "FrameStackObservation"),
        (lambda: gym.make("CartPole-v1"), "CartPoleEnv"),
        (lambda: gym.make("SparseReacher-v0"), "SparseReacher"),
    ],
)
def test_a_mismatched_snapshot_raises_and_changes_nothing(other, named):
    env, target = make_pendulum(), other()
    env.reset(seed=0)
    target.reset(seed=1)
    before = save_state(target)
    with pytest.raises(SnapshotError, match=named):
        restore_state(target, save_state(env))
    assert save_state(target) == before


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
@pytest.mark.parametrize("env_id", ["Pendulum-v1", "SparseReacher-v0"])
def test_copies_of_a_saved_environment_are_independent(env_id, duplicate):
    env = W.FrameStackObservation(gym.make(env_id), 2)
    env.reset(seed=0)
    start = save_state(env)
    run_actions(env, sample_actions(env, 3))
    later, second_env = save_state(env), duplicate(env)
    assert save_state(second_env) == later
    restore_state(second_env, duplicate(start))
    assert save_state(env) == later != save_state(second_env)


def test_a_snapshot_shares_no_memory_with_the_callers_objects():
    env = W.DelayObservation(W.TransformObservation(make_pendulum(), np.negative, None), 0)
    observation = env.reset(seed=0)[0]
    expected, snapshot = observation.copy(), save_state(env)
    observation[:] = 9
    restore_state(env, snapshot)[0][:] = 9
    env.unwrapped.state[:] = 9
    assert_same(restore_state(env, snapshot)[0], expected)


@pytest.mark.parametrize(
    "build", [make_pendulum, lambda: make_pendulum().unwrapped, lambda: make_vec("Pendulum-v1", 2)]
)
def test_saving_before_the_first_reset_says_so(build):
    with pytest.raises(gym.error.ResetNeeded, match="reset"):
        save_state(build())
