"""CPU seconds of the commands and the main calls on one task that is large in one way at a time.

python benchmarks/input_sizes.py [SIZE ...]
"""

import contextlib
import io
import json
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

import resim_envs
from resim_envs import cli

SIZES: dict[str, dict[str, Any]] = {
    "small": {},
    "2,000 observed values": {"shape": (2000,)},
    "128 x 128 x 3 pixels": {"shape": (128, 128, 3)},
    "100 action values": {"action_size": 100},
    "100,000 steps an episode": {"max_episode_steps": 100_000},
    "8 MB of hidden state": {"array_size": 10**6},
    "2,000 hidden objects": {"object_count": 2000},
}


@dataclass
class Item:
    """An object of the hidden state."""

    touch_count: int = 0


class Walk(gym.Env):
    """A walk on a line to a goal that random actions do not reach. Each step changes a part of all of its state."""

    def __init__(self, shape: tuple[int, ...] = (4,), action_size: int = 2, array_size: int = 1, object_count: int = 1):
        self.observation_space = gym.spaces.Box(0, 255, tuple(shape), np.uint8 if len(shape) > 1 else np.float32)
        self.action_space = gym.spaces.Box(-1, 1, (action_size,))
        self.array, self.items = np.zeros(array_size), [Item() for _ in range(object_count)]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.position = self.np_random.uniform(0, 5)
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.position = min(max(self.position + float(action[0]), 0), 255)
        self.array[int(self.position) % len(self.array)] += 1
        self.items[int(self.position) % len(self.items)].touch_count += 1
        is_success = self.position > 60
        return self._observe(), float(is_success), is_success, False, {"is_success": is_success}

    def _observe(self) -> Any:
        return np.full(self.observation_space.shape, self.position, self.observation_space.dtype)


gym.register("Walk-v0", Walk, max_episode_steps=200)


def list_workloads(kwargs: dict[str, Any], directory: str) -> dict[str, Callable[[], Any]]:
    """Return the workloads by name. Later ones use the files of earlier ones."""
    env, run = gym.make("Walk-v0", **kwargs), f"{directory}/run"
    task = ["--env-id", "Walk-v0", "--env-kwargs", json.dumps(kwargs), "--quiet"]
    search = [*task, "--total-timesteps", "5000", "--no-video", "--out", f"{directory}/search"]
    training = [*task, "--algo", "none", "--plots", "never", "--eval-fraction", "0", "--total-timesteps"]
    actions = np.zeros((200, *env.action_space.shape), np.float32)

    def branch_states() -> None:
        env.reset(seed=0)
        for action in actions[:100]:
            snapshot = resim_envs.save_state(env)
            env.step(action)
            resim_envs.restore_state(env, snapshot)
        snapshot.save(f"{directory}/state")
        resim_envs.Snapshot.load(f"{directory}/state")

    return {
        "100 saves and restores": branch_states,
        "check_snapshots": lambda: resim_envs.check_snapshots(env),
        "make_vec of 64": lambda: resim_envs.make_vec("Walk-v0", 64, **kwargs).reset(seed=0),
        "record_trajectory": lambda: resim_envs.record_trajectory(env, actions).save(f"{directory}/demo"),
        "explore, 5,000 steps": lambda: cli.main(["explore", *search]),
        "train, 3,000": lambda: cli.main(["train", *training, "3000", "--run-dir", run]),
        "train-sac, 1,200": lambda: cli.main(["train-sac", *training, "1200", "--run-dir", f"{directory}/sac"]),
        "eval": lambda: cli.main(["eval", run, "--max-steps", "200"]),
        "export": lambda: cli.main(["export", run]),
    }


def measure_seconds(workload: Callable[[], Any]) -> float:
    """Return the CPU time of a call, without its output."""
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        workload()
    return time.process_time() - start


def main(names: list[str]) -> None:
    """Print a row for each size. A first pass pays for the imports."""
    for index, name in enumerate(["small", *names]):
        with tempfile.TemporaryDirectory() as directory:
            workloads = list_workloads(SIZES[name], directory)
            cells = [f"{measure_seconds(workload):.2f}" for workload in workloads.values()]
        header = f"| Task | {' | '.join(workloads)} |\n{'|---' * (1 + len(cells))}|"
        print(f"| {name} | {' | '.join(cells)} |" if index else header, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or list(SIZES))
