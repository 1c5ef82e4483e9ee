import copy
import os
import pickle
import subprocess
import sys
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.error import ResetNeeded
from gymnasium.utils.env_checker import check_env, data_equivalence

from resim_envs import Snapshot, restore_state, save_state, set_goal

IDS = ["SparseReacher-v0", "SparseReacher-exp0", "SparseReacher-exp1", "SparseReacher-exp2"]
ACTIONS = np.random.default_rng(0).uniform(-0.3, 1, (50, 2))  # these drive the elbow into its limit


@pytest.fixture(params=["mujoco", "compiled"])
def make_env(request):
    return lambda **options: gym.make("SparseReacher-exp2", physics=request.param, **options)


def run_actions(env, actions):
    return [env.step(action) for action in actions]


def is_equal(first, second):
    return data_equivalence(first, second, exact=True)


@pytest.mark.parametrize("env_id", IDS)
@pytest.mark.parametrize("options", [{}, {"physics": "compiled", "goal_dict": True}])
def test_check_env_passes_without_a_warning(env_id, options, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        check_env(gym.make(env_id, **options).unwrapped)


@pytest.mark.parametrize(
    ("env_id", "radius", "tolerance"),
    list(zip(IDS, [0.15, 0.15, 0.15, 0.135682], [0.005, 0.01, 0.005, 0.005], strict=True)),
)
def test_starts_and_goals_follow_the_thesis(env_id, radius, tolerance):
    envs = gym.make_vec(env_id, 20_000)
    observations, _ = envs.reset(seed=0)
    assert (envs.goal_radius, envs.tolerance) == (radius, tolerance)
    goals = envs.desired_goal / radius
    uniforms = [
        (goals**2).sum(axis=1),
        np.arctan2(*goals.T) / (2 * np.pi) + 0.5,
        *(np.arcsin(observations[:, 2:4].T) / 0.2 + 0.5),
        *(observations[:, 6:8].T / 0.01 + 0.5),
    ]
    assert np.abs(np.sort(uniforms) - np.linspace(0, 1, 20_000)).max() < 0.015
    assert np.abs(np.corrcoef(uniforms) - np.eye(6)).max() < 0.03


def test_observation_reward_and_clock(make_env):
    env = make_env()
    env.reset(seed=1)
    for step, action in enumerate(2 * ACTIONS, start=1):
        observation, reward, terminated, truncated, info = env.step(action)
        shoulder, elbow, *velocities, goal_x, goal_y = env.unwrapped.get_rows(slice(None))[0, :6]
        angles = np.array([shoulder, shoulder + elbow])
        offset = 0.1 * np.array([np.cos(angles).sum(), np.sin(angles).sum()]) - [goal_x, goal_y]
        expected = [*np.cos([shoulder, elbow]), *np.sin([shoulder, elbow]), goal_x, goal_y, *velocities, *offset]
        np.testing.assert_allclose(observation, [*expected, 50 - step], rtol=1e-6, atol=1e-7)
        assert info["distance"] == pytest.approx(np.hypot(*offset))
        assert reward == pytest.approx((info["distance"] < 0.005) - np.square(action.clip(-1, 1)).sum())
        assert (terminated, truncated) == (step == 50, False)
    with pytest.raises(ResetNeeded, match="has ended"):
        env.step([0, 0])


@pytest.mark.parametrize(("distance", "expected_reward"), [(0.0045, 1.0), (0.0055, 0.0)])
def test_the_goal_is_rewarded_within_the_tolerance(make_env, distance, expected_reward):
    env = make_env()
    env.reset(seed=1)
    goal = env.unwrapped.achieved_goal - [distance, 0]
    observation = set_goal(env, goal)
    np.testing.assert_array_equal(observation[4:6], goal.astype(np.float32))
    observation, reward, _, _, info = env.step([0, 0])
    np.testing.assert_array_equal(observation[4:6], goal.astype(np.float32))
    assert (reward, info["reward_goal"], info["is_success"]) == (
        expected_reward,
        expected_reward,
        bool(expected_reward),
    )


def test_a_given_goal_changes_nothing_else(make_env):
    fixed_goal_env, sampled_goal_env = make_env(goal_dict=True), make_env(goal_dict=True)
    first, second = fixed_goal_env.reset(seed=2, options={"goal": [0.01, -0.02]})[0], sampled_goal_env.reset(seed=2)[0]
    assert first["desired_goal"].tolist() == [0.01, -0.02]
    assert is_equal(first["observation"], second["observation"])
    assert is_equal(fixed_goal_env.reset(), sampled_goal_env.reset())


def test_compute_reward_gives_each_steps_reward_alone_and_in_batches(make_env):
    env = make_env(goal_dict=True, tolerance=0.15)
    env.reset(seed=0)
    observations, rewards, _, _, infos = zip(*run_actions(env, ACTIONS), strict=True)
    achieved, desired = (np.array([each[key] for each in observations]) for key in ("achieved_goal", "desired_goal"))
    compute_reward = env.unwrapped.compute_reward
    assert 0 < sum(info["is_success"] for info in infos) < 50
    assert tuple(map(compute_reward, achieved, desired, infos)) == rewards
    assert tuple(compute_reward(achieved, desired, np.array(infos))) == rewards
    assert tuple(compute_reward(achieved, desired, {"reward_ctrl": [info["reward_ctrl"] for info in infos]})) == rewards
    with pytest.raises(ValueError, match="copy_info_dict"):
        compute_reward(achieved, desired, [{}] * 50)


def test_replay_is_exact_here_and_in_a_new_environment(make_env):
    env = make_env()
    env.reset(seed=4)
    saved_observation = run_actions(env, ACTIONS[:20])[-1][0]
    snapshot = save_state(env)
    expected = run_actions(env, ACTIONS[20:]), env.reset()
    assert abs(np.arctan2(saved_observation[3], saved_observation[1])) > 2.9
    for target in (env, env, make_env()):
        assert is_equal(restore_state(target, snapshot)[0], saved_observation)
        steps = run_actions(target, ACTIONS[20:])
        assert [step[2] for step in steps] == [False] * 29 + [True]
        assert is_equal((steps, target.reset()), expected)
        run_actions(target, -ACTIONS[:7])


def test_replay_is_exact_in_another_process_that_has_no_torch_or_display(tmp_path):
    env = gym.make("SparseReacher-exp2")
    env.reset(seed=4)
    run_actions(env, ACTIONS[:20])
    save_state(env).save(tmp_path / "snapshot")
    np.save(tmp_path / "actions.npy", ACTIONS[20:])
    program = """
import sys, gymnasium as gym, numpy as np
env = gym.make("resim_envs:SparseReacher-exp2", render_mode="rgb_array")
from resim_envs import Snapshot, restore_state
restore_state(env, Snapshot.load("snapshot"))
np.save("steps.npy", [np.append(*env.step(action)[:2]) for action in np.load("actions.npy")])
assert env.render().any() and "torch" not in sys.modules
"""
    environment = {key: value for key, value in os.environ.items() if key != "DISPLAY"} | {"MUJOCO_GL": "disable"}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, check=True)
    assert is_equal(
        np.load(tmp_path / "steps.npy"), np.array([np.append(*step[:2]) for step in run_actions(env, ACTIONS[20:])])
    )


