"""The success of `--algo explore` by `resim eval` after a fixed number of steps, where episodes are long.

    python benchmarks/fixed_budgets.py

There, confirming a target is so costly that a run of the study `explore` stops long after its policy is good enough.
"""

import tempfile
from itertools import product

from resim_agents import ppo_icm_resim as ppo
from result_files import RESULTS, Results

from resim_envs.runs import evaluate
from resim_envs.tasks import Task

BUDGETS = {"MiniGrid-DoorKey-8x8-v0": 30_000, "MiniGrid-DoorKey-16x16-v0": 120_000}


def measure_run(task: str, steps: int, seed: int) -> dict[str, float]:
    """Train for `steps`, and return the success rate in 100 episodes."""
    with tempfile.TemporaryDirectory() as run_dir:
        flags = {"seed": seed, "run_dir": run_dir, "eval_fraction": 0, "quiet": True, "plots": "never"}
        ppo.train(ppo.Args(env_id=task, algo="explore", total_timesteps=steps, **flags))
        return {"success": evaluate(ppo.load_policy(run_dir), Task(task).make_env, 100).success_rate}


if __name__ == "__main__":
    results = Results(RESULTS / "fixed-budgets.csv")
    for (task, steps), seed in product(BUDGETS.items(), range(1, 6)):
        results.fill({"task": task, "steps": steps, "seed": seed}, measure_run)
