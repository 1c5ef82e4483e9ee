"""Stable-Baselines3's algorithms and tools over a curriculum."""

import itertools

import gymnasium as gym
import numpy as np
import pytest

from resim_envs import ResimulationVectorEnv, make_vec, record_trajectory
from resim_envs.curriculum import BackwardCurriculum

sb3 = pytest.importorskip("stable_baselines3")
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback  # noqa: E402
from stable_baselines3.common.env_util import make_vec_env  # noqa: E402
from stable_baselines3.common.evaluation import evaluate_policy  # noqa: E402
from stable_baselines3.common.monitor import Monitor, load_results  # noqa: E402
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize  # noqa: E402

from resim_envs.sb3 import ResimulationCallback, ResimulationVecEnv  # noqa: E402

SMALL_MODEL = {"policy_kwargs": {"net_arch": [8]}, "seed": 0, "device": "cpu"}
VECTORIZATION_MODES = pytest.mark.parametrize("vectorization_mode", ["sync", "async"])


def make_vec_env_with_curriculum(env_id, algo, num_envs=4, **options):
    envs = make_vec(env_id, num_envs, autoreset_mode="SameStep", **options)
    return ResimulationVecEnv(ResimulationVectorEnv(envs, algo))


def collect_final_infos(envs, step_count):
    envs.seed(0)
    envs.reset()
    envs.action_space.seed(0)
    steps = [envs.step(np.array([envs.action_space.sample() for _ in range(envs.num_envs)])) for _ in range(step_count)]
    return [info for _, _, dones, infos in steps for info in itertools.compress(infos, dones)]


class FinalInfoRecorder(BaseCallback):
    def __init__(self, stop_at_call=None):
        super().__init__()
        self.infos, self.stop_at_call = [], stop_at_call

    def _on_step(self):
        self.infos += itertools.compress(self.locals["infos"], self.locals["dones"])
        return self.n_calls != self.stop_at_call


