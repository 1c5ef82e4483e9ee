"""The rows of the speed table that step environments. Actions are uniform, sampled beforehand, and resets count."""

import os
from collections.abc import Iterator

import envpool
import gymnasium as gym
import numpy as np
from timing import Row, Work, measure_rates

from resim_envs import ResimulationVectorEnv

TASK = "SparseReacher-exp2"
EPISODE_STEPS = 50


def sample_actions(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(-1, 1, (EPISODE_STEPS, *shape, 2)).astype(np.float32)


def make_single_env_work(env: gym.Env) -> Work:
    """Run one episode in each call."""
    actions = list(sample_actions())
    env.reset(seed=0)

    def run_workload() -> int:
        for action in actions:
            env.step(action)
        env.reset()
        return EPISODE_STEPS

    return run_workload


def make_vector_env_work(envs: gym.vector.VectorEnv, num_envs: int) -> Work:
    """Run an episode, and take the autoreset step, which is not a transition and is not counted."""
    actions = list(sample_actions(num_envs))
    envs.reset()

    def run_workload() -> int:
        for action in [*actions, actions[0]]:
            envs.step(action)
        return EPISODE_STEPS * num_envs

    return run_workload


def make_epoch_work(envs: gym.vector.VectorEnv) -> Work:
    """Run a trainer's epoch: 50 steps, then the curriculum's `update` and a `reset`. Every step counts."""
    actions = list(sample_actions(envs.num_envs))
    # Advantages that keep their sign for some steps, as real ones do.
    advantages = np.random.default_rng(0).normal(size=(EPISODE_STEPS // 5, envs.num_envs)).repeat(5, axis=0)
    envs.reset(seed=0)

    def run_workload() -> int:
        for action in actions:
            envs.step(action)
        if isinstance(envs, ResimulationVectorEnv):
            envs.update(advantages)
        envs.reset()
        return EPISODE_STEPS * envs.num_envs

    return run_workload


def compare_with_envpool(num_envs: int, physics: str, rounds: int) -> Row:
    cores = os.cpu_count()
    pools = {
        f"{threads} thread{'s' * (threads > 1)}": envpool.make_gymnasium(
            "Reacher-v5", num_envs=num_envs, num_threads=threads
        )
        for threads in sorted({1, max(1, cores // 2), cores, 2 * cores})
    }
    actions = sample_actions(num_envs).astype(np.float64)

    def make_envpool_work(pool: gym.vector.VectorEnv) -> Work:
        pool.reset()
        step_indices = iter(range(10**9))
        return lambda: len(pool.step(actions[next(step_indices) % EPISODE_STEPS])[1])

    reacher_work = make_vector_env_work(gym.make_vec(TASK, num_envs, physics=physics), num_envs)
    results = measure_rates(
        {"reacher": reacher_work} | {name: make_envpool_work(pool) for name, pool in pools.items()}, rounds
    )
    best = max(pools, key=lambda name: np.median(results[name]))
    label = f"Vector `step()`, {physics} engine, {num_envs:,} sub-environments"
    return Row(label, f"EnvPool Reacher-v5, {best} (its best)", results["reacher"], results[best])


def measure_rows(rounds: int) -> Iterator[Row]:
    yield compare_with_envpool(4096, "compiled", rounds)
    yield compare_with_envpool(18, "compiled", rounds)
    singles = {physics: make_single_env_work(gym.make(TASK, physics=physics)) for physics in ("mujoco", "compiled")}
    results = measure_rates(singles | {"gymnasium": make_single_env_work(gym.make("Reacher-v5"))}, rounds)
    for physics in singles:
        label = f"`gym.make` `step()`, {physics} engine"
        yield Row(label, "Gymnasium Reacher-v5", results[physics], results["gymnasium"])
    yield compare_with_envpool(256, "mujoco", rounds)
    for num_envs in (90, 4096):
        bare, inner = (gym.make_vec(TASK, num_envs) for _ in "ab")
        results = measure_rates(
            {"bare": make_epoch_work(bare), "sg": make_epoch_work(ResimulationVectorEnv(inner, "sg"))}, rounds
        )
        label = f"`ResimulationVectorEnv` with `sg` and `update`, {num_envs:,} sub-environments"
        yield Row(label, "the bare vector environment", results["sg"], results["bare"])
