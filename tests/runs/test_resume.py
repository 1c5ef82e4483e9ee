"""Runs of the real PPO agent repeat and resume exactly, however they were stopped."""

import json
import math
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from resim_agents import ppo_icm_resim as agent
from runs.run_files import assert_same_tree, read_curves, read_rows

from resim_envs.runs import Run, load_run

REACHER = ["--algo", "sg"]
SMALL = ["--num-envs", "6", "--num-steps", "20"]
# Each with its transitions an epoch. With 20 steps an epoch, checkpoints fall inside episodes.
SETTINGS = {
    "reacher": (REACHER, 900),
    "reacher mid-episode": ([*REACHER, *SMALL, "--no-restart-each-epoch", "--repeats", "2", "--swing-length"], 120),
    "thesis": ([*REACHER, "--preset", "thesis", "--num-envs", "6", "--num-steps", "50", "--num-minibatches", "1"], 300),
    "her": (["--algo", "her", "--env-kwargs", '{"goal_dict": true}', "--num-envs", "6"], 300),
    "stock MuJoCo": (["--env-id", "Hopper-v5", "--algo", "s", *SMALL, "--eval-fraction", "0.5"], 120),
    "discrete": (["--env-id", "CartPole-v1", "--algo", "s", *SMALL, "--eval-fraction", "0.5"], 120),
}


def train(run_dir, flags, steps):
    agent.main([*flags, "--run-dir", str(run_dir), "--total-timesteps", str(steps), "--quiet", "--plots", "never"])
    return run_dir


def call_after_epoch(monkeypatch, epoch, action):
    log_epoch = Run.log_epoch

    def log_and_act(run, row, scalars):
        log_epoch(run, row, scalars)
        if row["epoch"] == epoch:
            action()

    monkeypatch.setattr(Run, "log_epoch", log_and_act)


def read_state(run_dir):
    """Return the checkpoint without the counters that depend on the clock."""
    state = load_run(run_dir).checkpoint
    state["run"]["counters"] |= {"eval_seconds": 0, "last_eval_seconds": 0}
    return state


def assert_same_run(actual, expected):
    assert read_rows(actual) == read_rows(expected)
    assert_same_tree(read_state(actual), read_state(expected))
    assert read_curves(actual) == read_curves(expected)


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("reference_run"), REACHER, 8 * 900)


@pytest.mark.parametrize("setting", SETTINGS)
def test_n_epochs_and_n_more_equal_2n(tmp_path, setting):
    flags, epoch = SETTINGS[setting]
    reference, halves = train(tmp_path / "reference", flags, 8 * epoch), train(tmp_path / "halves", flags, 4 * epoch)
    assert len(read_rows(halves)) == 4
    agent.main(["--resume", str(halves), "--total-timesteps", str(8 * epoch)])
    assert len(read_rows(halves)) == 8
    assert_same_run(reference, halves)


def test_the_seed_alone_decides_the_run(tmp_path, reference_run):
    assert_same_run(reference_run, train(tmp_path / "again", REACHER, 8 * 900))
    assert read_rows(train(tmp_path / "other", [*REACHER, "--seed", "2"], 900)) != read_rows(reference_run)[:1]


def test_filming_leaves_the_run_as_it_is(tmp_path):
    reference, filmed = train(tmp_path / "a", REACHER, 1800), train(tmp_path / "b", [*REACHER, "--capture-video"], 1800)
    assert len(list(filmed.glob("videos/*.mp4"))) == 2
    assert read_rows(reference) == read_rows(filmed)
    assert_same_tree(read_state(reference), read_state(filmed))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_and_a_resume_change_nothing(tmp_path, monkeypatch, reference_run, number):
    call_after_epoch(monkeypatch, 3, lambda: signal.raise_signal(number))
    with pytest.raises(SystemExit, match=str(128 + number)):
        train(tmp_path, REACHER, 8 * 900)
    assert len(read_rows(tmp_path)) == 3
    agent.main(["--resume", str(tmp_path)])
    assert_same_run(reference_run, tmp_path)


def test_a_nan_stops_the_run_and_leaves_the_last_good_checkpoint(tmp_path, monkeypatch, reference_run, capsys):
    compute_loss = agent.compute_loss

    def compute_nan_loss(*arguments):
        loss, terms = compute_loss(*arguments)
        return loss * (math.nan if len(read_rows(tmp_path)) >= 3 else 1), terms

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="1"):
        patch.setattr(agent, "compute_loss", compute_nan_loss)
        train(tmp_path, [*REACHER, "--checkpoint-seconds", "0"], 8 * 900)
    (line,) = capsys.readouterr().err.splitlines()
    assert "nan" in line.lower() and "last good checkpoint" in line
    agent.main(["--resume", str(tmp_path)])
    assert_same_run(reference_run, tmp_path)


def test_the_loaded_policy_repeats_the_final_evaluation_of_training(reference_run, capsys):
    state = read_state(reference_run)["run"]["evaluator"]
    first_seed = state["next_seed"] - 100 * (state["step"] == 8 * 900)
    agent.main(["--evaluate", str(reference_run), "--seed", str(first_seed), "--json"])
    expected = json.loads((reference_run / "finished.json").read_text())["metrics"]["eval_return"]
    assert json.loads(capsys.readouterr().out)["return"] == expected != 0


def test_after_kill_9_no_row_is_lost_or_doubled(tmp_path):
    steps, killed, rng = 20 * 900, tmp_path / "killed", np.random.default_rng(0)
    flags = [*REACHER, "--run-dir", killed, "--total-timesteps", str(steps), "--checkpoint-seconds", "0", "--quiet"]
    flags += ["--plots", "never"]
    for line_count in (4, 9):
        with subprocess.Popen([sys.executable, agent.__file__, *flags]) as process:
            log = killed / "progress.csv"
            while process.poll() is None and not (log.exists() and log.read_bytes().count(b"\n") > line_count):
                time.sleep(0.002)
            time.sleep(rng.uniform(0, 0.02))
            process.kill()
        assert process.returncode == -signal.SIGKILL
        flags = ["--resume", str(killed)]
    agent.main(flags)
    assert_same_run(train(tmp_path / "reference", REACHER, steps), killed)
