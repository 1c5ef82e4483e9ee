"""Is the PPO agent sound on ordinary tasks? Its defaults with `--algo none`, beside those of Stable-Baselines3's PPO.

    python benchmarks/dense_tasks.py [--agents ours sb3] [--tasks Reacher-v5] [--seeds 1 2 3]

Both train for 300,000 steps, and then run the same 100 episodes without noise.
"""

import tempfile
from itertools import product
from pathlib import Path
from typing import Literal

import gymnasium as gym
import torch
import tyro
from resim_agents import ppo_icm_resim
from result_files import RESULTS, Results

from resim_envs.runs import Policy, evaluate

STEPS = 300_000


def train_ppo_agent(task: str, seed: int) -> Policy:
    with tempfile.TemporaryDirectory() as run_directory:
        flags = f"--algo none --env-id {task} --seed {seed} --total-timesteps {STEPS} --quiet"
        ppo_icm_resim.main([*flags.split(), "--run-dir", run_directory])
        return ppo_icm_resim.load_policy(run_directory)


def train_sb3_ppo(task: str, seed: int) -> Policy:
    from stable_baselines3 import PPO

    model = PPO("MlpPolicy", task, seed=seed, device="cpu").learn(STEPS)
    return lambda observations: model.predict(observations, deterministic=True)[0]


def measure_final_score(agent: str, task: str, seed: int) -> dict[str, float]:
    policy = {"ours": train_ppo_agent, "sb3": train_sb3_ppo}[agent](task, seed)
    return {"final_score": round(evaluate(policy, lambda: gym.make(task)).mean_return, 2)}


def main(
    agents: tuple[Literal["ours", "sb3"], ...] = ("ours", "sb3"),
    tasks: tuple[str, ...] = ("CartPole-v1", "InvertedPendulum-v5", "Reacher-v5"),
    seeds: tuple[int, ...] = (1, 2, 3),
    out: Path = RESULTS / "dense-tasks.csv",
) -> None:
    """Make the runs that `out` lacks."""
    torch.set_num_threads(1)
    results = Results(out)
    for agent, task, seed in product(agents, tasks, seeds):
        results.fill({"agent": agent, "task": task, "seed": seed}, measure_final_score)


if __name__ == "__main__":
    tyro.cli(main)
