import csv
import itertools
import json
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from goal_tasks import Carry
from ppo_tasks import MatchSignal
from resim_agents import sac_her_resim as sac

from resim_envs import cli, record_trajectory
from resim_envs.learning import Transitions
from resim_envs.runs import TrainingRun, evaluate, load_checkpoint, resolve_args

QUICK = {"quiet": True, "plots": "never", "eval_fraction": 0, "width": 16, "batch_size": 16, "learning_starts": 100}
QUICK |= {"updates_per_step": 0.1, "buffer_size": 300, "total_timesteps": 450}
EXTERNAL_STEPS = itertools.count()  # a module's global, which no snapshot contains
LEARNING = QUICK | {"width": 32, "batch_size": 64, "updates_per_step": 0.5, "buffer_size": 5000, "average_rate": 0.1}


class Corridor(gym.Env):
    """Pays 1 and terminates at position 2, which random actions reach rarely, because the point slides back."""

    observation_space, action_space = gym.spaces.Box(-1, 3, (1,), np.float64), gym.spaces.Box(-2, 2, (1,))
    position = 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0.0
        return np.zeros(1), {}

    def step(self, action):
        self.position = max(0.0, self.position + 0.15 * float(action[0]) - 0.1)
        is_success = self.position >= 2
        return np.array([self.position]), float(is_success), is_success, False, {"is_success": is_success}


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def carry(cls="Carry", **kwargs):
    return {"env_id": f"goal_tasks:{cls}", "env_kwargs": {"max_episode_steps": 20, **kwargs}}


def resolve(**flags):
    return resolve_args(sac.Args(**flags), get_task_defaults=sac.get_task_defaults)


def read_progress(run_dir):
    rows = list(csv.DictReader(Path(run_dir, "progress.csv").read_text().splitlines()))
    return [{name: value for name, value in row.items() if name != "seconds"} for row in rows]


def evaluate_run(run_dir, flags, episodes=30):
    policy = sac.load_policy(run_dir, env_id=flags["env_id"])
    return evaluate(policy, sac.Args(**flags).make_eval_env, episodes)


@pytest.mark.parametrize(
    "task",
    [carry(), carry(scale=1000.0, levels=(-0.1, 25.0), terminates=True, action_cost=0.1)],
    ids=["fetch-convention", "terminating"],
)
def test_it_learns_a_sparse_goal_task(task):
    sac.train(sac.Args(**LEARNING | task | {"total_timesteps": 1000, "run_dir": "run"}))
    assert evaluate_run("run", task).success_rate >= 0.8


@pytest.mark.parametrize(
    ("observation_space", "action_space"),
    [
        (gym.spaces.Box(0, 255, (8, 8, 1), np.uint8), gym.spaces.Box(-3, 7, (2, 2), np.float16)),
        (gym.spaces.Dict(cue=gym.spaces.Discrete(2)), gym.spaces.Box(0, 5, (1,), np.uint8)),
    ],
)
def test_ordinary_sac_learns_in_any_box(observation_space, action_space):
    task = {"env_id": partial(MatchSignal, observation_space, action_space)}
    sac.train(sac.Args(**LEARNING | task | {"total_timesteps": 400, "algo": "none", "run_dir": "run"}))
    assert evaluate_run("run", task, 5).mean_return == 5


@pytest.mark.parametrize(
    "flags",
    [
        carry(reach=0.3),
        carry("CarryWithSetGoal") | {"algo": "g", "probability_critic": False, "optimizer": "adam"},
        {"env_id": "Pendulum-v1", "algo": "none"},
        {"env_id": Corridor, "env_kwargs": {"max_episode_steps": 30}, "algo": "explore", "total_timesteps": 2500},
    ],
    ids=["rare-goals", "g", "ordinary", "explore"],
)
def test_a_resumed_run_equals_an_uninterrupted_one(flags):
    sac.train(sac.Args(**QUICK | flags, run_dir="whole"))
    stop_epoch = len(read_progress("whole")) - 2
    sac.train(sac.Args(**QUICK | flags, run_dir="resumed"), lambda metrics: metrics["epoch"] == stop_epoch)
    sac.train(sac.Args(resume="resumed", env_id=flags["env_id"]))
    assert read_progress("resumed") == read_progress("whole")
    states = [load_checkpoint(sac.Args, name, sac.AGENT, env_id=flags["env_id"])[1] for name in ("whole", "resumed")]
    assert states[0]["learner"]["update_count"] > 0
    for name in ("average_actor", "target_critics", "log_alpha"):
        torch.testing.assert_close(states[0][name], states[1][name], rtol=0, atol=0)
    np.testing.assert_equal(states[0]["replay"], states[1]["replay"])


def test_every_stored_transition_is_a_step_of_the_task():
    args = resolve(**QUICK | carry(reach=0.3) | {"buffer_size": 5000, "learning_starts": 10**6})
    with TrainingRun(args, sac.AGENT) as run:
        trainer = sac.Trainer(args, run)
        trainer.run_epoch(120)
        assert trainer.envs.strategies["rare-goals"].restart_fraction > 0.5
    batch = trainer.replay.sample(5000, trainer.rng)
    expected_hands = (batch.observations[:, :2] + 0.25 * batch.actions).clip(-2, 2)
    np.testing.assert_allclose(batch.next_observations[:, :2], expected_hands, atol=1e-6)


