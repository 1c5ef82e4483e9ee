"""EEP's subgoals as the search's cells on DoorKey-16x16, beside the cells that the search chooses by itself.

    python benchmarks/eep_tasks.py --arms schedule && python benchmarks/eep_cells.py

A cell is the partition of the nearest subgoal. The subgoals are those of a finished run on the same layout, and the
steps that finding them took are not counted, which favors them.
"""

from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import tyro
from resim_agents import dqn_eep
from result_files import RESULTS, Results

from resim_envs.runs import load_checkpoint
from resim_envs.search import Search
from resim_envs.subgoals import Subgoals

MAX_STEPS = 60_000


def measure_search(cells: str, seed: int, runs_directory: Path) -> dict[str, Any]:
    """Return the steps until the first success; none if there is no success within `MAX_STEPS`."""
    args, state = load_checkpoint(dqn_eep.Args, runs_directory / f"door-key-schedule-{seed}", dqn_eep.AGENT)
    task = args.make_task()
    subgoals = Subgoals(task.observation_space, task.action_space, args.num_envs, args)
    subgoals.load_state_dict(state["subgoals"])
    cell_fn = (lambda frame: subgoals.partitions.find_nearest(frame[None])[0]) if cells == "subgoals" else None
    search = Search(task.make_vector_env(8), seed=seed, cell_fn=cell_fn, max_episode_steps=task.max_episode_steps)
    while search.first_finding_step is None and search.step_count < MAX_STEPS:
        search.run(1000)
    return {"steps": search.first_finding_step or ""}


def main(out: Path = RESULTS / "eep-cells.csv", runs_directory: Path = Path("runs/eep-tasks")) -> None:
    """Make the searches that `out` lacks."""
    results = Results(out)
    for seed, cells in product(range(1, 6), ("automatic", "subgoals")):
        results.fill({"cells": cells, "seed": seed}, partial(measure_search, runs_directory=runs_directory))


if __name__ == "__main__":
    tyro.cli(main)
