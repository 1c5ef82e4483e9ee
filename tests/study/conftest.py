import json
import textwrap
import time

import pandas as pd
import pytest

from resim_envs.study import report

# A user's script: learns at `--rate`, logs every start, and can fail, resume, or wait for a file before its last rows.
SCRIPT = """
import argparse, os, pathlib, random, sys, time

parser = argparse.ArgumentParser()
for flag in ("--run-dir", "--resume", "--gate", "--label", "--starts"):
    parser.add_argument(flag)
parser.add_argument("--seed", type=int)
parser.add_argument("--rate", type=float, default=1.0)
args = parser.parse_args()
variables = [os.environ[name] for name in ("WANDB_NAME", "WANDB_RUN_GROUP", "OMP_NUM_THREADS")]
if args.starts:
    with open(args.starts, "a") as starts:
        print(args.seed, args.rate, os.getpid(), os.getcwd(), *variables, file=starts)
if args.rate < 0:
    sys.exit("the rate is negative")
path = pathlib.Path(args.run_dir, "progress.csv")
first = len(path.read_text().splitlines()) if args.resume else 1
with path.open("a") as log:
    if not args.resume:
        print("epoch,global_step,seconds,primary_episodes,primary_return", file=log)
    for epoch in range(first, 41):
        score = min(30, args.rate * epoch) + random.Random(args.seed * 100 + epoch).uniform(-3, 3)
        print(epoch, 1000 * epoch, epoch / 10, 50, score, sep=",", file=log, flush=True)
        deadline = time.time() + 120
        while epoch == 20 and args.seed > 1 and args.gate and not os.path.exists(args.gate) and time.time() < deadline:
            time.sleep(0.05)
"""

# Scholte 2022, table 4.10: solving runs of 10.
CONDITIONS = [("exp2", 0), ("exp2", 0.1), ("exp1", 0.1), ("exp1", 0.2)]
SOLVED_COUNTS = {"sg": [6, 9, 10, 9], "sg+": [3, 8, 6, 5], "sg-": [7, 6, 10, 10], "g": [5, 2, 9, 7]}


@pytest.fixture
def write_study(tmp_path):
    """Writes a study of the script above, whose runs add a line to tmp_path / "starts" as they start."""

    def write(body, head="seeds = 2", name="toy"):
        directory = tmp_path / "my study"
        directory.mkdir(exist_ok=True)
        (directory / "train.py").write_text(SCRIPT)
        command = f"command = ['python', '-S', 'train.py', '--starts', '{tmp_path / 'starts'}']"
        (directory / f"{name}.toml").write_text(f"{command}\n{head}\n{textwrap.dedent(body)}")
        return str(directory / f"{name}.toml")

    return write


@pytest.fixture
def read_starts(tmp_path):
    """Reads the fields that the script logged at each start."""
    path = tmp_path / "starts"
    return lambda: [line.split(" ") for line in path.read_text().splitlines()] if path.exists() else []


@pytest.fixture
def wait_until():
    def wait(condition, timeout=120):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, f"timeout after {timeout} s"
            time.sleep(0.05)

    return wait


@pytest.fixture
def table_4_10(tmp_path):
    rows = [
        f"{task},{algo},{weight},{int(run < solved)}"
        for algo, counts in SOLVED_COUNTS.items()
        for (task, weight), solved in zip(CONDITIONS, counts, strict=True)
        for run in range(10)
    ]
    path = tmp_path / "table.csv"
    path.write_text("\n".join(["task,algo,icm_weight,solved", *rows, ""]))
    return path


@pytest.fixture
def get_error(capsys):
    """Runs a command that must reject its input, and returns its one line."""

    def run_command(main, *argv):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in argv])
        except SystemExit as stop:
            status = stop.code
        (line,) = capsys.readouterr().err.splitlines()
        assert status == 2
        return line

    return run_command


@pytest.fixture
def run_report(tmp_path):
    """Runs `resim report` into tmp_path / "report", and returns its CSV tables by name."""

    def run(source, *options, has_figures=False):
        output_directory = tmp_path / "report"
        arguments = [str(source), "--out", str(output_directory), *options, *["--no-figures"] * (not has_figures)]
        assert report.main(arguments) == 0
        return {path.stem: pd.read_csv(path) for path in output_directory.glob("*.csv")}

    return run


@pytest.fixture
def write_run(tmp_path):
    """Writes a run below tmp_path / "runs", with epochs of 1,000 transitions and 100 episodes.

    Without `flags` it is a user's script's, which has only a log. With `metrics` it has format 2.
    """

    def write(name, returns, flags=None, is_finished=True, metrics=None, provenance=None, **columns):
        (directory := tmp_path / "runs" / name).mkdir(parents=True)
        log = {"global_step": [1000 * (epoch + 1) for epoch in range(len(returns))], "primary_episodes": 100}
        pd.DataFrame(log | {"primary_return": returns} | columns).to_csv(directory / "progress.csv", index=False)
        if flags is not None:
            header = {"format": 1 if metrics is None and provenance is None else 2}
            config = {"agent": "ppo_icm_resim", "args": flags, "provenance": provenance or {}}
            (directory / "config.json").write_text(json.dumps(header | config))
            if is_finished:
                (directory / "finished.json").write_text(json.dumps(header | {"metrics": metrics or {}}))
        return directory

    return write
