import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from resim_envs import GoalFeatureObservation, ResimulationVectorEnv, make_vec
from resim_envs.learning import ObservationNormalizer, RunningMoments


def make_goal_space(dtype, shape=(2,)):
    box = spaces.Box(0, 100, shape, dtype)
    return spaces.Dict(observation=box, achieved_goal=box, desired_goal=box)


@settings(deadline=None, derandomize=True)
@given(st.lists(st.lists(st.floats(-100, 100), min_size=1, max_size=5), min_size=1, max_size=5), st.floats(0.1, 1))
def test_moments_are_those_of_all_samples_with_decayed_weights(batches, decay):
    moments = RunningMoments((), decay)
    for batch in batches:
        moments.update(np.array(batch))
    samples = np.concatenate(batches)
    weights = np.repeat(decay ** np.arange(len(batches))[::-1], [len(batch) for batch in batches])
    mean = np.average(samples, weights=weights)
    assert moments.mean == pytest.approx(mean, abs=1e-9)
    assert moments.variance == pytest.approx(np.average((samples - mean) ** 2, weights=weights), abs=1e-9)


def test_a_constant_is_not_amplified():
    moments = RunningMoments((), 0.9)
    moments.update(np.full(900, -0.1))
    assert moments.standardize(np.array([-0.1, 0.9])) == pytest.approx([0, 1])


@pytest.mark.parametrize("outlier", [1e6, -1e300])
@pytest.mark.parametrize("batch_index", [0, 3])
def test_one_outlier_barely_changes_the_scale(outlier, batch_index):
    batches = np.random.default_rng(0).normal(size=(4, 1000, 1))
    batches[batch_index, 5] = outlier
    normalizer = ObservationNormalizer(spaces.Box(-np.inf, np.inf, (1,), np.float64))
    for batch in batches:
        normalizer.update(batch)
    assert normalizer(np.array([[-1.0], [1.0], [outlier]])).ravel() == pytest.approx([-1, 1, 5 * np.sign(outlier)], 0.1)


def test_the_scale_follows_a_real_change_of_range():
    normalizer, rng = ObservationNormalizer(spaces.Box(-np.inf, np.inf, (1,), np.float64)), np.random.default_rng(0)
    for scale in (1e-3, 100):
        normalizer.update(scale * rng.normal(size=(1000, 1)))
    assert normalizer(np.array([[100.0]])).item() == pytest.approx(2**0.5, 0.1)


def test_goal_features_follow_their_formula():
    envs = gym.make_vec("resim_envs:SparseReacher-exp2", 200, goal_dict=True)
    envs.reset(seed=0)
    batch = [envs.step(np.random.default_rng(0).uniform(-1, 1, (200, 2)))[0] for _ in range(20)][-1]
    normalizer = ObservationNormalizer(envs.single_observation_space, goal_features=True)
    normalizer.update(normalizer.flatten(batch), np.arange(200) < 50)
    offset = batch["achieved_goal"] - batch["desired_goal"]
    state = np.hstack([batch["observation"], batch["desired_goal"], offset]).astype(np.float64)
    z = ((state - state.mean(0)) / np.where(state.std(0) > 0, state.std(0), 1)).clip(-5, 5)
    e = offset / np.sqrt(batch["desired_goal"][:50].var(0).mean())
    distance = np.linalg.norm(e, axis=1, keepdims=True)
    u = 1.5 * e / (distance + 0.15)
    expected = np.hstack([z, u, np.log(distance + 0.02) + 1, u[:, :1] * z, u[:, 1:] * z])
    np.testing.assert_allclose(normalizer(batch), expected, atol=1e-4)


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint64, np.int16, np.float16])
def test_goals_of_any_dtype_and_shape_give_the_same_inputs(dtype, shape):
    values = np.random.default_rng(0).integers(0, 100, (3, 50, 4))
    inputs = []
    for each_dtype, each_shape in ((np.float64, (4,)), (dtype, shape)):
        normalizer = ObservationNormalizer(space := make_goal_space(each_dtype, each_shape), goal_features=True)
        batch = dict(zip(space, values.reshape(3, 50, *each_shape).astype(each_dtype), strict=True))
        normalizer.update(normalizer.flatten(batch))
        inputs.append(normalizer(batch))
    np.testing.assert_allclose(*inputs, atol=1e-4)


def test_unsuitable_observations_are_named():
    normalizer = ObservationNormalizer(spaces.Box(0, 1, (3,)))
    with pytest.raises(ValueError, match="no-goal-features"):
        ObservationNormalizer(spaces.Box(0, 1, (3,)), goal_features=True)
    with pytest.raises(ValueError, match=r"batch.*\(3,\)"):
        normalizer(np.zeros(3))
    with pytest.raises(FloatingPointError, match="inf in its observation"):
        normalizer(np.array([[0, np.inf, 0]]))


def test_the_goal_feature_wrapper_is_the_same_on_single_and_vector_environments():
    env = GoalFeatureObservation(gym.make("SparseReacher-exp2", goal_dict=True))
    curriculum = ResimulationVectorEnv(
        make_vec("SparseReacher-exp2", 6, goal_dict=True, autoreset_mode="SameStep"), "g"
    )
    envs = GoalFeatureObservation(curriculum)
    np.testing.assert_allclose(env.reset(seed=3)[0], envs.reset(seed=3)[0][0], atol=1e-6)
    for action in np.random.default_rng(0).uniform(-0.3, 0.3, (50, 2)):
        observation, info = env.step(action)[0], envs.step(np.tile(action, (6, 1)))[4]
    np.testing.assert_allclose(observation, info["final_obs"][0], atol=1e-6)
    assert observation in env.observation_space
    assert envs.single_observation_space == env.observation_space


def test_the_goal_feature_wrappers_calibration_leaves_environments_unseeded():
    envs = [GoalFeatureObservation(gym.make("SparseReacher-exp2", goal_dict=True)) for _ in range(2)]
    assert not np.array_equal(*(env.reset()[0] for env in envs))
