import dataclasses
import importlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from resim_envs.runs.command_line import parse_explicit_flags
from resim_envs.runs.run_directory import AGENTS
from resim_envs.study import load_results, sweep
from resim_envs.study.definition import list_shipped_studies, load_study
from resim_envs.study.sweep.execution import validate_flags

SWEEP = [sys.executable, "-m", "resim_envs.study.sweep"]
FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "study-format-1"
CHECKPOINTING_SCRIPT = """
import pathlib, signal, sys, time
directory = pathlib.Path(sys.argv[-1])
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
(directory / "progress.csv").touch()
signal.sigwait([signal.SIGTERM])
time.sleep(0.5)
(directory / "checkpoint").touch()
sys.exit(143)
"""


def count_logged_rows(directory):
    return [len(path.read_text().splitlines()) for path in sorted(directory.glob("*/*/run/progress.csv"))]


def test_runs_go_seed_by_seed_once_each_on_one_thread_under_their_own_wandb_names(write_study, read_starts, tmp_path):
    argv = [write_study("[grid]\nrate = [1, 2]"), "--out", str(tmp_path / "out"), "--workers", "1"]
    assert sweep.main(argv) == sweep.main(argv) == 0
    assert [start[:2] for start in read_starts()] == [["1", "1.0"], ["1", "2.0"], ["2", "1.0"], ["2", "2.0"]]
    assert {start[-1] for start in read_starts()} == {"1"}
    names_and_groups = [
        (f"toy/main/rate-{rate}__seed-{seed}", f"toy/main/rate-{rate}") for seed in "12" for rate in "12"
    ]
    assert [tuple(start[-3:-1]) for start in read_starts()] == names_and_groups


def test_failed_runs_are_named_with_their_logs_and_tried_again(write_study, read_starts, tmp_path, capsys):
    argv = [write_study("[grid]\nrate = [-1, 2]", "seeds = 1"), "--out", str(tmp_path / "out")]
    assert sweep.main(argv) == 1
    printed = capsys.readouterr()
    assert "failed: main/rate--1__seed-1: the rate is negative" in printed.err
    assert str(tmp_path / "out/main/rate--1__seed-1/log.txt") in printed.err
    assert "1 of 2 runs finished" in printed.out
    assert load_results(tmp_path / "out").runs["failed"].tolist() == [True, False]
    assert sweep.main(argv) == 1
    assert sorted(start[1] for start in read_starts()) == ["-1.0", "-1.0", "2.0"]


@pytest.mark.parametrize(
    ("command", "message"), [("['python', '-c', 'pass']", "without writing progress.csv"), ("['./no']", "cannot start")]
)
def test_a_command_that_leaves_no_results_fails(command, message, tmp_path, capsys):
    (tmp_path / "s.toml").write_text(f"command = {command}\nseeds = 1")
    assert sweep.main([str(tmp_path / "s.toml"), "--out", str(tmp_path / "out")]) == 1
    assert message in capsys.readouterr().err


def test_results_of_other_settings_are_never_mixed_in(write_study, tmp_path, get_error):
    out = tmp_path / "out"
    assert sweep.main([write_study("[flags]\nrate = 1", "seeds = 1"), "--out", str(out)]) == 0
    line = get_error(sweep.main, write_study("[flags]\nrate = 2", "seeds = 1"), "--out", out)
    assert "--rate = 1, but the study now has 2" in line
    assert "contains the study 'toy'" in get_error(sweep.main, write_study("", name="other"), "--out", out)


