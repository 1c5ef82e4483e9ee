"""The maze of the study `explore`, learned from one demonstration: by `--algo backward`, and by cloning alone.

    python benchmarks/one_demonstration.py

The demonstration follows waypoints. Its replay counts as training steps. Success is that of `resim eval`.
"""

import tempfile
from itertools import product
from pathlib import Path
from typing import Any

from resim_agents import ppo_icm_resim as ppo
from result_files import RESULTS, Results

from resim_envs import record_trajectory
from resim_envs.runs import evaluate
from resim_envs.study.maze_wrapper import OppositeCorners, make_waypoint_policy
from resim_envs.tasks import Task

FLAGS: dict[str, Any] = {
    "env_id": "PointMaze_Large-v3",
    "env_kwargs": {"continuing_task": False},
    "wrappers": [OppositeCorners],
    "action_repeat": 4,
}


def measure_run(method: str, seed: int) -> dict[str, Any]:
    """Train until 90% success is confirmed, or for `cloning` until the demonstration is cloned."""
    with tempfile.TemporaryDirectory() as directory, Task(**FLAGS).make_env() as env:
        record_trajectory(env, make_waypoint_policy(env), seed=seed).save(demos := Path(directory, "demo.resim"))
        flags = {"demos": demos, "run_dir": Path(directory, "run"), "seed": seed, "quiet": True, "plots": "never"}
        args = ppo.Args(**FLAGS, **flags, target_success=0.9, total_timesteps=450_000)
        metrics = ppo.train(args, lambda metrics: method == "cloning")
        result = evaluate(ppo.load_policy(args.run_dir), Task(**FLAGS).make_env, 100)
    return {"steps": metrics["global_step"], "success": result.success_rate}


if __name__ == "__main__":
    results = Results(RESULTS / "one-demonstration.csv")
    for seed, method in product(range(1, 6), ("backward", "cloning")):
        results.fill({"method": method, "seed": seed}, measure_run)
