"""How soon does a random policy take the first key in Montezuma's Revenge, with and without restarts from subgoals?

    python benchmarks/eep_montezuma.py [--seeds 1 2 3] [--arms restarts plain] [--budget 1000000]

Actions are uniformly random and sticky, and nothing is learned but the effort model, whose steps count in the budget.
A run stops at the first reward, which in this game is the key. The gallery of each run with restarts is saved.
"""

from functools import partial
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import torch
import tyro
from PIL import Image
from result_files import RESULTS, Results

import resim_envs
from resim_envs.subgoals import PelletVectorEnv, SubgoalRestarts, Subgoals, SubgoalSettings, gallery, make_task

GAME = "ALE/MontezumaRevenge-v5"
NUM_ENVS = 16
RESTART_STEPS = 60
SETTINGS = SubgoalSettings(
    effort_steps=300_000,
    subgoals_start=3000,
    effort_train_frequency=128,
    effort_learning_rate=3e-4,
    effort_target_updates=5,
    effort_standardise=True,
    effort_least_spread=0.003,
    ending_margin=16,
    schedule_period=600,
    schedule_growth=1.01,
    max_subgoals=300,
)


def find_first_reward(envs: gym.vector.VectorEnv, seed: int, budget: int) -> dict[str, Any]:
    """Act at random until a reward comes or `budget` transitions are spent."""
    rng, steps, done = np.random.default_rng(seed), 0, np.zeros(envs.num_envs, bool)
    envs.reset(seed=seed * envs.num_envs)
    while steps < budget:
        _, rewards, terminated, truncated, info = envs.step(rng.integers(18, size=envs.num_envs))
        steps += np.count_nonzero(~done)
        done = terminated | truncated
        if (reward := info.get("task_reward", rewards).max()) > 0:
            return {"steps": steps, "reward": reward}
    return {"steps": steps, "reward": 0.0}


def measure_run(arm: str, seed: int, budget: int, galleries: Path) -> dict[str, Any]:
    """Return the steps that one run took, the reward that ended it, and its number of subgoals."""
    if arm == "plain":
        # The same game as make_task's. A random policy reads no observation, so the smallest saves time.
        envs = resim_envs.make_vec(lambda: gym.make(f"ale_py:{GAME}", full_action_space=True, obs_type="ram"), NUM_ENVS)
        return find_first_reward(envs, seed, budget) | {"subgoals": 0}
    envs = resim_envs.make_vec(partial(make_task, GAME), NUM_ENVS)
    subgoals = Subgoals(envs.single_observation_space, envs.single_action_space, NUM_ENVS, SETTINGS, seed)
    envs = resim_envs.ResimulationVectorEnv(envs, {SubgoalRestarts(subgoals, RESTART_STEPS): 1 - 1 / NUM_ENVS})
    result = find_first_reward(PelletVectorEnv(envs, subgoals, snapshots=True), seed, budget)
    galleries.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(gallery(subgoals, make_task(GAME, render_mode="rgb_array")))
    image.quantize(64).save(galleries / f"eep-montezuma-{seed}.png", optimize=True)
    return result | {"subgoals": len(subgoals)}


def main(
    seeds: tuple[int, ...] = (1, 2, 3),
    arms: tuple[Literal["restarts", "plain"], ...] = ("restarts", "plain"),
    budget: int = 1_000_000,
    out: Path = RESULTS / "eep-montezuma.csv",
    galleries: Path = Path("runs"),
) -> None:
    """Make the runs that `out` lacks."""
    torch.set_num_threads(1)
    results = Results(out)
    for arm in arms:
        for seed in seeds:
            results.fill({"arm": arm, "seed": seed, "budget": budget}, partial(measure_run, galleries=galleries))


if __name__ == "__main__":
    tyro.cli(main)