class Corridor(gym.Env):
    """Action 1 advances, and action 0 fails. The last cell gives the only reward, which is `reward_scale`."""

    LENGTH = 20
    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self):
        self.position, self.reward_scale = 0, 1.0

    def set_reward_scale(self, reward_scale):
        self.reward_scale = reward_scale

    def _get_obs(self):
        return np.array([self.position / self.LENGTH], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return self._get_obs(), {}

    def step(self, action):
        self.position += int(action)
        success = self.position == self.LENGTH
        return self._get_obs(), self.reward_scale * success, success or not action, False, {"is_success": success}


def make_backward_envs(num_envs=4, **options):
    strategy = BackwardCurriculum(record_trajectory(Corridor(), [1] * Corridor.LENGTH, seed=0))
    return make_vec_env_with_curriculum(Corridor, {strategy: 0.75}, num_envs, **options)


@VECTORIZATION_MODES
def test_steps_and_attributes_match_dummy_vec_env(vectorization_mode):
    options = {"max_episode_steps": 12}
    envs = make_vec_env_with_curriculum("CartPole-v1", "none", 2, vectorization_mode=vectorization_mode, **options)
    reference_envs = make_vec_env("CartPole-v1", 2, env_kwargs=options)
    envs.seed(3)
    reference_envs.seed(3)
    np.testing.assert_array_equal(envs.reset(), reference_envs.reset())
    timeout_flags = set()
    for step in range(40):
        actions = np.array([1, step % 2])
        (*actual, actual_infos), (*expected, expected_infos) = envs.step(actions), reference_envs.step(actions)
        np.testing.assert_equal(actual, expected)
        for actual_info, expected_info in zip(actual_infos, expected_infos, strict=True):
            if "episode" in expected_info:
                del expected_info["episode"]["t"], actual_info["episode"]["t"]
                timeout_flags.add(expected_info["TimeLimit.truncated"])
            np.testing.assert_equal({key: actual_info[key] for key in expected_info}, expected_info)
    assert timeout_flags == {False, True}
    envs.set_attr("gravity", 1.0, indices=1)
    assert envs.get_attr("gravity") == [9.8, 1.0]
    assert envs.get_attr("gravity", indices=[-1, 0]) == [1.0, 9.8]
    assert envs.has_attr("gravity")
    assert not envs.has_attr("missing")
    envs.close()


@VECTORIZATION_MODES
@pytest.mark.parametrize(
    "options", [{"low": 0.1, "high": 0.2}, [{"low": -1.0, "high": -0.9}, {}, {"low": 0.3, "high": 0.4}]]
)
def test_reset_options_match_dummy_vec_env(vectorization_mode, options):
    envs = make_vec_env_with_curriculum("MountainCar-v0", "none", 3, vectorization_mode=vectorization_mode)
    results = []
    for vec_env in (envs, make_vec_env("MountainCar-v0", 3)):
        vec_env.seed(1)
        vec_env.set_options(options)
        results.append([vec_env.reset(), vec_env.reset()])
        vec_env.close()
    np.testing.assert_array_equal(*results)


def test_the_entry_of_a_monitor_below_atari_wrappers_covers_full_games():
    gym.register_envs(pytest.importorskip("ale_py"))
    from stable_baselines3.common.atari_wrappers import AtariWrapper

    def make_env():
        return AtariWrapper(Monitor(gym.make("ALE/Breakout-v5", frameskip=1)))

    actual, expected = (
        [info.get("episode", {}).get("l") for info in collect_final_infos(envs, 250)]
        for envs in (make_vec_env_with_curriculum(make_env, "none", 1), DummyVecEnv([make_env]))
    )
    assert actual == expected
    assert expected[:4] == [None] * 4
    assert expected[4] > 400


@pytest.mark.parametrize("recorder", [None, Monitor, gym.wrappers.RecordEpisodeStatistics, VecMonitor])
def test_only_primary_episodes_report_statistics(recorder):
    envs = make_backward_envs(wrappers=[recorder] if recorder not in (None, VecMonitor) else [])
    if recorder is VecMonitor:
        envs = VecMonitor(envs, info_keywords=("is_success", "role"))
    infos = collect_final_infos(VecNormalize(envs), 30)
    assert {info["role"] for info in infos} == {"primary", "backward"}
    for info in infos:
        assert ("episode" in info) == (info.get("is_success") is not None) == (info["role"] == "primary")
        if "episode" in info:
            assert (info["episode"]["r"], info["episode"]["l"]) == (0, info["resim_episode"]["length"])


def test_monitor_files_contain_only_primary_episodes(tmp_path):
    file_numbers = itertools.count()
    envs = make_backward_envs(wrappers=[lambda env: Monitor(env, str(tmp_path / str(next(file_numbers))))])
    infos = collect_final_infos(envs, 30)
    expected_lengths = [info["resim_episode"]["length"] for info in infos if info["role"] == "primary"]
    assert load_results(tmp_path)["l"].tolist() == expected_lengths


@pytest.mark.filterwarnings("ignore:Evaluation environment is not wrapped")
@pytest.mark.parametrize("recorder", [None, Monitor, VecMonitor])
def test_evaluate_policy_on_the_training_environment_scores_the_unaltered_task(recorder):
    class AdvancingPolicy:
        def predict(self, observations, **options):
            return np.ones(len(observations), int), None

    envs = make_backward_envs(wrappers=[Monitor] if recorder is Monitor else [])
    strategy = envs.curriculum.strategies["backward"]
    frontiers = strategy.frontiers
    envs = VecMonitor(envs) if recorder is VecMonitor else envs
    step_counter = itertools.count()

    def limit_steps(*arguments):
        assert next(step_counter) < 1000

    _, lengths = evaluate_policy(AdvancingPolicy(), envs, 12, callback=limit_steps, return_episode_rewards=True)
    assert lengths == [Corridor.LENGTH] * 12
    np.testing.assert_array_equal(strategy.frontiers, frontiers)
    assert (envs.reset()[1:] > 0.5).all(), "restarts resume after the evaluation"


@pytest.mark.filterwarnings("ignore:Evaluation environment is not wrapped")
def test_ppo_continues_after_an_evaluation_on_its_own_environment():
    envs = make_vec_env_with_curriculum("CartPole-v1", "s")
    evaluation = EvalCallback(envs, n_eval_episodes=4, eval_freq=70, verbose=0)
    model = sb3.PPO("MlpPolicy", envs, n_steps=64, n_epochs=1, **SMALL_MODEL)
    model.learn(4 * 128, callback=[ResimulationCallback(), evaluation])
    expected = model.rollout_buffer.advantages.reshape(4, 64).T[6:, :1]
    np.testing.assert_array_equal(envs.curriculum.last_history.advantages[:, :1], expected)


@pytest.mark.parametrize("env_id", ["SparseReacher-exp0", "MountainCar-v0"])
def test_ppo_trains_with_swings_and_logs_primary_episodes_alone(env_id):
    envs = make_vec_env_with_curriculum(env_id, "s", **{"max_episode_steps": 50} if env_id == "MountainCar-v0" else {})
    model = sb3.PPO("MlpPolicy", VecNormalize(envs), n_steps=64, n_epochs=1, **SMALL_MODEL)
    model.learn(4 * 64 * 3, callback=[ResimulationCallback(), recorder := FinalInfoRecorder()])
    assert set(envs.curriculum.last_starts) == set(envs.curriculum.roles[1:])
    advantages, history = model.rollout_buffer.advantages.reshape(4, 64).T, envs.curriculum.last_history
    np.testing.assert_array_equal(history.advantages, advantages[:, history.members])
    primary_infos = [info for info in recorder.infos if info["role"] == "primary"]
    assert [episode["l"] for episode in model.ep_info_buffer] == [50] * len(primary_infos)
    assert min(info["resim_episode"]["length"] for info in recorder.infos) < 50


def test_ppo_continues_after_an_interrupted_rollout():
    envs = make_vec_env_with_curriculum("CartPole-v1", "s")
    model = sb3.PPO("MlpPolicy", envs, n_steps=32, n_epochs=1, **SMALL_MODEL)
    model.learn(1000, callback=[ResimulationCallback(), FinalInfoRecorder(stop_at_call=10)])
    model.learn(100, callback=ResimulationCallback(), reset_num_timesteps=False)
    assert envs.curriculum.last_starts


def test_ppo_without_the_callback_is_reported():
    envs = make_vec_env_with_curriculum("CartPole-v1", "s")
    sb3.PPO("MlpPolicy", envs, n_steps=64, n_epochs=1, **SMALL_MODEL).learn(1)
    with pytest.warns(RuntimeWarning, match="pass ResimulationCallback"):
        envs.close()


@pytest.mark.parametrize(("uses_demonstration", "expected_return"), [(True, 1), (False, 0)])
def test_ppo_learns_a_sparse_task_only_with_the_backward_curriculum(uses_demonstration, expected_return):
    envs = make_backward_envs(8) if uses_demonstration else make_vec_env_with_curriculum(Corridor, "none", 8)
    model = sb3.PPO("MlpPolicy", envs, n_steps=16, batch_size=128, n_epochs=4, learning_rate=0.03, **SMALL_MODEL)
    model.learn(2500, callback=(recorder := FinalInfoRecorder()))
    assert max(info["episode"]["r"] for info in recorder.infos if "episode" in info) == expected_return


def test_dqn_moves_the_frontier_of_the_backward_curriculum():
    envs = make_backward_envs()
    strategy = envs.curriculum.strategies["backward"]
    frontiers = [strategy.frontiers[0]]
    model = sb3.DQN("MlpPolicy", envs, buffer_size=1000, learning_starts=900, **SMALL_MODEL)
    model.learn(1000, lambda *_: frontiers.append(strategy.frontiers[0]) or True)
    assert min(frontiers) < frontiers[0]  # failures move it toward the end again


@VECTORIZATION_MODES
def test_maskable_ppo_reads_the_masks_of_restarted_states(vectorization_mode):
    contrib = pytest.importorskip("sb3_contrib")
    from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_maskable_policy
    from sb3_contrib.common.wrappers import ActionMasker

    def make_env():
        return Monitor(ActionMasker(gym.make("CartPole-v1"), lambda env: np.eye(2)[int(env.unwrapped.state[2] < 0)]))

    envs = make_vec_env_with_curriculum(make_env, "uniform", 3, vectorization_mode=vectorization_mode)
    model = contrib.MaskablePPO("MlpPolicy", envs, n_steps=32, batch_size=96, n_epochs=1, **SMALL_MODEL).learn(96)
    buffer = model.rollout_buffer
    assert envs.curriculum.last_starts
    np.testing.assert_array_equal(buffer.actions[:, 0], buffer.observations[:, 2] < 0)
    assert len(evaluate_maskable_policy(model, envs, 3, return_episode_rewards=True)[0]) == 3
    envs.close()


@VECTORIZATION_MODES
@pytest.mark.parametrize(("method", "name"), [("set_attr", "reward_scale"), ("env_method", "set_reward_scale")])
def test_a_restart_does_not_revert_a_parameter_that_the_trainer_set(vectorization_mode, method, name):
    envs = make_backward_envs(vectorization_mode=vectorization_mode)
    envs.reset()
    getattr(envs, method)(name, 3.0, indices=[1, 2])
    rewards = np.array([envs.step(np.ones(4, int))[1] for _ in range(Corridor.LENGTH)])
    assert [set(column) - {0} for column in rewards.T] == [{1}, {3}, {3}, {1}]
    envs.close()


def test_sac_with_her_trains_on_resimulated_goals():
    envs = make_vec_env_with_curriculum("SparseReacher-exp0", "g", 2, goal_dict=True)
    her = {"replay_buffer_class": sb3.HerReplayBuffer, "replay_buffer_kwargs": {"copy_info_dict": True}}
    model = sb3.SAC("MultiInputPolicy", envs, learning_starts=280, buffer_size=400, batch_size=16, **her, **SMALL_MODEL)
    model.learn(300)
    buffer = model.replay_buffer
    achieved, desired = (buffer.next_observations[key][:150] for key in ("achieved_goal", "desired_goal"))
    assert model._n_updates == 10
    assert np.isclose(desired[100, 1], achieved[49:100:50].reshape(-1, 2), atol=1e-6).all(axis=1).any()
    rewards = envs.env_method("compute_reward", achieved[:, 1], desired[:, 1], buffer.infos[:150, 1], indices=[0])[0]
    np.testing.assert_allclose(rewards, buffer.rewards[:150, 1], atol=1e-5)


def test_an_invalid_configuration_raises():
    with pytest.raises(ValueError, match="autoreset_mode='SameStep'"):
        ResimulationVecEnv(ResimulationVectorEnv(make_vec("CartPole-v1", 4), "s"))
    with pytest.raises(TypeError, match="expected a ResimulationVectorEnv"):
        ResimulationVecEnv(make_vec("CartPole-v1", 4))
    envs = make_vec_env_with_curriculum("CartPole-v1", "s")
    with pytest.raises(TypeError, match="DQN has no advantages"):
        sb3.DQN("MlpPolicy", envs, buffer_size=10).learn(8, callback=ResimulationCallback())
    with pytest.raises(TypeError, match="must train on a ResimulationVecEnv"):
        sb3.PPO("MlpPolicy", "CartPole-v1").learn(8, callback=ResimulationCallback())
    envs.set_options([{}])
    with pytest.raises(ValueError, match="a list of 4, got a list of 1"):
        envs.reset()
