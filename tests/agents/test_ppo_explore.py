"""Learning from a search and from demonstrations."""

import csv
import json
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from resim_agents import ppo_icm_resim as ppo

from resim_envs import cli, record_trajectory
from resim_envs.runs import TrainingRun, load_run, resolve_args
from resim_envs.study.maze_wrapper import OppositeCorners, make_waypoint_policy


class Lock(gym.Env):
    """Each position has one action that advances, and the others fall back to the start. Only the end pays."""

    LENGTH = 12
    observation_space, action_space = gym.spaces.Discrete(LENGTH + 1), gym.spaces.Discrete(4)

    def __init__(self, step_reward=0.0, reports_success=True):
        self.step_reward, self.reports_success, self.position = step_reward, reports_success, 0

    @staticmethod
    def get_correct_action(position):
        return position * position // 3 % 4

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return 0, {}

    def step(self, action):
        self.position = self.position + 1 if action == self.get_correct_action(self.position) else 0
        is_open = self.position == self.LENGTH
        info = {"is_success": is_open} if self.reports_success else {}
        return self.position, 50.0 if is_open else self.step_reward, is_open, False, info


gym.register("Lock-v0", Lock, max_episode_steps=30)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(**flags):
    return ppo.train(ppo.Args(**{"env_id": "Lock-v0", "quiet": True, "plots": "never", "run_dir": "run"} | flags))


def read_progress(run_directory="run"):
    with Path(run_directory, "progress.csv").open(newline="") as file:
        return [{name: value for name, value in row.items() if name != "seconds"} for row in csv.DictReader(file)]


def test_one_command_solves_a_sparse_task_and_says_why_it_explores(capsys):
    cli.main(["train", "--env-id", "Lock-v0", "--target-success", "0.9", "--run-dir", "run", "--quiet"])
    assert capsys.readouterr().err.count("--algo explore") == 1
    assert int(read_progress()[-1]["global_step"]) < 20_000
    cli.main(["eval", "run", "--json"])
    assert json.loads(capsys.readouterr().out)["success"] >= 0.9


def test_plain_ppo_does_not_solve_that_task():
    assert train(algo="none", total_timesteps=10_000)["eval_success"] == 0


def test_a_task_that_defines_no_success_is_solved_by_its_return():
    env_kwargs = {"step_reward": -1.0, "reports_success": False}
    assert train(env_kwargs=env_kwargs, target_return=35, total_timesteps=30_000)["solved"]


