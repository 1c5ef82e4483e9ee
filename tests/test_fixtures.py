"""What released versions stored still opens, and the environments still behave as they were recorded.

Never regenerate these files. A change of behaviour needs a new environment version, and one of format a migration.
"""

import csv
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from resim_agents import ppo_icm_resim

from resim_envs import cli
from resim_envs.runs import load_run
from resim_envs.tasks import Task

FIXTURES = Path(__file__).parent / "fixtures"
IDS = [name for name in gym.registry if name.startswith("SparseReacher")]


def run_episode(env, seed, goal, actions):
    """Return a row for each step: the observation, the reward and both endings."""
    env.reset(seed=seed, options={"goal": goal})
    steps = [env.step(action) for action in actions]
    return np.array([[*observation, *rest[:3]] for observation, *rest in steps])


@pytest.mark.parametrize("physics", ["mujoco", "compiled"])
@pytest.mark.parametrize("env_id", IDS)
def test_recorded_trajectories_repeat(env_id, physics):
    recorded, env = np.load(FIXTURES / "trajectories.npz"), gym.make(env_id, physics=physics)
    # The first episode's goal lies where the arm passes, so that it is rewarded. The task samples the others.
    goals = [recorded["goal"], None, None]
    for seed, (goal, actions, expected) in enumerate(zip(goals, recorded["actions"], recorded[env_id], strict=True)):
        np.testing.assert_allclose(run_episode(env, seed, goal, actions), expected, atol=1e-5)
    assert recorded[env_id][0, :, -3].max() > 0.9


def predict_fixed_batch(run_directory):
    envs = Task.from_args(load_run(run_directory).args).make_vector_env(32)
    return ppo_icm_resim.load_policy(run_directory)(envs.reset(seed=0)[0])


@pytest.mark.parametrize("name", ["run-ppo", "run-ppo-discrete", "run-ppo-soap", "run-ppo-shared"])
def test_a_ppo_checkpoint_of_format_1_gives_the_same_actions_also_after_another_epoch(name, tmp_path):
    """The extended runs have one minibatch, so their updates do not depend on the order of the rows."""
    run, expected = shutil.copytree(FIXTURES / name, tmp_path / name), np.load(FIXTURES / "run-ppo-actions.npz")
    np.testing.assert_allclose(predict_fixed_batch(run), expected[name], atol=1e-6)
    if f"{name}-extended" in expected:
        ppo_icm_resim.train(ppo_icm_resim.Args(resume=run, total_timesteps=700, quiet=True))
        assert not np.allclose(expected[name], expected[f"{name}-extended"], atol=1e-3)
        np.testing.assert_allclose(predict_fixed_batch(run), expected[f"{name}-extended"], atol=1e-4)


@pytest.mark.parametrize("name", ["run-ppo", "run-dqn"])
def test_a_run_of_format_1_is_evaluated_and_extended(name, tmp_path, capsys):
    run = shutil.copytree(FIXTURES / name, tmp_path / name)
    before = (run / "progress.csv").read_text()
    assert not cli.main(["eval", str(run), "--episodes", "2"])
    assert "over 2 episodes" in capsys.readouterr().out
    command = "train" if load_run(run).agent == "ppo_icm_resim" else "train-eep"
    assert not cli.main([command, "--resume", str(run), "--total-timesteps", "1200"])
    after = (run / "progress.csv").read_text()
    assert after.startswith(before)
    assert 1190 < int(list(csv.DictReader(after.splitlines()))[-1]["global_step"]) <= 1200
