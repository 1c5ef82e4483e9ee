"""`save_state`, `restore_state` and `set_goal` on Stable-Baselines3's `VecEnv`s."""

import contextlib
import copy

import gymnasium as gym
import numpy as np
import pytest

from resim_envs import ResimulationVectorEnv, Snapshot, SnapshotError, make_vec, restore_state, save_state, set_goal
from resim_envs.state import Restorable

pytest.importorskip("stable_baselines3")
from stable_baselines3.common import vec_env as sb3_vec_env
from stable_baselines3.common.env_util import make_vec_env

from resim_envs.sb3 import ResimulationVecEnv

NUM_ENVS = 3
BASES = pytest.mark.parametrize("base", ["dummy", "subprocess", "curriculum"])


@pytest.fixture
def make_base():
    with contextlib.ExitStack() as stack:

        def make_vec_env_base(base, env_id, wrapper_class=None, **kwargs):
            if base == "curriculum":
                inner = make_vec(env_id, NUM_ENVS, autoreset_mode="SameStep", **kwargs)
                envs = ResimulationVecEnv(ResimulationVectorEnv(inner, "uniform"))
            elif base == "dummy":
                envs = make_vec_env(env_id, NUM_ENVS, wrapper_class=wrapper_class, env_kwargs=kwargs)
            else:
                options = {"vec_env_cls": sb3_vec_env.SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
                envs = make_vec_env(env_id, NUM_ENVS, wrapper_class=wrapper_class, env_kwargs=kwargs, **options)
            stack.callback(envs.close)
            envs.seed(0)
            return envs

        yield make_vec_env_base


def run_steps(envs, step_count, seed=0):
    envs.action_space.seed(seed)
    actions = np.array([[envs.action_space.sample() for _ in range(envs.num_envs)] for _ in range(step_count)])
    return [copy.deepcopy(envs.step(batch)[:3]) for batch in actions]


@BASES
def test_a_stack_of_wrappers_replays_exactly_in_place_and_from_a_file(make_base, base, tmp_path):
    def make_envs():
        envs = sb3_vec_env.VecCheckNan(make_base(base, "Pendulum-v1", max_episode_steps=9))
        return sb3_vec_env.VecNormalize(sb3_vec_env.VecFrameStack(envs, 3))

    envs = make_envs()
    envs.reset()
    expected_observations = run_steps(envs, 13)[-1][0]
    save_state(envs).save(tmp_path / "envs")
    expected = run_steps(envs, 20, seed=1)
    for target in (envs, make_envs()):
        observations, infos = restore_state(target, Snapshot.load(tmp_path / "envs"))
        np.testing.assert_array_equal(observations, expected_observations)
        assert [type(info) for info in infos] == [dict] * NUM_ENVS
        np.testing.assert_equal(run_steps(target, 20, seed=1), expected)


@BASES
@pytest.mark.filterwarnings("ignore:The environment is already wrapped with a `Monitor`")
def test_a_single_environments_state_goes_into_one_sub_env(make_base, base):
    env = gym.make("Pendulum-v1", max_episode_steps=9)
    env.reset(seed=9)
    expected_observation = [env.step([1.0])[0] for _ in range(5)][-1]
    envs = sb3_vec_env.VecNormalize(sb3_vec_env.VecMonitor(make_base(base, "Pendulum-v1", max_episode_steps=9)))
    envs.reset()
    run_steps(envs, 2)
    expected, sample_count = envs.get_original_obs(), envs.obs_rms.count
    expected[0] = expected_observation
    observations, _ = restore_state(envs, save_state(env), indices=0)
    np.testing.assert_array_equal(observations, envs.normalize_obs(expected))
    np.testing.assert_array_equal(envs.get_original_obs(), expected)
    assert envs.obs_rms.count == sample_count
    *_, dones, infos = [envs.step(np.zeros((NUM_ENVS, 1))) for _ in range(4)][-1]
    assert (dones.tolist(), infos[0]["episode"]["l"]) == ([True, False, False], 4)


@pytest.mark.filterwarnings("ignore:The environment is already wrapped with a `Monitor`")
def test_vec_monitor_does_not_decide_compatibility_and_counts_from_the_restore(make_base):
    source, target = (make_base("dummy", "Pendulum-v1", max_episode_steps=9) for _ in range(2))
    target = sb3_vec_env.VecMonitor(target)
    for envs, step_count in ((source, 8), (target, 3)):
        envs.reset()
        run_steps(envs, step_count)
    restore_state(target, save_state(source))
    assert [info["episode"]["l"] for info in target.step(np.zeros((NUM_ENVS, 1)))[3]] == [1] * NUM_ENVS


@BASES
def test_a_goal_shows_in_the_newest_frame_of_a_dict_observation(make_base, base):
    envs = sb3_vec_env.VecFrameStack(make_base(base, "SparseReacher-exp0", goal_dict=True), 2)
    envs.reset()
    expected = run_steps(envs, 3)[-1][0]
    expected["desired_goal"][1, 2:] = [0.1, 0.2]
    np.testing.assert_equal(dict(set_goal(envs, [0.1, 0.2], indices=1)), dict(expected))


class ImageCounter(gym.Env):
    """Has no method that recomputes its observation."""

    observation_space = gym.spaces.Dict(image=gym.spaces.Box(0, 255, (8, 9, 3), np.uint8))
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.step(0)[0], {}

    def step(self, action):
        self.count += int(action)
        return {"image": self.np_random.integers(self.count, 255, (8, 9, 3), np.uint8)}, 0.0, False, False, {}


def test_a_restored_observation_passes_through_stateless_wrappers():
    envs = sb3_vec_env.DummyVecEnv([ImageCounter] * 2)
    envs = sb3_vec_env.VecTransposeImage(sb3_vec_env.VecExtractDictObs(envs, "image"))
    envs.reset()
    expected_observations, snapshot = run_steps(envs, 2)[-1][0], save_state(envs)
    expected = run_steps(envs, 3)
    np.testing.assert_array_equal(restore_state(envs, snapshot)[0], expected_observations)
    np.testing.assert_equal(run_steps(envs, 3), expected)


@BASES
def test_a_rejected_restore_changes_nothing(make_base, base):
    envs, reference_envs = (sb3_vec_env.VecFrameStack(make_base(base, "CartPole-v1"), 2) for _ in range(2))
    other_task, other_stack = (
        make_base("dummy", "Acrobot-v1"),
        sb3_vec_env.VecFrameStack(make_base(base, "CartPole-v1"), 3),
    )
    for vec_env in (envs, reference_envs, other_task, other_stack):
        vec_env.reset()
    run_steps(other_stack, 5)
    for snapshot, message in (
        (save_state(other_task), "Acrobot"),
        (save_state(other_stack), r"frame stack has shape \(12,\), not \(8,\)"),
        (save_state(envs)[0], "earlier frames of a VecFrameStack"),
    ):
        with pytest.raises(SnapshotError, match=message):
            restore_state(envs, snapshot)
    np.testing.assert_equal(run_steps(envs, 30), run_steps(reference_envs, 30))


@pytest.mark.parametrize("base", ["dummy", "subprocess"])
def test_an_engine_that_needs_action_replay_restores_under_restorable(make_base, base):
    pytest.importorskip("Box2D")
    envs = make_base(base, "LunarLander-v3", wrapper_class=Restorable)
    envs.reset()
    run_steps(envs, 20)
    snapshot, expected = save_state(envs), run_steps(envs, 100)
    restore_state(envs, snapshot)
    np.testing.assert_equal(run_steps(envs, 100), expected)


def test_an_error_in_a_worker_is_raised_and_the_worker_continues(make_base):
    envs = make_base("subprocess", "CartPole-v1")
    with pytest.raises(gym.error.ResetNeeded):
        save_state(envs)
    assert envs.reset().shape == (NUM_ENVS, 4)


def test_an_unknown_wrapper_raises(make_base):
    class ScaledRewards(sb3_vec_env.VecCheckNan):
        pass

    with pytest.raises(SnapshotError, match="VecEnv wrapper ScaledRewards"):
        save_state(ScaledRewards(make_base("dummy", "CartPole-v1")))
