"""Stable-Baselines3's PPO with its defaults on MinAtar's Breakout, scored on the episodes of `resim eval`.

    python benchmarks/minatar_sb3.py SEED [STEPS]

Prints the mean return of the likeliest and of sampled actions, and the processor seconds from launch to the policy.
"""

import sys
import time

import torch
from stable_baselines3 import PPO

from resim_envs.runs import evaluate
from resim_envs.tasks import Task

MAX_EPISODE_STEPS = 10_000


def main(seed: int, total_timesteps: int = 500_000) -> None:
    torch.set_num_threads(1)
    task = Task("MinAtar/Breakout-v1")
    model = PPO("MlpPolicy", task.make_env(), seed=seed, device="cpu").learn(total_timesteps)
    seconds = time.process_time()
    policies = [lambda batch, flag=flag: model.predict(batch, deterministic=flag)[0] for flag in (True, False)]
    print(*(evaluate(policy, task.make_env, max_steps=MAX_EPISODE_STEPS).mean_return for policy in policies), seconds)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
