"""What snapshots cost. As a script it prints the table of docs/snapshots.md: `python benchmarks/snapshot_costs.py`.

`measure_rows` gives the lines of the speed table that save and restore third-party environments.
"""

import copy
import importlib
import logging
import os
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import gymnasium as gym
import mujoco.rollout
import numpy as np
from timing import Row, Work, measure_rates

from resim_envs import ResimulationVectorEnv, make_vec, restore_state, rollout_actions, save_state
from resim_envs.state import Restorable, members_of
from resim_envs.state.adapter_stack import get_stack
from resim_envs.state.tree_nodes import estimate_bytes

TASKS = {"Ant-v5": "Ant-v5", "Montezuma's Revenge": "ale_py:ALE/MontezumaRevenge-v5"}
FAMILIES = {
    "SparseReacher": "SparseReacher-v0",
    "Classic control, toy text": "CartPole-v1",
    "Gymnasium's MuJoCo tasks": "Ant-v5",
    "Gymnasium-Robotics": "gymnasium_robotics:PointMaze_Large-v3",
    "Atari": "ale_py:ALE/MontezumaRevenge-v5",
    "MiniGrid, BabyAI": "minigrid:MiniGrid-DoorKey-8x8-v0",
    "dm_control": "shimmy:dm_control/walker-walk-v0",
    "Meta-World": "metaworld:Meta-World/MT1",
    "highway-env": "highway_env:merge-v1",
    "MinAtar": "minatar.gym:MinAtar/Breakout-v1",
    "Box2D": "LunarLander-v3",
    "Box2D with one world for all episodes": "BipedalWalker-v3",
    "panda-gym": "panda_gym:PandaPush-v3",
}
ADAPTED_FAMILIES = ("SparseReacher", "Gymnasium's MuJoCo tasks", "Gymnasium-Robotics", "Atari")
NUM_ENVS, ROLLOUT_STEPS, ROLLOUT_COUNT = 6, 67, 3  # 201 steps: one episode to the time limit, and its reset
SAVED_STEP, PLANNED_ENVS, HORIZON = 10, 16, 50


def make_env(env_id: str) -> gym.Env:
    if env_id.startswith("minatar") and "MinAtar/Breakout-v1" not in gym.registry:
        importlib.import_module("minatar.gym").register_envs()
    return gym.make(env_id, **({"env_name": "reach-v3", "seed": 0} if env_id.startswith("metaworld") else {}))


def run_steps(env: gym.Env, step_count: int) -> None:
    for _ in range(step_count):
        if any(env.step(env.action_space.sample())[2:4]):
            env.reset()


def make_stepping_work(env: gym.Env) -> Work:
    """Take one step in each call, and reset where an episode ends."""
    env.action_space.seed(0)
    actions = [env.action_space.sample() for _ in range(50)]
    env.reset(seed=0)

    def run_workload() -> int:
        actions.append(actions.pop(0))
        if any(env.step(actions[0])[2:4]):
            env.reset()
        return 1

    return run_workload


def make_restoring_work(env: gym.Env) -> Work:
    """Save, and restore the state of another step, so that neither call finds its work done."""
    env.reset(seed=0)
    env.action_space.seed(0)
    run_steps(env, SAVED_STEP)
    snapshots = [save_state(env)]
    run_steps(env, 1)

    def run_workload() -> int:
        snapshots.append(save_state(env))
        restore_state(env, snapshots.pop(0))
        return 1

    return run_workload


def make_training_work(envs: gym.vector.VectorEnv) -> Work:
    envs.action_space.seed(0)
    action_batches = [envs.action_space.sample() for _ in range(ROLLOUT_STEPS)]
    rng = np.random.default_rng(0)
    envs.reset(seed=0)

    def run_workload() -> int:
        for _ in range(ROLLOUT_COUNT):
            for actions in action_batches:
                envs.step(actions)
            if isinstance(envs, ResimulationVectorEnv):
                envs.update(rng.normal(size=(ROLLOUT_STEPS, NUM_ENVS)))
        return ROLLOUT_COUNT * ROLLOUT_STEPS * NUM_ENVS

    return run_workload


def measure_file_bytes(env: gym.Env) -> int:
    with tempfile.TemporaryDirectory() as directory:
        save_state(env).save(Path(directory, "state"))
        return Path(directory, "state").stat().st_size


def measure_added_bytes(env: gym.Env, step_count: int = 20) -> int:
    """Return the memory that each further snapshot of an episode retains."""
    snapshots = [(run_steps(env, 1), save_state(env))[1] for _ in range(step_count + 1)]
    return (estimate_bytes(snapshots) - estimate_bytes(snapshots[:1])) // step_count


