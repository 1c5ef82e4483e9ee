"""The rows of the speed table that run from launch to a return of 24 on exp2.

All contenders take one test, about every 1,000 transitions: the first 100 episodes of `resim eval`, without noise. The
time for testing is excluded. For the PPO agent, a trial run finds the first epoch that passes. Then the command is
timed with that budget, to its exit, and its checkpoint takes the test again.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from timing import Row

from resim_envs import make_vec
from resim_envs.runs import EVALUATION_SEED, Policy, TrainingRun, resolve_args

TASK = "SparseReacher-exp2"
SEEDS = range(1, 4)
PEERS = {"stable_baselines3": "Stable-Baselines3", "sbx": "SBX"}


def passes_test(policy: Policy) -> bool:
    envs = make_vec(TASK, 100, goal_dict=True)
    (observations, _), total = envs.reset(seed=EVALUATION_SEED), 0.0
    for _ in range(50):
        observations, rewards, *_ = envs.step(policy(observations))
        total += rewards.mean()
    return total >= 24


def time_python(*arguments: str) -> tuple[float, str]:
    """Run Python; return the seconds that it took, and what it printed."""
    start = time.perf_counter()
    output = subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout
    return time.perf_counter() - start, output


def race_ppo(seed: int) -> tuple[float, float]:
    """Return the transitions and the seconds to pass."""
    from resim_agents import ppo_icm_resim as agent

    with tempfile.TemporaryDirectory() as directory:
        args = agent.Args(seed=seed, run_dir=Path(directory, "trial"), quiet=True, eval_fraction=0, plots="never")
        with TrainingRun(args := resolve_args(args, agent.PRESETS, agent.get_task_defaults), agent.AGENT) as run:
            trainer = agent.Trainer(args, run)
            while not run.should_stop and not passes_test(trainer.policy):
                trainer.run_epoch(args.num_steps)
        flags = f"--seed {seed} --total-timesteps {run.global_step} --quiet --eval-fraction 0 --plots never".split()
        seconds, _ = time_python("-m", "resim_envs.cli", "train", *flags, "--run-dir", f"{directory}/run")
        return (run.global_step, seconds) if passes_test(agent.load_policy(f"{directory}/run")) else (np.inf, np.inf)


def race_peer(library: str, seed: int) -> tuple[float, float]:
    """Return the transitions and the seconds to pass."""
    seconds, output = time_python(str(Path(__file__).with_name("race_peer.py")), library, str(seed))
    transitions, test_seconds = map(float, output.split())
    return transitions, seconds - test_seconds if transitions < np.inf else np.inf


def measure_rows(rounds: int) -> Iterator[Row]:
    results = np.array([[race_ppo(seed), *(race_peer(library, seed) for library in PEERS)] for seed in SEEDS])
    print(f"transitions and seconds of ours and {', '.join(PEERS)}, by seed:\n{results.round(1).tolist()}")
    steps = [f"{median:,.0f} transitions" for median in np.median(results[..., 0], axis=0)]
    for index, name in enumerate(PEERS.values(), start=1):
        label, reference_label = f"Launch to a return of 24 ({steps[0]})", f"{name} SAC + HER ({steps[index]})"
        yield Row(label, reference_label, results[:, 0, 1], results[:, index, 1], "s")
