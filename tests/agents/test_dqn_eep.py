import csv
import json
import tarfile
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from resim_agents import dqn_eep
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from resim_envs import cli
from resim_envs.learning import CudaGraphFunction, ReplayBatch
from resim_envs.runs import TrainingRun, checkpoint, evaluate, load_run, resolve_args

FIXTURES = Path(__file__).parents[1] / "fixtures"
QUICK = {"quiet": True, "plots": "never", "eval_fraction": 0, "num_envs": 4, "epoch_steps": 200, "batch_size": 8}
QUICK |= {"learning_starts": 100, "effort_steps": 150, "schedule_period": 40, "hidden_units": 16, "buffer_size": 400}
QUICK |= {"train_frequency": 16, "exploration_fraction": 0, "target_network_frequency": 64, "restart_steps": 10}
ATARI = {"num_envs": 2, "effort_train_frequency": 25, "train_frequency": 25, "ending_margin": 2, "epoch_steps": 100}
RESTARTS = {"restart_share": 0.5, "effort_steps": 300, "subgoals_start": 100}
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Choice(gym.Env):
    """The first action decides both rewards: 1 and 0, or 9 and -1. The second choice succeeds 60% of the time."""

    observation_space = gym.spaces.Box(0, 1, (3,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, success_key="success"):
        self.success_key, self.choice = success_key, None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.choice = None
        return np.float32([0, 0, 1]), {}

    def step(self, action):
        if not (terminated := self.choice is not None):
            self.choice = int(action)
        is_success = terminated and self.choice == 1 and self.np_random.random() < 0.6
        reward = [(1.0, 0.0), (9.0, -1.0)][self.choice][terminated]
        return (
            np.eye(3, dtype="f")[self.choice],
            reward,
            terminated,
            False,
            {self.success_key: True} if is_success else {},
        )


class Cue(gym.Env):
    """Rewards the action that names the bright half of an image whose channels come first."""

    observation_space = gym.spaces.Box(0, 255, (2, 40, 40), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, image = int(self.np_random.integers(2)), np.zeros((2, 40, 40), np.uint8)
        image[1, 20 * self.side : 20 * self.side + 20] = 255
        return image, {}

    def step(self, action):
        return np.zeros((2, 40, 40), np.uint8), float(action == self.side), True, False, {}


def make_args(run_dir, **flags):
    for prefix, module in {"MiniGrid": "minigrid", "ALE/": "ale_py", "LunarLander": "Box2D"}.items():
        if str(flags.get("env_id", "ALE/")).startswith(prefix):
            pytest.importorskip(module)
    return dqn_eep.Args(run_dir=run_dir, **QUICK | flags)


def train(run_dir, **flags):
    return dqn_eep.train(make_args(run_dir, **flags))


@contextmanager
def open_trainer(run_dir, **flags):
    args = resolve_args(make_args(run_dir, **flags), dqn_eep.PRESETS, dqn_eep.get_task_defaults)
    with TrainingRun(args, dqn_eep.AGENT) as run:
        yield dqn_eep.Trainer(args, run)


def read_rows(run_dir):
    return [row | {"seconds": None} for row in csv.DictReader((run_dir / "progress.csv").read_text().splitlines())]


def assert_same_runs(actual_dir, expected_dir):
    assert read_rows(actual_dir) == read_rows(expected_dir)
    actual, expected = (load_run(run_dir).checkpoint["network"] for run_dir in (actual_dir, expected_dir))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def evaluate_saved_policy(run_dir, env_id, episodes):
    args = load_run(run_dir).args | {"env_id": env_id}
    return evaluate(dqn_eep.load_policy(run_dir, env_id=env_id), partial(dqn_eep.make_eval_env, args), episodes)


def list_policy_actions(policy, env, actions):
    """Return what `policy` selects along the episode that `actions` produce from seed 0."""
    observation, selected = env.reset(seed=0)[0], []
    for action in actions:
        selected.append(int(policy({key: value[None] for key, value in observation.items()})[0]))
        observation = env.step(action)[0]
    return selected


def test_the_target_mixes_double_dqn_with_a_monte_carlo_return_that_bootstraps_at_a_truncation():
    def make_q_function(*slopes):
        return lambda stacks, pellets: stacks[:, None] * torch.tensor(slopes)

    batch = ReplayBatch(
        stacks=torch.tensor([1.0, 1, 2, 2, 3]),
        pellets=torch.zeros(5, 0),
        actions=torch.tensor([0, 1]),
        rewards=torch.tensor([0.5, 0.5]),
        discounts=torch.tensor([0.9, 0]),
        returns=torch.tensor([0.7, 0.5]),
        bootstrap_rows=torch.tensor([0]),
        bootstrap_discounts=torch.tensor([0.5]),
    )
    targets = dqn_eep.compute_targets(make_q_function(0.1, 0.2), make_q_function(0.4, 0.3), batch, 0.1)
    one_step, monte_carlo = 0.5 + 0.9 * 2 * 0.3, 0.7 + 0.5 * 3 * 0.4
    assert targets.tolist() == pytest.approx([0.9 * one_step + 0.1 * monte_carlo, 0.5])


def test_q_values_in_bfloat16_are_close_to_those_in_float32():
    torch.manual_seed(0)
    network = dqn_eep.QNetwork(Cue.observation_space, 3, dqn_eep.Args(hidden_units=8, frame_stack=2, eep=False))
    inputs = torch.randint(256, (4, 2, 2, 40, 40), dtype=torch.uint8), torch.zeros(4, 0)
    assert 0 < (network(*inputs, bfloat16=True) - network(*inputs)).abs().max() < 0.002


def test_a_sub_env_acts_at_random_and_then_times_out_after_steps_without_a_reward(tmp_path):
    flags = {"eep": False, "num_envs": 2, "learning_starts": 0, "start_e": 0, "end_e": 0}
    with open_trainer(
        tmp_path, env_id="MiniGrid-DoorKey-16x16-v0", explore_after=5, reward_timeout=8, **flags
    ) as trainer:
        for step in range(1, 9):
            trainer.take_step()
            assert (len({trainer.select_actions()[0] for _ in range(20)}) > 1) == (step >= 5)
            assert trainer.progress.needs_reset.tolist() == [False, step == 8]
        assert trainer.run.episodes.summarize() == (1, 0, 8, 0)


def test_a_restarted_episode_gets_the_full_time_limit_and_a_finder_gets_its_pellet(tmp_path):
    flags = {"env_id": "MiniGrid-Empty-16x16-v0", "max_episode_steps": 12, "restart_share": 0.5, "restart_steps": 20}
    with open_trainer(tmp_path, **flags) as trainer:
        while len(trainer.subgoals) < 8:
            trainer.take_step()
        assert trainer.replay.collected[:, 7].any()
        assert not trainer.subgoals.pellets.visits[7]
        assert trainer.run.episodes.summarize("restart")[2] == 12


@pytest.mark.parametrize(
    "flags",
    [
        {"env_id": "MiniGrid-DoorKey-5x5-v0", "max_episode_steps": 30, "eval_fraction": 0.5, **RESTARTS},
        {"env_id": "LunarLander-v3", "admission": "visit-rate", "review_period": 40},
        {"env_id": "CartPole-v1", "eep": False},
        pytest.param({**ATARI, **RESTARTS, "cuda": True, "train_frequency": 4}, marks=requires_cuda),
        pytest.param({"env_id": "CartPole-v1", "cuda": True, "effort_train_frequency": 8}, marks=requires_cuda),
    ],
    ids=["minigrid", "box2d", "baseline", "atari-cuda", "vector-cuda"],
)
def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path, flags):
    train(tmp_path / "expected", total_timesteps=800, **flags)
    dqn_eep.train(make_args(tmp_path / "actual", total_timesteps=800, **flags), lambda metrics: True)
    dqn_eep.train(dqn_eep.Args(resume=tmp_path / "actual"), lambda metrics: metrics["global_step"] == 600)
    dqn_eep.main(["--resume", str(tmp_path / "actual")])
    assert_same_runs(tmp_path / "actual", tmp_path / "expected")
    last_row = read_rows(tmp_path / "actual")[-1]
    assert (int(last_row["restart_episodes"]) > 0) == ("restart_share" in flags)
    assert (int(last_row["subgoals"]) > 0) == flags.get("eep", True)


def test_atari_gives_the_same_run_in_worker_processes_and_logs_the_gallery_and_the_decisions(tmp_path):
    flags = ATARI | RESTARTS | {"total_timesteps": 300}
    train(tmp_path / "sync", **flags, plots="auto")
    dqn_eep.train(make_args(tmp_path / "async", **flags, vectorization_mode="async"), lambda metrics: True)
    dqn_eep.train(dqn_eep.Args(resume=tmp_path / "async"))
    assert_same_runs(tmp_path / "async", tmp_path / "sync")
    events = EventAccumulator(str(tmp_path / "sync")).Reload()
    assert events.Images("subgoals/gallery")[-1].width == 128 * int(read_rows(tmp_path / "sync")[-1]["subgoals"]) > 128
    assert {"charts/SPS", "losses/td_loss", "losses/q_values", "subgoals/count"} <= set(events.Tags()["scalars"])
    (tag,) = (tag for tag in events.Tags()["tensors"] if tag.startswith("subgoals/decisions"))
    assert b"admitted as subgoal 1" in events.Tensors(tag)[0].tensor_proto.string_val[0]


def test_the_functions_that_become_cuda_graphs_read_no_tensor_value_in_python(tmp_path, monkeypatch):
    operators, call_function = {}, CudaGraphFunction.__call__

    def call_and_record(self, *arguments):
        with torch.profiler.profile() as profiler:
            output = call_function(self, *arguments)
        operators[self._function.__name__] = {event.name for event in profiler.events() if is_top_level(event)}
        return output

    def is_top_level(event):
        return event.cpu_parent is None or not event.cpu_parent.name.startswith("aten::")

    flags = {"env_id": Cue, "frame_stack": 2, "effort_train_frequency": 8, "subgoals_start": 50, "end_e": 0}
    with open_trainer(tmp_path, **flags) as trainer:
        while trainer.progress.step < 128:
            trainer.take_step()
        monkeypatch.setattr(CudaGraphFunction, "__call__", call_and_record)
        for _ in range(4):
            trainer.take_step()
    assert operators.keys() == {"_select_actions", "_update", "_minimize_loss"}
    for names in operators.values():
        assert "aten::conv2d" in names
        assert not names & {"aten::item", "aten::is_nonzero", "aten::nonzero", "aten::index"}


@pytest.mark.parametrize("cuda", [False, pytest.param(True, marks=requires_cuda)])
def test_it_learns_from_images_whose_channels_come_first(tmp_path, cuda):
    flags = {"learning_rate": 1e-3, "train_frequency": 4, "frame_stack": 1, "filters": (8, 8, 8), "cuda": cuda}
    train(tmp_path, env_id=Cue, eep=False, total_timesteps=600, **flags)
    assert load_run(tmp_path).checkpoint["network"]["encoder.cnn.layers.0.weight"].shape == (8, 2, 8, 8)
    assert evaluate_saved_policy(tmp_path, Cue, episodes=20).returns.tolist() == [1] * 20


@pytest.mark.parametrize(("flags", "expected"), [({}, 8), ({"clip_rewards": True}, 1)])
def test_rewards_are_clipped_only_on_request_outside_atari(tmp_path, flags, expected):
    train(tmp_path, env_id=Choice, eep=False, total_timesteps=1200, train_frequency=4, learning_rate=0.01, **flags)
    assert evaluate_saved_policy(tmp_path, Choice, episodes=3).returns.tolist() == [expected] * 3


@pytest.mark.parametrize("key", ["is_success", "success"])
def test_an_episode_without_the_success_key_is_a_failure(tmp_path, key):
    train(
        tmp_path, env_id=partial(Choice, key), eep=False, total_timesteps=1000, epoch_steps=1000, learning_starts=1000
    )
    assert float(read_rows(tmp_path)[0]["primary_success"]) == pytest.approx(0.5 * 0.6, abs=0.06)


def test_training_reports_the_success_of_resim_eval_in_the_middle_of_learning_and_at_its_end(tmp_path, capsys):
    flags = {"env_id": "MiniGrid-Empty-Random-6x6-v0", "max_episode_steps": 12, "hidden_units": 32, "batch_size": 64}
    flags |= {"buffer_size": 5000, "pellet_scale": 0.05, "gamma": 0.9, "max_subgoals": 16, "learning_rate": 3e-3}
    flags |= {"schedule_period": 400, "train_frequency": 8, "eval_fraction": 0.2, "epoch_steps": 1000}
    rates = []
    for resume, total_timesteps in ((False, 2000), (True, 7000)):
        args = dqn_eep.Args(resume=tmp_path) if resume else make_args(tmp_path, **flags)
        args.total_timesteps = total_timesteps
        metrics = dqn_eep.train(args)
        capsys.readouterr()
        cli.main(["eval", str(tmp_path), "--json", "--episodes", "60"])
        result = json.loads(capsys.readouterr().out)
        assert result["success_low"] <= metrics["eval_success"] <= result["success_high"]
        rates.append(result["success"])
    assert 0.1 < rates[0] < 0.9 < rates[1]


def test_the_exported_policy_selects_the_same_actions_and_a_video_is_recorded(tmp_path):
    flags = {"env_id": "MountainCar-v0", "total_timesteps": 600, "epoch_steps": 600, "frame_stack": 2}
    train(tmp_path, max_episode_steps=60, capture_video=True, **flags)
    assert [path.name for path in (tmp_path / "videos").iterdir()] == ["step-0000000600.mp4"]
    cli.main(["export", str(tmp_path)])
    module = torch.export.load(tmp_path / "policy.pt2").module()
    policy, env = dqn_eep.load_policy(tmp_path), dqn_eep.make_eval_env(load_run(tmp_path).args)
    memory = torch.zeros(1, sum(policy.module.memory_sizes))

    def run_exported_module(observations):
        nonlocal memory
        actions, memory = module(
            *(torch.from_numpy(observations[key]) for key in ("frames", "age", "idle_steps")), memory
        )
        return actions

    actions = [2] * 20 + [0] * 30
    assert list_policy_actions(run_exported_module, env, actions) == list_policy_actions(policy, env, actions)
    assert memory[0, :96].sum() > 1
    torch.testing.assert_close(memory, policy._memory)


@pytest.mark.parametrize(("name", "module"), [("run-dqn-minigrid", "minigrid"), ("run-dqn-atari", "ale_py")])
def test_a_run_of_format_1_selects_the_same_actions_and_resumes(tmp_path, name, module):
    pytest.importorskip(module)
    with tarfile.open(FIXTURES / f"{name}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    run_dir, before = tmp_path / name, load_run(tmp_path / name)
    actions, rows = json.loads((run_dir / "actions.json").read_text()), read_rows(run_dir)
    with dqn_eep.make_eval_env(before.args) as env:
        assert list_policy_actions(dqn_eep.load_policy(run_dir), env, actions["taken"]) == actions["greedy"]

    dqn_eep.train(dqn_eep.Args(resume=run_dir, total_timesteps=900, eval_fraction=0))
    after, old = load_run(run_dir).checkpoint, before.checkpoint
    assert read_rows(run_dir)[: len(rows)] == rows
    assert 896 < after["progress"]["step"] == int(read_rows(run_dir)[-1]["global_step"]) <= 900
    assert after["optimizer"]["state"][0]["step"] == after["progress"]["update_count"] > old["updates"]
    assert (after["replay"]["counts"] > old["replay"]["counts"]).all()
    old_frames = old["eep"]["subgoals"]["partitions"]["frames"]
    np.testing.assert_array_equal(after["subgoals"]["partitions"]["frames"][: len(old_frames)], old_frames)


def test_a_checkpoint_writes_only_the_new_part_of_the_replay_buffer(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "BLOCK_BYTES", block_bytes := 128_000)
    flags = {"env_id": Cue, "eep": False, "buffer_size": 2000, "learning_starts": 10**6, "epoch_steps": 100}
    listings = []
    args = make_args(tmp_path, total_timesteps=1500, checkpoint_seconds=0, hidden_units=1, **flags)
    dqn_eep.train(args, lambda metrics: listings.append(set((tmp_path / checkpoint.BLOCKS).glob("*"))))
    epoch_bytes = 2 * 100 * 3200  # two frames for each episode of one step
    assert len(listings[-1]) == 2000 * 3200 / block_bytes
    assert max(len(new - old) for old, new in pairwise(listings)) <= epoch_bytes / block_bytes + 1


def test_repeated_and_replayed_steps_count_in_the_budget(tmp_path):
    step_counts = []

    class CountSteps(gym.Wrapper):
        def step(self, action):
            step_counts.append(1)
            return super().step(action)

    flags = {"env_id": "MountainCar-v0", "wrappers": (CountSteps,), "eep": False, "save_model": False}
    assert (
        train(tmp_path / "a", total_timesteps=1010, action_repeat=5, **flags)["global_step"] == len(step_counts) == 1000
    )
    metrics = train(tmp_path / "b", env_id="LunarLander-v3", total_timesteps=1500, **RESTARTS)
    replay_steps = int(read_rows(tmp_path / "b")[-1]["replay_steps"])
    assert metrics["global_step"] - load_run(tmp_path / "b").checkpoint["progress"]["step"] == replay_steps > 0


@pytest.mark.parametrize("name", ["observation", "reward"])
def test_a_non_finite_value_is_reported_as_the_tasks_and_every_env_is_closed(tmp_path, name):
    open_envs = set()

    class Faulty(Choice):
        def __init__(self):
            super().__init__()
            open_envs.add(self)

        def step(self, action):
            observation, reward, *rest = super().step(action)
            return (observation + np.nan, reward, *rest) if name == "observation" else (observation, np.inf, *rest)

        def close(self):
            open_envs.discard(self)

    with pytest.raises(FloatingPointError, match=f"the task returned .* in its {name}"):
        train(tmp_path, env_id=Faulty)
    assert not open_envs


def test_defaults_follow_the_task_and_yield_to_explicit_flags():
    def resolve(**flags):
        return resolve_args(dqn_eep.Args(**flags), dqn_eep.PRESETS, dqn_eep.get_task_defaults)

    pytest.importorskip("ale_py")
    atari, small_atari, vector = resolve(), resolve(preset="laptop"), resolve(env_id="CartPole-v1", batch_size=7)
    assert (atari.buffer_size, atari.filters, atari.clip_rewards) == (1_000_000, (32, 64, 64), True)
    assert (small_atari.buffer_size, small_atari.filters, small_atari.clip_rewards) == (100_000, (16, 32, 32), True)
    assert (vector.buffer_size, vector.batch_size, vector.clip_rewards) == (50_000, 7, False)
    assert (vector.explore_after, resolve(env_id="CartPole-v1", eep=False).explore_after) == (30, 500)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env-id Pendulum-v1", "Discrete actions"),
        ("--buffer-size 100000000000000", "GB, but this machine has"),
        ("--restart-share 0.5 --no-eep", "--restart-share has no effect with --no-eep"),
        ("--admission distance --no-eep", "--admission has no effect with --no-eep"),
        ("--restart-share 0.01", "at least one sub-environment"),
        ("--gamma 2", "--gamma is 2.0"),
        ("--filters 8 0 8", "--filters"),
    ],
)
def test_invalid_flags_raise_an_error_before_any_file_is_written(tmp_path, capsys, flags, message):
    with pytest.raises(SystemExit) as stop:
        dqn_eep.main(["--env-id", "CartPole-v1", *flags.split(), "--run-dir", str(tmp_path / "run")])
    assert message in f"{stop.value}{capsys.readouterr().err}"
    assert not (tmp_path / "run").exists()