def test_demonstrations_enter_the_replay_buffer_and_teach_the_task():
    task = {"env_id": Corridor, "env_kwargs": {"max_episode_steps": 30}}
    trajectory = record_trajectory(sac.Args(**task).make_eval_env(), np.full((30, 1), 1.8, np.float32), seed=0)
    trajectory.save("demo.resim")
    sac.train(
        sac.Args(**LEARNING | task | {"total_timesteps": 900, "demos": "demo.resim", "gamma": 0.9, "run_dir": "run"})
    )
    args, state = load_checkpoint(sac.Args, "run", sac.AGENT, env_id=Corridor)
    assert args.algo == "backward" and state["replay"]["counts"][-1] == len(trajectory) + 1
    assert evaluate_run("run", task, 1).success_rate == 1


def test_global_step_counts_every_step_of_the_training_environments():
    step_counts = []

    class Counted(Carry):
        def step(self, action):
            step_counts.append(1)
            return super().step(action)

    flags = {"env_id": Counted, "env_kwargs": {"max_episode_steps": 100}, "algo": "none", "save_model": False}
    metrics = sac.train(sac.Args(**QUICK | flags))
    assert 250 < metrics["global_step"] == len(step_counts) <= 450


def test_the_commands_train_evaluate_and_export(capsys):
    flags = "--total-timesteps 300 --learning-starts 100 --width 16 --batch-size 16 --quiet --plots never --run-dir run"
    assert cli.main(["train-sac", *flags.split()]) == 0
    capsys.readouterr()
    assert cli.main(["eval", "run", "--episodes", "3", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["episodes"] == 3
    assert cli.main(["export", "run"]) == 0
    observations, _ = sac.Args().make_task().make_vector_env(3).reset(seed=0)
    actions = torch.export.load("run/policy.pt2").module()(
        {key: torch.tensor(each) for key, each in observations.items()}
    )
    np.testing.assert_allclose(actions.detach(), sac.load_policy("run")(observations), atol=1e-6)


def test_defaults_follow_the_reward_and_the_horizon():
    sparse, dense = resolve(**carry(max_episode_steps=200)), resolve(**carry(dense=True))
    assert (sparse.algo, sparse.hindsight, sparse.probability_critic, sparse.action_repeat) == ("rare-goals", 1, 1, 4)
    assert (dense.algo, dense.hindsight, dense.probability_critic, dense.action_repeat) == ("none", 0, 0, 1)
    assert resolve(env_id="Pendulum-v1").algo == "none"
    assert resolve(**carry(max_episode_steps=100_000)).action_repeat == 20


@pytest.mark.parametrize(("time_limit", "repeat"), [(30, 1), (100, 2), (200, 4), (600, 4), (1000, 5), (9000, 20)])
def test_the_repeat_and_the_discount_of_a_search_follow_the_horizon(time_limit, repeat):
    args = resolve(env_id=Corridor, env_kwargs={"max_episode_steps": time_limit}, algo="explore")
    assert (args.action_repeat, args.gamma) == (repeat, pytest.approx(max(0.95, 0.99**repeat)))
    assert resolve(env_id=Corridor, env_kwargs=args.env_kwargs, algo="explore", action_repeat=1).gamma == 0.99


def test_the_lower_bound_lifts_only_the_targets_of_future_goals():
    args = resolve(**carry(), lower_bound=0.4)
    learner = sac.Learner(args, args.make_task(), torch.device("cpu"))
    inputs, zeros = torch.zeros(3, learner.normalizer.vector_size), torch.zeros(3)
    sample = Transitions(inputs, inputs, None, zeros, zeros.bool(), zeros, torch.tensor([0.0, 0.5, 1.0]))
    targets = learner.compute_targets(sample)[0].tolist()
    assert targets[0] < 0.1 and targets[1:] == pytest.approx([0.2, 0.4])


def test_the_default_replay_buffer_of_large_images_fits_in_4_gigabytes():
    task = partial(MatchSignal, gym.spaces.Box(0, 255, (200, 200, 1), np.uint8), gym.spaces.Box(-1, 1))
    assert (resolve(env_id=task, algo="none").buffer_size, resolve(**carry()).buffer_size) == (100_000, 1_000_000)


def test_a_task_without_snapshots_trains_without_restarts(capsys):
    class Unrepeatable(Carry):
        def step(self, action):
            return super().step(action + 1e-3 * next(EXTERNAL_STEPS))

    sac.train(sac.Args(**QUICK, env_id=Unrepeatable, env_kwargs={"max_episode_steps": 20}, run_dir="run"))
    assert "uses --algo none" in capsys.readouterr().err
    assert len(read_progress("run")) == 4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"env_id": "CartPole-v1"}, r"SAC needs Box actions, but CartPole-v1 has Discrete\(2\); use resim train$"),
        (carry() | {"algo": "s"}, "needs advantages"),
        (carry() | {"future_fraction": 0.9}, "add up to more than 1"),
        (carry(dense=True) | {"hindsight": True}, "compute_reward of two values"),
        (carry(dense=True) | {"probability_critic": True}, "needs --hindsight"),
        (carry(dense=True) | {"future_fraction": 0.1}, "no effect without --hindsight"),
        (carry() | {"gamma": 1.0}, "--gamma below 1"),
        (carry() | {"batch_size": 0}, "--batch-size is 0"),
    ],
)
def test_bad_flags_are_reported_and_leave_no_run(flags, message):
    with pytest.raises(ValueError, match=message):
        sac.train(sac.Args(**flags, run_dir="run"))
    assert not Path("run").exists()


def test_the_file_is_short():
    assert len(Path(sac.__file__).read_text().splitlines()) <= 500
