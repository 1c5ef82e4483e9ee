import errno
import html
import importlib.util
import json
import math
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from runs import toy_agent
from runs.run_files import assert_same_tree, read_curves, read_events, read_files, read_rows
from runs.toy_agent import Args, train

from resim_envs.runs import Run, checkpoint, load_run

ROW = {"epoch": 1, "global_step": 10, "primary_episodes": 0, "primary_return": math.nan, "primary_success": math.nan}


def make_crash_callback(last):
    def on_epoch(run, epoch):
        if epoch == last:
            raise FloatingPointError("the loss is NaN")

    return on_epoch


def test_names_follow_cleanrl_and_never_collide():
    runs = [train(Args(seed=3)).dir for _ in range(3)]
    assert len(set(runs)) == 3
    for run_dir in runs:
        *name, seconds = run_dir.name.split("__")
        assert (run_dir.parent, name, seconds.isdecimal()) == (Path("runs"), ["Toy-Walk-v0", "toy", "3"], True)
    assert train(Args(exp_name="../up\\" + "é" * 300)).dir.parent == Path("runs")


def test_a_run_never_overwrites_another():
    before = read_files(train(Args(run_dir="a")).dir)
    with pytest.raises(FileExistsError, match="already contains a run"):
        train(Args(run_dir="a", seed=2))
    with pytest.raises(ValueError, match="cannot resume with --seed 2"):
        train(Args(resume="a", seed=2))
    with pytest.raises(ValueError, match="its own directory"):
        train(Args(resume="a", run_dir="b"))
    with pytest.raises(ValueError, match="agent 'toy', not of 'other'"), Run(Args(resume="a"), agent="other"):
        pass
    assert read_files(Path("a")) == before


def test_a_directory_in_use_is_rejected():
    with Run(Args(run_dir="a"), agent="toy"), pytest.raises(BlockingIOError, match="another process"):
        train(Args(resume="a"))
    assert len(read_rows(train(Args(resume="a")).dir)) == 10


def test_a_run_that_fails_before_its_first_epoch_leaves_only_what_was_there():
    Path("a").mkdir()
    Path("a/sweep.log").touch()
    for args in (Args(), Args(run_dir="a")):
        with pytest.raises(ValueError, match="unknown task"), Run(args, agent="toy"):
            raise ValueError("unknown task")
    assert sorted(map(str, Path().rglob("*"))) == ["a", "a/sweep.log", "runs"]


@pytest.mark.parametrize("saved_epoch", [None, 5, 451])
def test_a_resumed_run_logs_what_an_uninterrupted_one_does(saved_epoch):
    def on_epoch(run, epoch):
        run.args.checkpoint_seconds = 0 if epoch == saved_epoch else 1000
        make_crash_callback(480)(run, epoch)

    reference = train(Args(run_dir="reference", total_timesteps=5000)).dir
    with pytest.raises(FloatingPointError):
        train(Args(run_dir="crashed", total_timesteps=5000), on_epoch)
    with Path("crashed/progress.csv").open("a") as file:
        file.write("481,48")
    Path("crashed/.left.partial").touch()
    assert not Path("crashed/finished.json").exists()
    crashed = train(Args(resume="crashed", total_timesteps=5000)).dir
    assert read_rows(crashed) == read_rows(reference)
    assert read_curves(crashed) == read_curves(reference)
    assert not list(crashed.glob(".*.partial"))


def test_an_extended_run_equals_a_longer_one_and_its_clock_goes_on():
    reference = train(Args(run_dir="reference", total_timesteps=6000)).dir
    train(Args(run_dir="a", total_timesteps=4510))
    extended = train(Args(resume="a", total_timesteps=6000)).dir
    assert (read_rows(extended), read_curves(extended)) == (read_rows(reference), read_curves(reference))
    assert (np.diff(np.genfromtxt(extended / "progress.csv", delimiter=",", names=True)["seconds"]) >= 0).all()
    assert json.loads((extended / "finished.json").read_text())["global_step"] == 6000
    assert load_run(extended).args["total_timesteps"] == 6000


def test_tensorboard_points_average_the_epochs_since_the_last_point():
    steps, means = np.array(read_events(train(Args(total_timesteps=20_000)).dir)["charts/epoch"]).T
    last = steps / 10
    first = np.concatenate([[1], last[:-1] + 1])
    np.testing.assert_allclose(means, (first + last) / 2)
    assert list(last[:100]) == list(range(1, 101))
    assert last[-1] == 2000
    assert len(steps) < 700


