from importlib.resources import files

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import resim_envs  # noqa: F401
from resim_envs.reacher.trigonometry import compute_sin_cos

ALL_ENVS = slice(None)


def sample_open_loop_actions(seed, num_envs):
    """Return actions that range from torques below the friction to torques that reach the joint limit."""
    rng = np.random.default_rng(seed)
    strength = np.geomspace(0.005, 1.5, num_envs)[:, None]
    return strength * (rng.uniform(-1, 1, (num_envs, 2)) + 0.5 * rng.normal(size=(50, num_envs, 2)))


def simulate_trajectory(physics, actions, seed=0, **options):
    envs = gym.make_vec("SparseReacher-v0", actions.shape[1], physics=physics, **options)
    envs.reset(seed=seed)
    return np.array([(envs.step(action), envs.get_rows(ALL_ENVS)[:, :4].copy())[1] for action in actions])


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.floats(0, 60), st.floats(0, 80))
def test_compiled_engine_follows_mujoco(seed, friction, spring):
    actions = sample_open_loop_actions(seed, 24)
    compiled, reference = (
        simulate_trajectory(physics, actions, seed, elbow_friction=friction, spring=spring)
        for physics in ("compiled", "mujoco")
    )
    np.testing.assert_allclose(compiled, reference, rtol=0, atol=1e-5)


def test_parity_covers_the_joint_limit_and_sticking_friction():
    actions = sample_open_loop_actions(1, 64)
    compiled, reference = simulate_trajectory("compiled", actions), simulate_trajectory("mujoco", actions)
    assert (np.abs(reference[..., 1]) > 3).mean() > 0.03
    assert (np.abs(reference[..., 3]).max(axis=0) < 0.01).sum() >= 5
    np.testing.assert_allclose(compiled, reference, rtol=0, atol=1e-8)


def test_friction_locks_the_elbow_against_a_small_torque():
    actions = np.tile([0, 0.04], (50, 1, 1))  # 8 N m, against a friction of 10
    with_friction, without_friction = (
        simulate_trajectory("mujoco", actions, elbow_friction=friction)[:, 0, 1] for friction in (None, 0)
    )
    assert np.ptp(with_friction) < 0.02 < 0.5 < np.ptp(without_friction)


def test_a_step_equals_mj_step_under_a_constant_straightening_torque():
    model = mujoco.MjModel.from_xml_path(str(files("resim_envs.reacher") / "arm.xml"))
    model.opt.solver = mujoco.mjtSolver.mjSOL_NEWTON
    data, env = mujoco.MjData(model), gym.make("SparseReacher-v0").unwrapped
    env.reset(seed=3)
    data.qpos, data.qvel = np.split(env.get_rows(ALL_ENVS)[0, :4], 2)
    for action in sample_open_loop_actions(2, 2)[:, 1]:
        env.step(action)
        data.qfrc_applied = 200 * action.clip(-1, 1)
        data.qfrc_applied[1] -= np.sign(data.qpos[1]) * 20 * (1 - np.cos(data.qpos[1]))
        mujoco.mj_step(model, data, 2)
        mujoco.mj_forward(model, data)
        np.testing.assert_allclose(env.achieved_goal, data.geom("fingertip").xpos[:2], atol=1e-9)


@pytest.mark.parametrize(("physics", "num_envs"), [("compiled", 20_000), ("mujoco", 50)])
def test_threads_change_nothing(physics, num_envs):
    actions = sample_open_loop_actions(0, num_envs)[:5]
    np.testing.assert_array_equal(*(simulate_trajectory(physics, actions, threads=threads) for threads in (1, 2)))


@pytest.mark.parametrize("physics", ["compiled", "mujoco"])
def test_full_torque_stays_inside_the_observation_space(physics):
    envs = gym.make_vec("SparseReacher-v0", 4, physics=physics)
    envs.reset(seed=0)
    for _ in range(50):
        assert envs.step([[1, 1], [1, -1], [-9, 0], [0, 9]])[0] in envs.observation_space


@settings(deadline=None, derandomize=True)
@given(st.floats(-1000, 1000))
def test_sin_cos(angle):
    np.testing.assert_allclose(compute_sin_cos(angle), (np.sin(angle), np.cos(angle)), rtol=0, atol=2e-13)
