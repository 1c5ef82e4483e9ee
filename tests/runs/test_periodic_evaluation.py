import json
import math
from pathlib import Path

import numpy as np
import pytest
from runs.bandit_agent import Args, Bandit, train
from runs.run_files import read_rows

from resim_envs.runs import EVALUATION_SEED, TrainingRun


def run_schedule(get_probability, total_timesteps=20_000, length=5, **flags):
    """Evaluate a policy whose success probability is a function of the step. Return the metrics and all episodes."""
    reset_seeds, simulator_steps = [], []

    class RecordingBandit(Bandit):
        def reset(self, *, seed=None, options=None):
            reset_seeds.append(seed)
            return super().reset(seed=seed)

        def step(self, action):
            simulator_steps.append(run.global_step)
            return super().step(action)

    def policy(observations):
        return np.full((len(observations), 1), get_probability(run.global_step), np.float32)

    args = Args(env_id=lambda: RecordingBandit(length), total_timesteps=total_timesteps, quiet=True, **flags)
    with TrainingRun(args, "bandit") as run:
        while not run.should_stop:
            run.end_epoch(100, policy=policy)
        periodic_steps = np.array(simulator_steps)
        return run.finish(policy), periodic_steps, reset_seeds


@pytest.mark.parametrize("target", [{"target_success": 0.9}, {"target_return": 0.9}, {"target_success": 1.0}])
@pytest.mark.parametrize(("length", "solve_step"), [(5, 3000), (5, 17_300), (50, 15_000)])
def test_a_solve_is_placed_within_10_percent_and_recorded(target, length, solve_step):
    metrics, _, _ = run_schedule(lambda step: step >= solve_step, length=length, run_dir="a", **target)
    assert solve_step <= metrics["solved_step"] == metrics["global_step"] <= 1.1 * solve_step
    assert metrics["eval_episodes"] > 100
    saved = json.loads(Path("a/finished.json").read_text())["metrics"]
    assert (saved["solved"], saved["solved_step"], saved["eval_success"]) == (True, metrics["solved_step"], 1.0)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_policy_short_of_the_target_does_not_pass_by_luck(seed):
    metrics, _, _ = run_schedule(lambda step: 0.82, target_success=0.9, seed=seed)
    assert (metrics["solved"], metrics["global_step"], math.isnan(metrics["solved_step"])) == (False, 20_000, True)
    assert metrics["eval_success"] == pytest.approx(0.82, abs=0.12)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_failed_confirmations_do_not_delay_the_next_one_for_long(seed):
    options = {"length": 50, "target_success": 0.9, "seed": seed}
    metrics, _, _ = run_schedule(lambda step: 0.86 if step < 60_000 else 1.0, 100_000, **options)
    assert metrics["solved_step"] < 70_000


@pytest.mark.parametrize(("length", "action_repeat"), [(5, 1), (200, 1), (200, 10), (10**9, 1)])
def test_evaluation_stays_within_its_fraction_of_the_steps(length, action_repeat):
    _, steps, _ = run_schedule(lambda step: 0.5, 20_000, length, action_repeat=action_repeat)
    assert 0.04 < len(steps) / (len(steps) + 20_000) <= 0.2


def test_evaluations_are_at_most_10_percent_apart_after_200_episode_lengths():
    run_schedule(lambda step: 0.5, 40_000, length=50, run_dir="a")
    steps = np.array([int(row["global_step"]) for row in read_rows(Path("a")) if row["eval_episodes"] != "0"])
    assert steps[0] <= 1000
    assert (steps[1:] / steps[:-1])[steps[:-1] > 200 * 50].max() <= 1.1


def test_a_policy_that_is_clearly_short_costs_less_and_seeds_are_fresh():
    _, steps_without_target, _ = run_schedule(lambda step: 0.1)
    _, steps, seeds = run_schedule(lambda step: 0.1, target_success=0.9)
    assert len(steps) < len(steps_without_target) / 2
    seeds = [seed for seed in seeds if seed]  # idle sub-environments are reset with 0
    assert len(set(seeds)) == len(seeds)
    assert EVALUATION_SEED + 10**6 < min(seeds) < max(seeds) < 2**32


def test_evaluation_does_not_change_training():
    def read_training_columns(name):
        return [(row["global_step"], row["primary_return"]) for row in read_rows(Path(name))]

    train(Args(run_dir="a", total_timesteps=2000))
    assert train(Args(run_dir="b", total_timesteps=2000, eval_fraction=0))["eval_episodes"] == 0
    assert read_training_columns("a") == read_training_columns("b")
    assert sum(row["eval_return"] != "nan" for row in read_rows(Path("a"))) > 3