def test_nan_scalars_are_skipped_and_columns_are_fixed():
    with Run(Args(), agent="toy") as run:
        run.log_epoch(ROW | {"loss": np.float32(0.5)}, {"a": math.nan, "b": np.float32(2)})
        with pytest.raises(ValueError, match="loss"):
            run.log_epoch(ROW, {})
    assert read_curves(run.dir) == {"b": [(10, 2.0)]}
    assert read_rows(run.dir) == [{name: str(value) for name, value in ROW.items()} | {"loss": "0.5"}]


def test_flags_stay_text_in_the_hyperparameter_table():
    from tensorboard.plugin_util import markdown_to_safe_html

    run = train(Args(run_dir="a", exp_name="<b>a|*b*</b> ![x](y)"))
    ((_, table),) = read_events(run.dir, "tensor")["hyperparameters"]
    page = markdown_to_safe_html(table.string_val[0])
    assert "<b>" not in page and "<img" not in page
    assert "<td><b>a|*b*</b> ![x](y)</td>" in html.unescape(page)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_at_the_epoch_s_end_with_a_checkpoint(number, capsys):
    handler = signal.getsignal(number)
    with pytest.raises(SystemExit, match=str(128 + number)):
        train(Args(run_dir="a b"), lambda run, epoch: epoch == 4 and signal.raise_signal(number))
    assert capsys.readouterr().out.endswith("Continue with --resume 'a b'\n")
    assert load_run("a b").checkpoint["epoch"] == 4
    assert not Path("a b/finished.json").exists()
    assert signal.getsignal(number) is handler


def test_a_second_ctrl_c_stops_at_once():
    with pytest.raises(KeyboardInterrupt), Run(Args(), agent="toy"):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)


def test_tensors_come_back_as_tensors_and_a_nan_is_never_saved():
    import torch

    tree = {"weights": dict(torch.nn.Linear(2, 3).state_dict()), 0: (torch.tensor(3), [np.arange(2), 2**100])}
    with pytest.raises(FloatingPointError, match="state/actor contains a NaN") as caught, Run(Args(), "toy") as run:
        run.save(tree)
        run.save({"actor": torch.tensor([1.0, math.nan])})
    assert "last good checkpoint" in caught.value.__notes__[0]
    assert_same_tree(load_run(run.dir).checkpoint, tree)


def test_without_save_model_a_finished_run_is_neither_loaded_nor_wiped():
    before = read_files(train(Args(run_dir="a", save_model=False, checkpoint_seconds=0)).dir)
    with pytest.raises(FileNotFoundError, match="--no-save-model"):
        load_run("a")
    with pytest.raises(FileNotFoundError, match="cannot extend"):
        train(Args(resume="a", save_model=False, total_timesteps=200))
    assert read_files(Path("a")) == before


def test_the_bar_and_the_last_line(capsys):
    train(Args(run_dir="a"))
    out, err = capsys.readouterr()
    assert "primary return 3.11, success 100%" in err
    assert "return 4.90 and success 100%" in out
    assert "tensorboard --logdir a" in out
    train(Args(quiet=True))
    assert not capsys.readouterr().err


@pytest.mark.parametrize("max_bytes", [100, 6000])
def test_a_full_disk_gives_one_line_and_loses_nothing(max_bytes):
    resource = pytest.importorskip("resource")
    reference = train(Args(run_dir="reference", total_timesteps=3000)).dir
    train(Args(run_dir="a"))
    flags = ["--resume", "a", "--total-timesteps", "3000", "--checkpoint-seconds", "0", "--quiet"]
    result = subprocess.run(
        [sys.executable, "-B", toy_agent.__file__, *flags],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes)),
        capture_output=True,
        text=True,
    )
    (line,) = result.stderr.splitlines()
    assert (result.returncode, "File too large" in line) == (1, True)
    toy_agent.main(flags)
    assert (read_rows(Path("a")), read_curves(Path("a"))) == (read_rows(reference), read_curves(reference))