def test_dry_run_commands_survive_the_shell_and_a_requeue(write_study, read_starts, tmp_path, capsys):
    study = write_study("""[grid]\nlabel = ["it's $HOME; a b"]""")
    assert sweep.main([study, "--out", str(tmp_path / "o ut"), "--dry-run"]) == 0
    first, _ = capsys.readouterr().out.splitlines()
    assert not (tmp_path / "o ut").exists()
    processes = [subprocess.Popen(first, shell=True, cwd="/") for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert len(read_starts()) == 1
    assert count_logged_rows(tmp_path / "o ut") == [41]


@pytest.mark.parametrize(("stop", "resume"), [(signal.SIGKILL, ""), (signal.SIGTERM, "resume_flag = '--resume'")])
def test_a_sweep_killed_midway_gives_the_uninterrupted_results(
    stop, resume, write_study, read_starts, wait_until, tmp_path
):
    study = write_study(f"[flags]\ngate = '{tmp_path / 'gate'}'\n[grid]\nrate = [0.5, 2]", f"seeds = 3\n{resume}")
    interrupted, reference = tmp_path / "interrupted", tmp_path / "reference"
    process = subprocess.Popen([*SWEEP, study, "--out", interrupted, "--workers", "2"], start_new_session=True)
    try:
        wait_until(lambda: sorted(count_logged_rows(interrupted)) == [21, 21, 41, 41])
    finally:
        (os.killpg if stop == signal.SIGKILL else os.kill)(process.pid, stop)
    assert process.wait() == (-stop if stop == signal.SIGKILL else 130)
    (tmp_path / "gate").touch()
    assert sweep.main([study, "--out", str(interrupted)]) == 0
    assert len(read_starts()) == 8
    assert len(list(interrupted.glob("*/*/broken"))) == (0 if resume else 2)
    assert sweep.main([study, "--out", str(reference)]) == 0
    assert load_results(interrupted).runs.equals(load_results(reference).runs)


@pytest.mark.parametrize("send_signal", [os.kill, os.killpg])
def test_sigterm_waits_for_the_checkpoints(send_signal, tmp_path, wait_until):
    (tmp_path / "train.py").write_text(CHECKPOINTING_SCRIPT)
    (tmp_path / "s.toml").write_text("command = ['python', '-S', 'train.py']\nseeds = 3")
    # The path of a Unix socket is limited to about 100 characters.
    (temporary_directory := tmp_path / ("x" * 150)).mkdir()
    environment = os.environ | {"TMPDIR": str(temporary_directory)}
    process = subprocess.Popen(
        [*SWEEP, "s.toml", "--workers", "2"], cwd=tmp_path, env=environment, start_new_session=True
    )
    try:
        wait_until(lambda: len(count_logged_rows(tmp_path / "runs/s")) == 2)
    finally:
        send_signal(process.pid, signal.SIGTERM)
    assert process.wait() == 130
    assert len(list(tmp_path.glob("runs/s/*/*/run/checkpoint"))) == 2
    assert not [*tmp_path.glob("runs/s/*/*/done"), *tmp_path.glob("runs/s/*/*/failed")]


def test_a_file_system_without_flock(write_study, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import errno, fcntl\ndef flock(*_): raise OSError(errno.ENOSYS, 'not implemented')\nfcntl.flock = flock"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert sweep.main([write_study("", "seeds = 1"), "--out", str(tmp_path / "out")]) == 0
    assert count_logged_rows(tmp_path / "out") == [41]


def test_a_study_of_the_same_file_name_does_not_reuse_the_results(write_study, tmp_path, get_error):
    study, options = Path(write_study("", "seeds = 1")), ["--out", str(tmp_path / "out")]
    assert sweep.main([str(study), *options]) == 0
    second_study = shutil.copytree(study.parent, tmp_path / "second") / study.name
    assert "another study of the same name" in get_error(sweep.main, second_study, *options)
    # Once the first is gone, this is the same study in a new directory, unless its code differs.
    shutil.rmtree(study.parent)
    assert sweep.main([str(second_study), *options]) == 0
    second_study.with_name("train.py").write_text("")
    assert "another version of train.py" in get_error(sweep.main, second_study, *options)


def test_runs_of_edited_code_are_rejected_or_separated(write_study, tmp_path, get_error, run_report, capsys):
    def write_version(seed_count, version):
        study = Path(write_study("[flags]\nlabel = 'strategy:Start'", f"seeds = {seed_count}"))
        study.with_name("strategy.py").write_text("import constants")
        study.with_name("constants.py").write_text(f"VERSION = {version}")
        return [str(study), "--out", str(tmp_path / "out")]

    assert sweep.main(write_version(2, 1)) == 0
    assert "another version of constants.py" in get_error(sweep.main, *write_version(3, 2))
    assert sweep.main([*write_version(3, 2), "--allow-code-change"]) == 0
    assert run_report(tmp_path / "out")["solve-rates"]["runs"].tolist() == [2, 1]
    assert "different versions of constants.py" in capsys.readouterr().out


def test_a_sweep_of_format_1_is_reported_and_continued(tmp_path, run_report):
    directory = shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "old")
    runs = run_report(directory / "script")["runs"].query("finished == 1")
    assert runs[["rate", "solved", "tf24", "final_score"]].to_numpy().tolist() == [[2, 0, 0, 20], [4, 1, 0.5, 40]]
    arguments = [str(directory / "script.toml"), "--out", str(directory / "script")]
    # The job line of a run that has not started, in which the text "1.10" is a number.
    assert sweep.main([*arguments, "--run", "main/rate-4__version-1.1__seed-2"]) == 0
    assert load_results(directory / "script").runs["finished"].sum() == 3
    assert sweep.main(arguments) == 0
    assert len(list(directory.glob("script/main/*"))) == 4
    assert load_results(directory / "script").runs["version"].tolist() == ["1.10"] * 4


def test_an_agents_sweep_of_format_1_is_reported_and_resumed(tmp_path, run_report):
    directory = shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "old")
    runs = run_report(directory / "agent")["runs"]
    assert runs["finished"].tolist() == [1, 0, 0]
    assert runs.loc[0, ["metric", "threshold", "solved", "transitions"]].tolist() == ["primary_return", -5, 1, 12_000]
    progress = directory / "agent/main/algo-sg__icm_weight-0.1__seed-2/run/progress.csv"
    first_rows = progress.read_text().splitlines()[:2]
    assert sweep.main([str(directory / "agent.toml"), "--out", str(directory / "agent")]) == 0
    assert progress.read_text().splitlines()[:2] == first_rows
    runs = run_report(directory / "agent")["runs"]
    assert runs["transitions"].tolist() == [12_000] * 3
    assert runs["metric"].tolist()[::2] == ["primary_return", "eval_return"]


def test_a_misspelt_level_stops_the_sweep_before_any_run(tmp_path, get_error):
    (tmp_path / "s.toml").write_text('agent = "ppo_icm_resim"\nseeds = 2\n[grid]\nalgo = ["g", "sgg"]')
    assert "algo-sgg__seed-1" in get_error(sweep.main, tmp_path / "s.toml", "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", list_shipped_studies())
def test_the_agents_accept_the_flags_of_the_shipped_studies(name, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    study = load_study(name)
    # Other tasks need extras, and their defaults may come from a probe that takes seconds.
    jobs = [job for job in study.list_jobs() if "SparseReacher" in job.flags.get("env-id", "SparseReacher")]
    validate_flags(study.program, jobs)
    for job in {job.flags.get("env-id"): job for job in study.list_jobs()}.values():
        parse_explicit_flags(importlib.import_module(AGENTS[job.agent]).Args, job.build_arguments())
    with pytest.raises(ValueError, match="--total-timesteps"):
        validate_flags(study.program, [dataclasses.replace(job, flags={"total-timestep": 1})])