class ActionCost(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward - 0.01 * action, *rest


def test_a_cost_of_actions_does_not_hide_that_a_task_is_sparse():
    flags = {"env_kwargs": {"reports_success": False}, "wrappers": [ActionCost]}
    assert train(**flags, target_return=45, total_timesteps=30_000)["solved"]


def test_learning_begins_without_a_trajectory_where_costs_are_all_there_is():
    def remove_bonus(env):
        return gym.wrappers.TransformReward(env, lambda reward: min(reward, 0))

    flags = {"env_kwargs": {"reports_success": False}, "wrappers": [ActionCost, remove_bonus]}
    metrics = train(**flags, total_timesteps=16_000)
    assert load_run("run").args["algo"] == "explore"
    assert metrics["eval_return"] == 0  # random actions cost 0.45


def test_a_budget_that_ends_during_the_search_says_whether_a_reward_was_found(capsys):
    flags = {"env_id": "MountainCar-v0", "algo": "explore", "eval_fraction": 0, "seed": 1}
    for budget, message in (600, "no reward to learn from"), (3000, "a reward, but was still improving"):
        train(**flags, total_timesteps=budget, run_dir=f"run-{budget}")
        assert message in capsys.readouterr().err


def test_it_solves_mountain_car():
    assert train(env_id="MountainCar-v0", target_success=0.9, total_timesteps=60_000)["solved"]


def test_a_task_with_a_learning_signal_gets_plain_ppo_and_explore_starts_as_plain_ppo(capsys):
    flags = {"env_id": "CartPole-v1", "total_timesteps": 4000, "eval_fraction": 0}
    train(**flags)
    train(**flags, algo="explore", run_dir="explore")
    assert "explore" not in capsys.readouterr().err
    default, explore = load_run("run").args, load_run("explore").args
    assert {name for name in default if default[name] != explore[name]} == {"algo"}
    assert default["algo"] == "none"
    assert int(read_progress("explore")[-1]["search_steps"]) == explore["probe_steps"] < 100


def test_stalled_learning_returns_to_the_search():
    metrics = train(algo="explore", search_first=False, target_success=0.9, total_timesteps=80_000)
    search_steps = [int(row["search_steps"]) for row in read_progress()]
    assert metrics["solved"] and search_steps[0] == search_steps[5] < search_steps[-1]


def test_global_step_counts_every_simulator_step(monkeypatch):
    train(total_timesteps=2500, eval_fraction=0, run_dir="warm-up")  # snapshots are verified once in a process
    steps, step = [], Lock.step
    monkeypatch.setattr(Lock, "step", lambda self, action: steps.append(None) or step(self, action))
    metrics = train(total_timesteps=6000, eval_fraction=0)
    assert 5400 < metrics["global_step"] <= 6000
    assert metrics["global_step"] == pytest.approx(len(steps), rel=0.05)


@pytest.mark.parametrize("stop_epoch", [1, 4])
def test_a_resume_is_exact_during_the_search_and_after_it(stop_epoch):
    flags = {"env_id": "MountainCar-v0", "total_timesteps": 9000, "eval_fraction": 0, "quiet": True, "seed": 2}
    if stop_epoch == 4:
        flags |= {"env_id": "Lock-v0", "total_timesteps": 5000}
    train(**flags)
    ppo.train(ppo.Args(**flags, run_dir="resumed"), lambda metrics: metrics["epoch"] == stop_epoch)
    assert len(read_progress("resumed")) == stop_epoch
    ppo.train(ppo.Args(resume="resumed"))
    assert read_progress("resumed") == read_progress()
    torch.testing.assert_close(*(load_run(name).checkpoint["agent"] for name in ("run", "resumed")), rtol=0, atol=0)


def test_backward_learns_from_a_trajectory_file_and_refuses_another_tasks():
    record_trajectory(gym.make("Lock-v0"), [Lock.get_correct_action(step) for step in range(Lock.LENGTH)]).save(
        "a.resim"
    )
    assert train(algo="backward", demos="a.resim", target_success=0.9, total_timesteps=5000)["solved"]
    with pytest.raises(ValueError, match=r"a\.resim"):
        train(env_id="CartPole-v1", algo="backward", demos="a.resim", run_dir="other")


def test_backward_solves_a_maze_from_one_episode_of_minaris_collector(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    pytest.importorskip("gymnasium_robotics")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    collector = minari.DataCollector(
        OppositeCorners(gym.make("gymnasium_robotics:PointMaze_Large-v3", continuing_task=False))
    )
    observation, _ = collector.reset(seed=3)
    policy, terminated = make_waypoint_policy(collector), False
    while not terminated:
        observation, _, terminated, truncated, _ = collector.step(policy(observation))
        assert not truncated
    collector.create_dataset("maze-v0", algorithm_name="waypoints")
    task = {"env_id": "PointMaze_Large-v3", "env_kwargs": {"continuing_task": False}, "wrappers": [OppositeCorners]}
    assert train(**task, algo="backward", demos=tmp_path / "maze-v0", target_success=0.9, total_timesteps=60_000)[
        "solved"
    ]


class Ledges(gym.Env):
    """A walk with two rewards. On each ledge, action 0 costs a life and returns to the start."""

    observation_space, action_space = gym.spaces.Discrete(300), gym.spaces.Discrete(2)
    REWARDS = {110: 100.0, 220: 300.0}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.farthest_position, self.lives = 0, 0, 3
        return 0, {"lives": 3}

    def step(self, action):
        has_fallen = self.position % 20 == 10 and action == 0
        self.position, self.lives = 0 if has_fallen else self.position + 1, self.lives - int(has_fallen)
        reward = self.REWARDS.get(self.position, 0.0) * (self.position > self.farthest_position)
        self.farthest_position = max(self.farthest_position, self.position)
        return self.position, reward, self.lives == 0, False, {"lives": self.lives}


gym.register("Ledges-v0", Ledges, max_episode_steps=230)


def test_restarts_on_a_long_trajectory_end_with_a_life_and_its_rewards_are_learned():
    record_trajectory(gym.make("Ledges-v0"), [1] * 220).save("a.resim")
    flags = {"env_id": "Ledges-v0", "demos": "a.resim", "cloning_updates": 0, "cloning_coef": 0, "quiet": True}
    args = resolve_args(ppo.Args(**flags, run_dir="attempts"), ppo.PRESETS, ppo.get_task_defaults)
    with TrainingRun(args, ppo.AGENT) as run:
        trainer = ppo.Trainer(args, run)
        trainer.run_search_epoch()
        trainer.run_epoch(8)
        rollout = trainer.collect_rollout(64)
    has_fallen, is_restart = rollout.next_observations[..., 0] == 0, ~trainer.envs.primary
    assert has_fallen[rollout.terminated].all() and rollout.terminated[has_fallen].mean() > 0.5
    is_over = (rollout.terminated | (rollout.rewards > 0))[:-1] & ~rollout.truncated[:-1]
    assert is_over[:, is_restart].sum() > 20 and rollout.truncated[1:][is_over & is_restart].all()
    assert has_fallen[:, ~is_restart].any() and not rollout.truncated[:, ~is_restart].any()
    assert train(**flags, target_return=400, total_timesteps=60_000)["solved"]


@pytest.mark.parametrize(("step_cost", "expected_ratio"), [(0.0, 1.0), (0.5, 3.0)])
def test_rewards_of_stages_are_clipped_unless_steps_have_a_cost(step_cost, expected_ratio):
    def add_cost(env):
        return gym.wrappers.TransformReward(env, lambda reward: reward or -step_cost)

    flags = {"env_id": "Ledges-v0", "wrappers": [add_cost], "demos": "a.resim", "cloning_updates": 0, "quiet": True}
    record_trajectory(add_cost(gym.make("Ledges-v0")), [1] * 220).save("a.resim")
    args = resolve_args(ppo.Args(**flags, run_dir="run"), ppo.PRESETS, ppo.get_task_defaults)
    with TrainingRun(args, ppo.AGENT) as run:
        trainer = ppo.Trainer(args, run)
        trainer.run_search_epoch()
        convert = partial(trainer.exploration.convert_rewards, np.array([100.0, 300.0]), np.nan, False)
        first, second = convert()
        assert second / first == pytest.approx(expected_ratio)
        curriculum = trainer.envs.strategies["backward"]
        curriculum.add_trajectories(record_trajectory(add_cost(gym.make("Ledges-v0")), [1] * 20))
        assert not curriculum.has_stages and convert().tolist() == [first, second]
