"""The DQN agent's `laptop` preset, scored on the episodes of `resim eval`: the baseline, EEP, and its variants.

    python benchmarks/eep_tasks.py [--tasks door-key montezuma] [--arms schedule visit-rate ...] [--seeds 1 2 3 4 5]

On DoorKey-16x16 each seed has its own layout, and a run stops once evaluation confirms a success rate of 90%. On
Montezuma's Revenge an episode succeeds if it takes the first key. Runs are stored in `--runs-directory`, so an
interrupted benchmark resumes from their checkpoints.
"""

from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import tyro
from resim_agents import dqn_eep
from result_files import RESULTS, Results

from resim_envs import restore_state
from resim_envs.runs import SavedRun, evaluate, load_run

TASKS: dict[str, dict[str, Any]] = {
    "door-key": {"env_id": "MiniGrid-DoorKey-16x16-v0", "target_success": 0.9},
    "montezuma": {"env_id": "ALE/MontezumaRevenge-v5", "preset": "laptop"},
}
ARMS: dict[str, dict[str, Any]] = {
    "schedule": {},
    "distance": {"admission": "distance"},
    "visit-rate": {"admission": "visit-rate"},
    "combined": {"admission": "combined"},
    "baseline": {"eep": False},
    "untrained": {"effort_learning_rate": 0.0},
    "restarts": {"restart_share": 0.125},
    "binary": {"pellet_input": "binary"},
}
MONTEZUMA_EPISODES = 20
REDUNDANCY_STEPS = 4


class DoorKeyState(NamedTuple):
    """All that changes in an episode of DoorKey."""

    position: tuple[int, int]
    heading: int
    key_index: int | None
    """The key's index in the grid, or None while it is carried."""
    is_open: bool
    is_locked: bool


class DoorKeyGraph:
    """The true transitions of one DoorKey layout, computed by `world`, which has just been reset."""

    def __init__(self, world: Any) -> None:
        self._world = world

    def _find_cell(self, cell_type: str) -> int | None:
        return next((i for i, cell in enumerate(self._world.grid.grid) if cell and cell.type == cell_type), None)

    def get_state(self) -> DoorKeyState:
        """Return the state of `world`."""
        world, door = self._world, self._world.grid.grid[self._find_cell("door")]
        return DoorKeyState(
            tuple(world.agent_pos), world.agent_dir, self._find_cell("key"), door.is_open, door.is_locked
        )

    def get_successor(self, state: DoorKeyState, action: int) -> DoorKeyState:
        """Return the state that `action` leads to."""
        world, cells, key_index = self._world, self._world.grid.grid, self._find_cell("key")
        key, door = world.carrying or cells[key_index], cells[self._find_cell("door")]
        if key_index is not None:
            cells[key_index] = None
        world.agent_pos, world.agent_dir, key_index, door.is_open, door.is_locked = state
        world.carrying = key if key_index is None else None
        if key_index is not None:
            cells[key_index] = key
        world.step(action)
        return self.get_state()

    def list_neighbors(self, state: DoorKeyState) -> set[DoorKeyState]:
        """Return the states that at most `REDUNDANCY_STEPS` steps lead to."""
        reached = frontier = {state}
        for _ in range(REDUNDANCY_STEPS):
            actions = range(self._world.action_space.n)
            frontier = {self.get_successor(*pair) for pair in product(frontier, actions)} - reached
            reached = reached | frontier
        return reached


def count_redundant_subgoals(run: SavedRun) -> int:
    """Return the number of subgoals that lie within `REDUNDANCY_STEPS` steps of another, in either direction."""
    with dqn_eep.Args(**run.args).make_task().make_env() as env:
        env.reset()
        graph, states = DoorKeyGraph(env.unwrapped), []
        for frame, snapshot in zip(
            *map(run.checkpoint["subgoals"]["partitions"].get, ("frames", "snapshots")), strict=True
        ):
            if snapshot is not None:  # an episode's final state has none
                assert np.array_equal(restore_state(env, snapshot)[0], frame)
                states.append(graph.get_state())
        is_near = np.array(
            [[other in neighbors for other in states] for neighbors in map(graph.list_neighbors, states)]
        )
    np.fill_diagonal(is_near, False)
    return int((is_near | is_near.T).any(1).sum())


def measure_run(task: str, arm: str, seed: int, runs_directory: Path) -> dict[str, Any]:
    """Train or resume one run. Return its steps, those until its first reward, its evaluation, and its subgoals."""
    run_dir, is_door_key = runs_directory / f"{task}-{arm}-{seed}", task == "door-key"
    flags = TASKS[task] | ARMS[arm] | {"seed": seed, "layout_seed": seed if is_door_key else None, "quiet": True}
    dqn_eep.train(dqn_eep.Args(resume=run_dir) if run_dir.exists() else dqn_eep.Args(run_dir=run_dir, **flags))
    run, progress = load_run(run_dir), pd.read_csv(run_dir / "progress.csv")
    episode_count = 1 if is_door_key else MONTEZUMA_EPISODES  # on a fixed layout, all episodes are the same
    result = evaluate(dqn_eep.load_policy(run_dir), partial(dqn_eep.make_eval_env, run.args), episode_count)
    rewarded_steps = progress.global_step[(progress.primary_return > 0) | (progress.restart_return > 0)]
    return {
        "steps": progress.global_step.max(),
        "first_reward": next(iter(rewarded_steps), ""),
        "success": float(np.mean(result.returns > 0)),
        "return": round(result.mean_return, 3),
        "subgoals": progress.subgoals.iloc[-1],
        "redundant": count_redundant_subgoals(run) if is_door_key and run.args["eep"] else "",
    }


def main(
    tasks: tuple[str, ...] = ("door-key",),
    arms: tuple[str, ...] = tuple(ARMS),
    seeds: tuple[int, ...] = (1, 2, 3, 4, 5),
    out: Path = RESULTS / "eep-tasks.csv",
    runs_directory: Path = Path("runs/eep-tasks"),
) -> None:
    """Make the runs that `out` lacks."""
    results = Results(out)
    for task, seed, arm in product(tasks, seeds, arms):
        results.fill({"task": task, "arm": arm, "seed": seed}, partial(measure_run, runs_directory=runs_directory))


if __name__ == "__main__":
    tyro.cli(main)
