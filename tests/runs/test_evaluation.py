import io
import math
from functools import partial

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pytest
from PIL import Image
from runs.run_files import read_events
from runs.toy_agent import Args, train

from resim_envs.runs import AgentArgs, Evaluation, TrainingVideos, evaluate, evaluation, record_video

make_reacher = partial(gym.make, "SparseReacher-exp2", physics="compiled")
make_rendered_reacher = partial(make_reacher, render_mode="rgb_array")


def apply_torque(observations):
    return np.full((1, 2), 0.1, np.float32)


def test_intervals_on_a_worked_example():
    result = Evaluation(np.array([1.0, 2, 3, 6]), np.ones(4, int), np.array([1.0, 1, 1, 1]))
    margin = 3.1824 * math.sqrt(14 / 3 / 4)
    assert result.return_interval == pytest.approx((3 - margin, 3 + margin), abs=1e-3)
    assert result.success_interval == pytest.approx((4 / (4 + 1.96**2), 1), abs=1e-3)
    assert (
        str(result) == "return 3.00 (95% interval -0.44 to 6.44) and success 100.0% (51.0% to 100.0%) over 4 episodes"
    )


def test_episodes_are_those_of_consecutive_seeds():
    env, lengths = gym.make("CartPole-v1"), []
    for seed in (5, 6, 7):
        observation, _ = env.reset(seed=seed)
        for length in range(1, 501):
            observation, _, terminated, _, _ = env.step(int(observation[2] > 0))
            if terminated:
                lengths.append(length)
                break
    result = evaluate(lambda batch: (batch[:, 2] > 0).astype(int), partial(gym.make, "CartPole-v1"), 3, seed=5)
    assert list(result.returns) == list(result.lengths) == lengths
    assert "success" not in str(result)


def test_dict_observations_are_batched_and_endless_episodes_truncated():
    def policy(batch):
        assert batch["desired_goal"].shape == (1, 2)
        return apply_torque(batch)

    result = evaluate(policy, partial(make_reacher, goal_dict=True), episodes=1, max_steps=7)
    assert str(result) == (
        "return -0.14 and success 0.0% (0.0% to 79.3%) over 1 episode, 1 of them truncated at the cap of 7 steps"
    )


def steer_to_goal(batch):
    return np.tanh(5 * (batch["desired_goal"] - batch["achieved_goal"])).astype(np.float32)


@pytest.mark.parametrize(
    ("env_id", "policy", "episodes"),
    [
        ("SparseReacher-exp2", steer_to_goal, 3),
        ("SparseReacher-exp2", steer_to_goal, 105),
        ("CartPole-v1", lambda batch: (batch[:, 2] > 0).astype(int), 21),
        ("MountainCar-v0", lambda batch: 2 * (batch[:, 1] > 0), 9),
        ("FrozenLake-v1", lambda batch: np.where(batch < 12, 1, 2), 100),
    ],
)
def test_batched_evaluation_equals_that_of_one_environment(env_id, policy, episodes):
    args = AgentArgs(env_id=env_id)
    task, seeds = args.make_task(), range(7, 7 + episodes)
    envs = evaluation.make_eval_envs(args, task, evaluation.uses_native_env(args, task))
    actual = evaluation.run_episodes(policy, envs, seeds, task.success_criterion, 150)
    expected = evaluate(policy, task.make_env, episodes, seed=7, max_steps=150)
    for name, value in vars(expected).items():
        np.testing.assert_allclose(getattr(actual, name), value, rtol=1e-9, err_msg=name)
    assert np.ptp(actual.returns) > 0
    if env_id in ("MountainCar-v0", "FrozenLake-v1"):
        assert actual.success_rate == np.mean(actual.returns > {"FrozenLake-v1": 0}.get(env_id, -150)) > 0


def test_a_policy_with_memory_is_reset_for_each_episode():
    class CountingPolicy:
        counts = np.zeros(8, int)

        def reset(self, indices, seeds):
            self.counts[indices] = seeds

        def __call__(self, batch):
            self.counts += 1
            return self.counts[: len(batch)] // 3 % 2

    make_env = partial(gym.make, "CartPole-v1")
    actual = evaluation.run_episodes(CountingPolicy(), evaluation.make_batch(make_env, 8), range(20), "info", 500)
    assert list(actual.lengths) == list(evaluate(CountingPolicy(), make_env, 20, seed=0).lengths)


@pytest.mark.parametrize("bad", [{"episodes": 0}, {"episodes": 10**9}, {"seed": -1}, {"max_steps": 0}])
def test_bad_counts_are_rejected(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        evaluate(apply_torque, make_reacher, **bad)


def test_later_episodes_of_a_video_are_lit_and_show_motion(tmp_path):
    episodes = record_video(
        apply_torque, partial(make_rendered_reacher, max_episode_steps=6), tmp_path / "new" / "a.mp4", seeds=range(3)
    )
    frames = np.array(imageio.mimread(tmp_path / "new" / "a.mp4"), int)
    assert [episode.length for episode in episodes] == [6, 6, 6]
    for episode in frames.reshape(3, 7, -1):
        assert episode.mean() > 100
        assert np.sum(np.abs(episode[-1] - episode[0]) > 50) > 500


def test_an_environment_that_cannot_render_names_the_package_and_leaves_no_file(tmp_path):
    class FailingRenderer(gym.Wrapper):
        def render(self):
            raise RuntimeError("No OpenGL backend could be imported.")

    with pytest.raises(OSError, match="libosmesa6"):
        record_video(apply_torque, lambda: FailingRenderer(make_rendered_reacher()), tmp_path / "a.mp4")
    with pytest.raises(ValueError, match="render_mode is None"):
        record_video(apply_torque, make_reacher, tmp_path / "a.mp4")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("capture", "steps"), [(False, []), (True, [10, 40, 50])])
def test_training_videos_come_on_schedule_and_leave_torch_s_rng_alone(tmp_path, capture, steps):
    import torch

    recorders, rng_state = {}, torch.get_rng_state()

    def on_epoch(run, epoch):
        videos = recorders.setdefault(run, TrainingVideos(run, partial(make_rendered_reacher, max_episode_steps=4)))
        if epoch <= 5:
            videos.record(lambda batch: torch.rand(1, 2).numpy(), final=epoch == 5)

    train(Args(run_dir=str(tmp_path), total_timesteps=200, capture_video=capture), on_epoch)
    assert sorted(path.name for path in tmp_path.glob("videos/*")) == [f"step-{step:010d}.mp4" for step in steps]
    assert [step for step, _ in read_events(tmp_path).get("eval/episodic_return", [])] == steps
    previews = read_events(tmp_path, "image").get("eval/video", [])
    assert [Image.open(io.BytesIO(gif.encoded_image_string)).n_frames for _, gif in previews] == [3] * len(steps)
    assert torch.equal(torch.get_rng_state(), rng_state)