@pytest.mark.parametrize("dtype_name", ["bfloat16", "float16", "float64", "complex64", "int8", "uint8", "bool"])
def test_tensors_keep_their_dtype(dtype_name):
    import torch

    tensor = torch.tensor([[0.0, 1.5], [3.25, 100.0]]).to(getattr(torch, dtype_name)).T
    with Run(Args(), "toy") as run:
        run.save({"tensor": tensor})
    torch.testing.assert_close(load_run(run.dir).checkpoint["tensor"], tensor, rtol=0, atol=0)


def test_a_large_array_writes_only_its_changed_blocks(monkeypatch):
    monkeypatch.setattr(checkpoint, "BLOCK_BYTES", 800)
    buffer = np.zeros((100, 10))  # 10 blocks

    def list_blocks():
        return {(path.name, path.stat().st_ino) for path in Path("a/checkpoint-blocks").iterdir()}

    with Run(Args(run_dir="a"), "toy") as run:
        run.save({"buffer": buffer[:95]})
        first_blocks, buffer[25:35] = list_blocks(), 1
        run.save({"buffer": buffer})
    assert (len(list_blocks()), len(list_blocks() - first_blocks)) == (10, 3)
    np.testing.assert_array_equal(load_run("a").checkpoint["buffer"], buffer)
    Path("a/checkpoint-blocks", min(list_blocks())[0]).write_bytes(b"\1" * 800)
    with pytest.raises(ValueError, match="checkpoint-blocks/, are missing or damaged"):
        load_run("a")


def test_slow_checkpoints_are_spaced_to_under_5_percent_of_the_time(monkeypatch):
    clock = {"now": 0.0, "saving": 0.0}

    def write_slowly(*_):
        clock.update(now=clock["now"] + 20, saving=clock["saving"] + 20)

    monkeypatch.setattr("resim_envs.runs.run.time", SimpleNamespace(monotonic=lambda: clock["now"]))
    monkeypatch.setattr("resim_envs.runs.run.write_checkpoint", write_slowly)
    train(Args(total_timesteps=10_000, quiet=True), lambda *_: clock.update(now=clock["now"] + 10))
    assert 0.03 < clock["saving"] / clock["now"] < 0.05


def test_a_resume_keeps_the_event_files_of_other_writers():
    train(Args(run_dir="a"))
    (path := Path("a/events.out.tfevents.1700000000.host.123.0")).write_bytes(b"mine")
    train(Args(resume="a", total_timesteps=200))
    assert path.read_bytes() == b"mine"


def test_an_open_tensorboard_shows_each_step_once_after_a_resume():
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    def on_epoch(run, epoch):
        run.args.checkpoint_seconds = 0 if epoch == 3 else 1000
        make_crash_callback(8)(run, epoch)

    with pytest.raises(FloatingPointError):
        train(Args(run_dir="a"), on_epoch)
    reader = EventAccumulator("a", tensor_size_guidance={"scalars": 0}).Reload()
    assert len(reader.Tensors("charts/epoch")) == 8
    train(Args(resume="a"))
    assert [event.step for event in reader.Reload().Tensors("charts/epoch")] == list(range(10, 101, 10))


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_the_lock_works_without_flock(monkeypatch, error_number):
    def fail_to_lock(*_):
        raise OSError(error_number, os.strerror(error_number))

    train(Args(run_dir="a"))
    monkeypatch.setattr("fcntl.flock", fail_to_lock)
    monkeypatch.setattr("resim_envs.runs.run_directory.LEASE_SECONDS", 0.3)
    with Run(Args(resume="a"), "toy"), pytest.raises(BlockingIOError, match="another process"):
        train(Args(resume="a"))
    assert len(read_rows(train(Args(resume="a", total_timesteps=200)).dir)) == 20


def test_track_without_the_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ImportError, match=r"pip install 'resim-envs\[wandb\]'"):
        train(Args(track=True))
    assert not list(Path("runs").iterdir())


def test_track_logs_to_an_offline_wandb_run(tmp_path):
    if importlib.util.find_spec("wandb") is None:
        pytest.skip("needs the wandb extra")
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    flags = ["--run-dir", "a", "--track", "--wandb-project-name", "my-project"]
    subprocess.run([sys.executable, toy_agent.__file__, *flags], env=os.environ | offline, check=True)
    (log,) = Path("a").glob("wandb/offline-run-*/*.wandb")
    for text in ("my-project", "charts/episodic_return", read_rows(Path("a"))[-1]["primary_return"]):
        assert text.encode() in log.read_bytes()