def measure_cpu_seconds(contenders: dict[str, Work], rounds: int = 7, seconds: float = 0.05) -> dict[str, float]:
    """Return each contender's median processor time per unit of work. They take turns."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run_workload in contenders.items():
            start, deadline, unit_count = time.process_time(), time.perf_counter() + seconds, 0
            while not unit_count or time.perf_counter() < deadline:
                unit_count += run_workload()
            samples[name].append((time.process_time() - start) / unit_count)
    return {name: float(np.median(values)) for name, values in samples.items()}


def print_family_table() -> None:
    print("| Family | Measured on | Backend | Save and restore | In steps | Bytes in memory | Bytes of a file |")
    print("|---|---|---|---|---|---|---|")
    for family, env_id in FAMILIES.items():
        try:
            env = Restorable(make_env(env_id))
        except ImportError:
            continue
        contenders = {"step": make_stepping_work(make_env(env_id)), "both": make_restoring_work(env)}
        if family in ("highway-env", "MinAtar"):
            contenders["deepcopy"] = lambda env=env: bool(copy.deepcopy(env.env))
        seconds = measure_cpu_seconds(contenders)
        cost = f"{seconds['both'] * 1e6:,.0f} µs"
        if "deepcopy" in seconds:
            cost += f" ({seconds['both'] / seconds['deepcopy']:.2f} of a `deepcopy`)"
        cells = [
            family,
            env_id.rpartition(":")[2],
            "adapter" if family in ADAPTED_FAMILIES else get_stack(env).backend.value,
            cost,
        ]
        cells += [
            f"{seconds['both'] / seconds['step']:.1f}",
            f"{measure_added_bytes(env):,}",
            f"{measure_file_bytes(env):,}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def print_replay_costs() -> None:
    """Show that a snapshot of action replay costs the same early and late in an episode."""
    env = Restorable(gym.make("BipedalWalker-v3"))
    env.reset(seed=0)
    for step_count in (10, 990):
        for _ in range(step_count):
            env.step(np.zeros(4))
        seconds = measure_cpu_seconds({"save": lambda: len(save_state(env))})["save"]
        print(f"Action replay, {step_count} more steps into the episode: {seconds * 1e6:.0f} µs a save")


def print_verification_cost() -> None:
    for env_id in (
        "minatar.gym:MinAtar/Seaquest-v1",
        "LunarLanderContinuous-v3",
        "shimmy:dm_control/cartpole-swingup-v0",
    ):
        envs, start = make_vec(lambda env_id=env_id: make_env(env_id), 2), time.process_time()
        members_of(envs, for_resimulation=True)
        print(f"Verification of {env_id}: {time.process_time() - start:.2f} s")


def print_rollout_rates(env_id: str) -> None:
    envs = make_vec(env_id, PLANNED_ENVS)
    envs.reset(seed=0)
    envs.action_space.seed(0)
    snapshot, actions = save_state(envs)[0], np.array([envs.action_space.sample() for _ in range(HORIZON)])
    contenders = {
        "bare steps": lambda: len([envs.step(batch) for batch in actions]) * PLANNED_ENVS,
        "rollout_actions": lambda: rollout_actions(envs, snapshot, actions).mask.size,
    }
    if hasattr(task := getattr(envs, "envs", [envs])[0].unwrapped, "frame_skip"):
        data, state = mujoco.MjData(task.model), np.concatenate([[0.0], task.init_qpos, task.init_qvel])
        controls = np.repeat(actions.swapaxes(0, 1), task.frame_skip, 1).astype(np.float64)
        contenders["mujoco.rollout (physics alone)"] = lambda: (
            mujoco.rollout.rollout(task.model, data, state, controls) and HORIZON * PLANNED_ENVS
        )
    seconds = measure_cpu_seconds(contenders)
    rates_text = (f"{name} {1 / value:,.0f}/s ({seconds['bare steps'] / value:.0%})" for name, value in seconds.items())
    print(f"{env_id}, {PLANNED_ENVS} x {HORIZON} steps: {', '.join(rates_text)}")


def measure_rows(rounds: int) -> Iterator[Row]:
    for name, task in TASKS.items():
        env = gym.make(task)
        result = measure_rates({"step": make_stepping_work(gym.make(task)), "both": make_restoring_work(env)}, rounds)
        yield Row(f"`save_state` and `restore_state`, {name}", "its `step()`", result["both"], result["step"], "/s")
        # A time limit makes episodes end, so that sub-environments restart throughout.
        bare = gym.make_vec(task, NUM_ENVS, vectorization_mode="sync", max_episode_steps=200)
        curriculum = ResimulationVectorEnv(make_vec(task, NUM_ENVS, max_episode_steps=200), "s")
        result = measure_rates({"bare": make_training_work(bare), "s": make_training_work(curriculum)}, rounds)
        yield Row(f"`ResimulationVectorEnv` with `s`, {name}", "`SyncVectorEnv`", result["s"], result["bare"])


if __name__ == "__main__":
    os.environ.setdefault("MUJOCO_GL", "disable")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print_verification_cost()
    print_family_table()
    print_replay_costs()
    for rollout_env_id in ("HalfCheetah-v5", "Pendulum-v1", "SparseReacher-v0"):
        print_rollout_rates(rollout_env_id)
