"""Kill one training run with SIGKILL at random moments, resume it each time, and compare it with an uninterrupted run.

python benchmarks/kill_resume.py [--kills 20]
"""

import argparse
import csv
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from resim_envs.runs import load_run

TRAIN = [sys.executable, "-m", "resim_envs.cli", "train", "--quiet", "--plots", "never"]
STEPS_PER_KILL = 20_000


def read_rows(run_dir: Path) -> list[dict[str, str]]:
    """Return the rows of progress.csv, with an empty `seconds` column."""
    if not (run_dir / "progress.csv").exists():
        return []
    with (run_dir / "progress.csv").open(newline="") as file:
        return [row | {"seconds": ""} for row in csv.DictReader(file)]


def start_and_kill(flags: list[str], watched_path: Path, delay: float) -> None:
    """Start training, and kill it `delay` seconds after `watched_path` first grows or is replaced."""
    initial_stat = watched_path.stat() if watched_path.exists() else None

    def has_changed() -> bool:
        if initial_stat is None or not watched_path.exists():
            return watched_path.exists()
        return watched_path.stat().st_ino != initial_stat.st_ino or watched_path.stat().st_size > initial_stat.st_size

    with subprocess.Popen([*TRAIN, *flags]) as process:
        while process.poll() is None and not has_changed():
            time.sleep(0.001)
        time.sleep(delay)
        process.kill()
    if process.returncode >= 0:
        sys.exit(f"the run exited before the kill with status {process.returncode}; try a smaller --max-delay")


def main() -> None:
    """Print where each kill fell, and exit with an error if the two runs differ."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--max-delay", type=float, default=0.3, help="the most seconds from a new row to the kill")
    options, rng = parser.parse_args(), random.Random(0)
    # Checkpoints are so frequent that some kills fall while one is being written.
    settings = ["--total-timesteps", str(options.kills * STEPS_PER_KILL), "--checkpoint-seconds", "0"]
    with tempfile.TemporaryDirectory() as directory:
        killed, reference = Path(directory, "killed"), Path(directory, "reference")
        for kill in range(options.kills):
            flags = ["--resume", str(killed)] if kill else [*settings, "--run-dir", str(killed)]
            # Every fourth kill falls while the run is being opened, the others while it trains.
            watched_path = killed / ("progress.csv" if kill % 4 else "config.json")
            start_and_kill(flags, watched_path, rng.uniform(0, options.max_delay) * (1 if kill % 4 else 0.1))
            saving = " while saving" if any(killed.glob(".*.partial")) else ""
            print(f"kill {kill + 1} fell at row {len(read_rows(killed))}{saving}", flush=True)
        subprocess.run([*TRAIN, "--resume", str(killed)], check=True)
        subprocess.run([*TRAIN, *settings[:2], "--run-dir", str(reference)], check=True)
        actual, expected = (load_run(run_dir).checkpoint["agent"] for run_dir in (killed, reference))
        if read_rows(killed) != read_rows(reference) or not all(
            actual[name].equal(expected[name]) for name in expected
        ):
            sys.exit("the resumed run differs from the uninterrupted one")
        print(f"after {options.kills} kills, the weights and all {len(read_rows(reference))} rows are as expected")


if __name__ == "__main__":
    main()