def test_snapshots_pass_between_engines_and_to_vector_sub_envs():
    env, envs = gym.make("SparseReacher-exp2"), gym.make_vec("SparseReacher-exp2", 3)
    env.reset(seed=0)
    envs.reset(seed=9)
    observation = run_actions(env, ACTIONS[:5])[-1][0]
    assert is_equal(restore_state(envs, save_state(env), indices=[1])[0][1], observation)
    np.testing.assert_allclose(envs.step(np.ones((3, 2)))[0][1], env.step([1, 1])[0], atol=1e-6)


def test_a_seeded_reset_of_a_used_environment_equals_that_of_a_new_one(make_env):
    used, new = make_env(), make_env()
    used.reset(seed=1, options={"goal": [0, 0]})
    run_actions(used, ACTIONS[:33])
    assert is_equal(*((env.reset(seed=5), run_actions(env, ACTIONS), env.reset()) for env in (used, new)))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_copies_are_complete_and_independent(make_env, duplicate):
    env = make_env()
    env.reset(seed=1)
    run_actions(env, ACTIONS[:10])
    second_env = duplicate(env)
    assert is_equal(*((run_actions(each, ACTIONS[10:]), each.reset()) for each in (env, second_env)))


def make_corrupt_snapshot(env):
    snapshot = save_state(env)
    return Snapshot.from_parts(snapshot._task, snapshot._records * [1, np.nan, 1, 1, 1, 1, 1, 1], None)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda env: env.step([0, np.nan]), "finite"),
        (lambda env: env.step([0, 0, 0]), r"shape \(2,\)"),
        (lambda env: env.step(0.5), r"shape \(2,\)"),
        (lambda env: set_goal(env, [0.1]), "shape"),
        (lambda env: set_goal(env, [np.nan, 0]), "finite|NaN"),
        (lambda env: env.unwrapped.set_goal(None), "goal"),
        (lambda env: env.reset(seed=7, options={"goal": [np.nan, 0]}), "finite"),
        (lambda env: env.reset(seed=7, options={"goal": "left"}), "2 numbers"),
        (lambda env: env.reset(options={"gaol": [0, 0]}), "gaol"),
        (lambda env: env.reset(seed=-1), "seed"),
        (lambda env: restore_state(env, make_corrupt_snapshot(env)), "NaN"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, message):
    env = gym.make("SparseReacher-v0")
    env.reset(seed=0)
    before = save_state(env)
    with pytest.raises(ValueError, match=message):
        call(env)
    assert save_state(env) == before


@pytest.mark.parametrize(
    "options",
    [{"difficulty": "exp3"}, {"physics": "box2d"}, {"tolerance": 0}, {"goal_radius": float("nan")}, {"spring": "20"}],
)
def test_bad_parameters_are_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        gym.make("SparseReacher-v0", **options)


def test_a_step_before_the_first_reset_raises():
    with pytest.raises(ResetNeeded, match="reset"):
        gym.make("SparseReacher-v0").step([0, 0])
