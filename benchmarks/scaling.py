"""Measure how time and memory grow, and how long a user waits at the start. Use an idle Linux machine.

python benchmarks/scaling.py
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import NamedTuple

from timing import describe_machine, read_step_rate

TRAIN = ["-m", "resim_envs.cli", "train", "--quiet"]
STEPPING = """
import sys, time, gymnasium as gym, numpy as np, resim_envs
num_envs, algo = int(sys.argv[1]), sys.argv[2]
envs = gym.make_vec("SparseReacher-exp2", num_envs)
if algo == "sg":
    envs = resim_envs.ResimulationVectorEnv(envs, algo)
    advantages = np.random.default_rng(0).normal(size=(50, num_envs))
actions, times = np.random.default_rng(0).normal(0, 0.3, (num_envs, 2)).astype(np.float32), []
for _ in range(3):
    start = time.perf_counter()
    envs.reset()
    for _ in range(50):
        envs.step(actions)
    if algo == "sg":
        envs.update(advantages)
    times.append(time.perf_counter() - start)
print(min(times[1:]) / 50 / num_envs * 1e9)
"""
IMPORT = "import gymnasium, time; s = time.perf_counter(); import resim_envs; print(time.perf_counter() - s)"


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    output: str


def run_python(*arguments: str, **environment: str) -> Cost:
    """Run Python, and return its time, its peak memory and what it printed."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, env=os.environ | environment) as child:
        output = child.stdout.read().decode()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise RuntimeError(f"{arguments} failed")
    return Cost(time.perf_counter() - start, usage.ru_maxrss / 1024, output)


def measure_training(steps: int, **environment: str) -> tuple[Cost, float]:
    """Return a default run's cost, and its steps a second after the first epoch."""
    with tempfile.TemporaryDirectory() as run_directory:
        cost = run_python(*TRAIN, "--total-timesteps", str(steps), "--run-dir", run_directory, **environment)
        return cost, read_step_rate(run_directory, 0)


def main() -> None:
    """Print the metrics."""
    print(describe_machine())
    for algo in ("bare", "sg"):
        base = run_python("-c", STEPPING, "18", algo).megabytes
        for num_envs in (4096, 65_536, 1_048_576):
            _, megabytes, nanoseconds = run_python("-c", STEPPING, str(num_envs), algo)
            size = (megabytes - base) * 2**20 / num_envs
            print(f"{algo}, {num_envs:,} sub-environments: {float(nanoseconds):.0f} ns a step, {size:,.0f} bytes each")
    (short, single_run_rate), (long, _) = measure_training(150_000), measure_training(1_500_000)
    print(f"peak memory: {short.megabytes:.0f} MB for 150,000 steps, {long.megabytes:.0f} MB for ten times as many")
    with ThreadPoolExecutor(2) as pool:
        fractions = [f"{rate / single_run_rate:.0%}" for _, rate in pool.map(measure_training, [150_000] * 2)]
    print(
        f"two concurrent runs reach {' and '.join(fractions)} of a single run's {single_run_rate:,.0f} steps a second"
    )
    print(f"import resim_envs: {median(float(run_python('-c', IMPORT).output) for _ in range(5)):.3f} s")
    print(f"resim train --help: {median(run_python(*TRAIN, '--help').seconds for _ in range(3)):.1f} s")
    with tempfile.TemporaryDirectory() as cache:
        first, second = (measure_training(2700, NUMBA_CACHE_DIR=cache)[0].seconds for _ in range(2))
    print(f"the first run compiles for {first - second:.1f} s")


if __name__ == "__main__":
    main()
