"""The rows of the speed table that train. The agent is timed through its `main`, with its logs."""

import importlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator

import gymnasium as gym
import numpy as np
import torch
from race import PEERS
from resim_agents import ppo_icm_resim
from stable_baselines3.common.env_util import make_vec_env
from timing import Row, read_step_rate

# Stable-Baselines3's networks, inputs and optimiser: 2 x 64 units for actor and critic, on 11 values, with Adam.
SB3_EQUIVALENT_FLAGS = "--algo none --icm-weight 0 --no-goal-features --width 64 --actor-layers 2 --optimizer adam"
EPISODE_STEPS = 50


def make_agent_benchmark(flags: str, epochs: int) -> Callable[[int], float]:
    """Return a function from torch's threads to steps a second, after the first two epochs."""
    num_envs = int(flags.split()[-1])

    def measure_rate(threads: int) -> float:
        with tempfile.TemporaryDirectory() as directory:
            budget = f"--total-timesteps {(epochs + 2) * EPISODE_STEPS * num_envs} --threads {threads} --quiet"
            budget += " --eval-fraction 0 --plots never"
            ppo_icm_resim.main([*flags.split(), *budget.split(), "--run-dir", directory])
            return read_step_rate(directory, 1)

    return measure_rate


def make_peer_benchmark(library: str, num_envs: int, epochs: int) -> Callable[[int], float]:
    """Return a function from torch's threads to a library's steps a second, after its first epoch."""
    envs, batch = make_vec_env(lambda: gym.make("SparseReacher-exp2"), num_envs), EPISODE_STEPS * num_envs
    options = {"n_steps": EPISODE_STEPS, "n_epochs": 2, "batch_size": batch // 4, "device": "cpu"}
    activation = importlib.import_module("flax.linen").relu if library == "sbx" else torch.nn.ReLU
    ppo = importlib.import_module(library).PPO
    model = ppo("MlpPolicy", envs, policy_kwargs={"activation_fn": activation}, **options).learn(batch)

    def measure_rate(threads: int) -> float:
        torch.set_num_threads(threads)
        start = time.perf_counter()
        model.learn(epochs * batch, reset_num_timesteps=False)
        return epochs * batch / (time.perf_counter() - start)

    return measure_rate


def measure_best_rates(contenders: list[Callable[[int], float]], threads: list[int], rounds: int) -> list[np.ndarray]:
    """Return each contender's rates in interleaved rounds, at the number of threads that suits it best."""
    results = np.array(
        [[[measure_rate(count) for count in threads] for measure_rate in contenders] for _ in range(rounds)]
    )
    return [results[:, k, np.median(results[:, k], axis=0).argmax()] for k in range(len(contenders))]


def measure_rows(rounds: int) -> Iterator[Row]:
    threads = sorted({1, min(4, os.cpu_count())})
    for num_envs in (90, 18):
        peers = [make_peer_benchmark(library, num_envs, 90 // num_envs) for library in PEERS]
        actual, *references = measure_best_rates(
            [make_agent_benchmark(f"{SB3_EQUIVALENT_FLAGS} --num-envs {num_envs}", 30), *peers], threads, rounds
        )
        for name, reference in zip(PEERS.values(), references, strict=True):
            yield Row(f"Training without ICM, {num_envs} sub-environments", f"{name} PPO", actual, reference)
    contenders = [make_agent_benchmark(f"{flags} --num-envs 18", 25) for flags in ("", "--icm-weight 0")]
    yield Row("Training with the defaults", "the same without ICM", *measure_best_rates(contenders, [1], rounds))
