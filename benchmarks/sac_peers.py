"""The SAC agent beside Stable-Baselines3 and SBX, in CPU seconds of one core.

    python benchmarks/sac_peers.py updates             # updates a second on FetchPush's replay, with equal networks
    python benchmarks/sac_peers.py returns [TASK ...]  # Pendulum-v1 at 20,000 steps and Hopper-v5 at 100,000
    python benchmarks/sac_peers.py race [TASK ...]     # from launch to 90% success on FetchPush and FetchPickAndPlace

`returns` and `race` append a row for each run to results/, and skip the runs that have one.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from resim_agents import sac_her_resim as sac
from result_files import RESULTS, Results

from resim_envs.runs import TrainingRun, evaluate, resolve_args
from resim_envs.tasks import Task

RETURN_STEPS = {"Pendulum-v1": 20_000, "Hopper-v5": 100_000}
ZOO_BATCH_SIZES = {"FetchPush-v4": 2048, "FetchPickAndPlace-v4": 1024}  # RL Baselines3 Zoo, hyperparams/tqc.yml
PEER_TIME_FACTOR = 12
PEER_TEST_SECONDS = 60
QUIET = {"quiet": True, "plots": "never"}


def evaluate_peer(model: Any, env_id: str, episodes: int) -> Any:
    """Return a peer's result on the episodes of `resim eval`."""
    return evaluate(lambda batch: model.predict(batch, deterministic=True)[0], Task(env_id).make_env, episodes)


def compare_updates(round_count: int = 5, update_count: int = 40) -> None:
    """Print the updates a second, sampling and relabeling included, with two critics of 2 x 128 units and batch 256."""
    from stable_baselines3 import SAC, HerReplayBuffer

    env_id, contenders = "FetchPush-v4", {}
    options = {"replay_buffer_class": HerReplayBuffer, "policy_kwargs": {"net_arch": [128, 128]}, "device": "cpu"}
    peer = SAC("MultiInputPolicy", Task(env_id).make_env(), learning_starts=300, **options).learn(300)
    contenders["Stable-Baselines3 SAC + HER"] = lambda: peer.train(update_count, 256)
    equal_networks = {"num_critics": 2, "optimizer": "adam", "goal_features": False}
    for name, flags in ("ours, equal networks and Adam", equal_networks), ("ours, defaults", {}):
        with tempfile.TemporaryDirectory() as run_dir:
            args = sac.Args(env_id=env_id, algo="none", run_dir=run_dir, save_model=False, **QUIET, **flags)
            args = resolve_args(args, get_task_defaults=sac.get_task_defaults)
            with TrainingRun(args, sac.AGENT) as run:
                trainer = sac.Trainer(args, run)
                trainer.run_epoch(75)
        trainer.update_statistics()
        contenders[name] = lambda trainer=trainer: [
            trainer.learn() for _ in range(update_count // sac.UPDATES_PER_SAMPLE)
        ]
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(round_count + 1):
        for name, update in contenders.items():
            start = time.process_time()
            update()
            rates[name].append(update_count / (time.process_time() - start))
    medians = {name: np.median(values[1:]) for name, values in rates.items()}
    for name, rate in medians.items():
        print(f"{name}: {rate:.0f} updates/s, {rate / next(iter(medians.values())):.2f}x")


def measure_return(task: str, steps: int, agent: str, seed: int) -> dict[str, float]:
    """Train with default settings, and return the mean return of 20 episodes."""
    if agent == "sb3":
        from stable_baselines3 import SAC

        result = evaluate_peer(SAC("MlpPolicy", Task(task).make_env(), seed=seed, device="cpu").learn(steps), task, 20)
    else:
        with tempfile.TemporaryDirectory() as run_dir:
            sac.train(
                sac.Args(env_id=task, seed=seed, total_timesteps=steps, run_dir=run_dir, eval_fraction=0, **QUIET)
            )
            result = evaluate(sac.load_policy(run_dir), Task(task).make_env, 20)
    return {"return": round(result.mean_return, 1)}


def race_ours(task: str, seed: int) -> dict[str, Any]:
    """Run the command until it has confirmed 90% success. Start-up and evaluation count."""
    with tempfile.TemporaryDirectory() as run_dir:
        flags = f"train-sac --env-id {task} --seed {seed} --target-success 0.9 --quiet --plots never --run-dir".split()
        start = sum(os.times()[2:4])
        subprocess.run([sys.executable, "-m", "resim_envs.cli", *flags, run_dir], check=True)
        metrics = json.loads(Path(run_dir, "finished.json").read_text())["metrics"]
    seconds = round(sum(os.times()[2:4]) - start)
    return {"solved": metrics["solved"], "steps": metrics["global_step"], "seconds": seconds}


def race_peer(task: str, seed: int, agent: str, timeout: float) -> dict[str, Any]:
    """Train TQC + HER with the Zoo's settings until 90% success or `timeout`. Its evaluation does not count."""
    from stable_baselines3 import HerReplayBuffer

    if agent == "sbx":
        from sbx import TQC
    else:
        from sb3_contrib import TQC
    options = {"batch_size": ZOO_BATCH_SIZES[task], "gamma": 0.95, "learning_rate": 1e-3, "tau": 0.05, "seed": seed}
    options |= {"replay_buffer_class": HerReplayBuffer, "policy_kwargs": {"net_arch": [512] * 3, "n_critics": 2}}
    model, seconds, is_solved = TQC("MultiInputPolicy", Task(task).make_env(), device="cpu", **options), 0.0, False
    while not is_solved and seconds < timeout:
        start = time.process_time()
        while (elapsed := time.process_time() - start) < min(PEER_TEST_SECONDS, timeout - seconds):
            model.learn(10, reset_num_timesteps=False)
        seconds += elapsed
        is_solved = all(evaluate_peer(model, task, count).success_rate >= 0.9 for count in (10, 100))
    return {"solved": is_solved, "steps": model.num_timesteps, "seconds": round(seconds)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=["updates", "returns", "race"])
    parser.add_argument("tasks", nargs="*")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="for returns: another number of steps")
    args = parser.parse_args()
    torch.set_num_threads(1)
    if hasattr(os, "sched_setaffinity"):  # JAX has no other setting that limits it to one core
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    if args.benchmark == "updates":
        return compare_updates()
    results = Results(RESULTS / f"sac-{args.benchmark}.csv")

    def race(task: str, agent: str, seed: int) -> dict[str, Any]:
        if agent == "ours":
            return race_ours(task, seed)
        ours = next(row for row in results.rows if (row["task"], str(row["seed"])) == (task, str(seed)))
        return race_peer(task, seed, agent, PEER_TIME_FACTOR * float(ours["seconds"]))

    for seed in range(1, args.seeds + 1):
        for task in args.tasks or (RETURN_STEPS if args.benchmark == "returns" else ZOO_BATCH_SIZES):
            for agent in ("ours", "sb3") if args.benchmark == "returns" else ("ours", "sb3", "sbx"):
                if args.benchmark == "returns":
                    steps = args.steps or RETURN_STEPS[task]
                    results.fill({"task": task, "steps": steps, "agent": agent, "seed": seed}, measure_return)
                else:
                    results.fill({"task": task, "agent": agent, "seed": seed}, race)


if __name__ == "__main__":
    main()
