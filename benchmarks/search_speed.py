"""The search's step rate beside the bare environment's, and the cost of selecting a state from large archives.

python benchmarks/search_speed.py [rates] [selection]
"""

import sys
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np

from resim_envs.search import Search
from resim_envs.search.actions import ActionSampler
from resim_envs.search.cell_archive import CellArchive
from resim_envs.search.probe import measure_profile
from resim_envs.search.rollout import Archive, Rollout
from resim_envs.search.stepping import Simulator
from resim_envs.search.tree import Node
from resim_envs.search.view_archive import ViewArchive
from resim_envs.tasks import Task

# Each task has the action repeat that `resim explore` gives it, and a number of simulator steps to measure.
TASKS = [
    (Task("MountainCar-v0"), 20_000),
    (Task("MiniGrid-DoorKey-16x16-v0"), 6000),
    (Task("PointMaze_Large-v3", action_repeat=4), 20_000),
    (Task("ALE/MontezumaRevenge-v5"), 3000),
]
ROUND_COUNT = 10
ARCHIVE_SIZES = (10**4, 10**6)
SELECTION_COUNT = 20_000


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the CPU time of a call."""
    start = time.process_time()
    function()
    return time.process_time() - start


def step_bare_env(env: gym.Env, actions: list) -> None:
    """Take `actions`, with a reset after each episode."""
    for action in actions:
        if any(env.step(action)[2:4]):
            env.reset()


def advance_search(search: Search, step_count: int) -> None:
    """Search for `step_count` more steps."""
    last_step = search.step_count + step_count
    while search.step_count < last_step:
        search.run(last_step - search.step_count)


def print_rates() -> None:
    """Alternate between one environment under random actions and the search, so that both see the same load."""
    print("| Task | Bare environment, steps/s | Search, steps/s | Ratio |\n|---|---|---|---|")
    for task, step_count in TASKS:
        with Task(task.env_id).make_env() as env, closing(task.make_vector_env(8)) as envs:
            options = {"max_episode_steps": task.max_episode_steps, "action_repeat": task.action_repeat}
            search = Search(envs, seed=1, success_criterion=task.success_criterion, **options)
            env.reset(seed=1)
            env.action_space.seed(1)
            first_step, bare_seconds, search_seconds = search.step_count, 0.0, 0.0
            for _ in range(ROUND_COUNT):
                actions = [env.action_space.sample() for _ in range(step_count // ROUND_COUNT)]
                bare_seconds += measure_seconds(partial(step_bare_env, env, actions))
                search_seconds += measure_seconds(partial(advance_search, search, len(actions)))
        bare_rate, rate = step_count / bare_seconds, (search.step_count - first_step) / search_seconds
        print(f"| {task.env_id} | {bare_rate:,.0f} | {rate:,.0f} | {rate / bare_rate:.0%} |", flush=True)


def make_archives(size: int) -> dict[str, Archive]:
    """Return an archive of each type with `size` states. Symbols are selected as fixed cells are."""
    rng, envs = np.random.default_rng(1), Task("Acrobot-v1").make_vector_env(8)
    sampler = ActionSampler(envs.single_action_space)
    profile = measure_profile(Simulator(envs, "info", 1), sampler, rng)
    features, root = rng.normal(size=(size, profile.features.shape[1])), Node(None, b"", None)
    views, cells = ViewArchive(root, features[0], profile, sampler, rng, 1), CellArchive(root, 0, sampler, rng, 1)
    for index in range(1, size):
        rollout = Rollout(Node(root, b"", None, depth=1 + index % 200), 0)
        views.insert(rollout, features[index])
        cells.insert(rollout, index)
    return {"Views": views, "Fixed cells": cells}


def select_states(archive: Archive) -> None:
    """Start one round's rollouts."""
    for _ in range(SELECTION_COUNT // ROUND_COUNT):
        archive.start_rollout(False)


def print_selection_costs() -> None:
    """Print the median over rounds of the time to select a state and to start a rollout from it."""
    archives = [make_archives(size) for size in ARCHIVE_SIZES]
    print("| Archive |", " | ".join(f"{size:,} states, µs" for size in ARCHIVE_SIZES), "|\n|---|---|---|")
    for name in archives[0]:
        rounds = [
            [measure_seconds(partial(select_states, each[name])) for each in archives] for _ in range(ROUND_COUNT)
        ]
        costs = np.median(rounds, axis=0) * 1e6 * ROUND_COUNT / SELECTION_COUNT
        print(f"| {name} |", " | ".join(f"{cost:.1f}" for cost in costs), "|", flush=True)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["rates", "selection"]:
        {"rates": print_rates, "selection": print_selection_costs}[part]()
