import dataclasses
import importlib
import json
import math
import re
import shutil
import subprocess
import sys

import pytest

from resim_envs.cli import COMMANDS, main


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("run")
    assert main(["train", "--algo", "sg", "--total-timesteps", "2000", "--run-dir", str(run_dir), "--quiet"]) == 0
    return run_dir


def test_help_lists_the_commands_without_importing_anything_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "resim_envs.cli", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in result.stdout for name in COMMANDS)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "resim_envs.runs" in imported
    assert not imported & {"torch", "numba", "mujoco", "matplotlib", "pandas", "scipy", "tensorboard"}


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_its_own_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"usage: resim {command}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ([], "required"),
        (["trian"], "'train'"),
        (["eval"], "required"),
        (["eval", "nowhere"], "does not exist"),
        (["eval", "."], "has no config.json"),
        (["eval", "RUN", "--episodes", "0"], "episodes is 0"),
        (["eval", "RUN", "--episodes", "many"], "'many'"),
        (["eval", "RUN", "--max-steps", "0"], "max_steps is 0"),
        (["export", "RUN", "--out", "policy.txt"], "ends in .pt2"),
        (["train", "--algo", "gs"], "gs"),
        (["train", "--env-id", "SparseReacher-exp3"], "SparseReacher-exp3"),
        (["train", "--total-timesteps", "-5"], "total"),
        (["train", "--run-dir", "RUN"], "already contains a run"),
        (["train", "--resume", "RUN", "--algo", "g"], "cannot resume with --algo g"),
        (["train-eep", "--resume", "RUN"], "another agent"),
    ],
)
def test_bad_input_gives_one_line(argv, cause, trained_run, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="1"):
        main([str(trained_run) if word == "RUN" else word for word in argv])
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not list(tmp_path.glob("runs/*"))


def test_the_status_of_a_study_command_is_passed_on(capsys):
    assert main(["sweep", "no-such-study"]) == 2
    assert "no-such-study" in capsys.readouterr().err


def test_eval_gives_the_metrics_of_the_python_interface(trained_run, capsys):
    from resim_agents.ppo_icm_resim import load_policy, make_eval_env

    from resim_envs.runs import evaluate, load_run

    expected = evaluate(load_policy(trained_run), lambda: make_eval_env(load_run(trained_run).args), episodes=4)
    main(["eval", str(trained_run), "--episodes", "4", "--json"])
    metrics = json.loads(capsys.readouterr().out)
    assert (metrics["return"], metrics["success"]) == pytest.approx((expected.mean_return, expected.success_rate), 1e-4)
    assert (metrics["return_low"], metrics["return_high"]) == pytest.approx(expected.return_interval, 1e-3)


def test_eval_says_when_the_step_cap_truncated_episodes(trained_run, capsys):
    main(["eval", str(trained_run), "--episodes", "3", "--max-steps", "7"])
    assert "3 of them truncated at the cap of 7 steps" in capsys.readouterr().out


def test_eval_accepts_a_run_of_an_older_release_of_a_shipped_agent(trained_run, tmp_path, capsys):
    config_path = shutil.copytree(trained_run, tmp_path / "run") / "config.json"
    config = json.loads(config_path.read_text())
    config["provenance"]["agent_hash"] = "0" * 64
    config_path.write_text(json.dumps(config))
    assert main(["eval", str(config_path.parent)]) == 0
    assert "differs from the file that trained" in capsys.readouterr().err


def test_eval_films_the_policy(trained_run, capsys):
    import imageio_ffmpeg

    main(["eval", str(trained_run), "--episodes", "1", "--video"])
    assert "over 1 episode" in capsys.readouterr().out
    assert imageio_ffmpeg.count_frames_and_secs(trained_run / "videos" / "eval.mp4")[0] == 51


def test_eval_never_imports_an_agent_that_a_file_names(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps({"format": 1, "agent": "this", "args": {}}))
    with pytest.raises(SystemExit, match="1"):
        main(["eval", str(tmp_path)])
    assert "resim knows only ppo_icm_resim" in capsys.readouterr().err
    assert "this" not in sys.modules


@pytest.mark.parametrize("command", ["train", "train-eep"])
def test_every_numeric_flag_rejects_negative_and_huge_values(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cls = importlib.import_module(COMMANDS[command][0]).Args
    fields = [
        field for field in dataclasses.fields(cls) if re.fullmatch(r"(int|float)( \| None)?", get_type_name(field))
    ]
    assert len(fields) > 25
    accepted_names = set()
    for field in fields:
        for value in (-99, 10**30, *[math.nan, math.inf] * ("float" in get_type_name(field))):
            try:
                cls(**{field.name: value}).validate()
                flag = f"--{field.name.replace('_', '-')}={value}"
                main([command, "--env-id", "CartPole-v1", "--total-timesteps", "100", flag])
                accepted_names.add(field.name)
            except ValueError as error:
                assert any(word in str(error) for word in field.name.split("_"))
            except SystemExit as stop:
                assert stop.code == 1
    assert accepted_names == {"target_return", "checkpoint_seconds"}


def get_type_name(field):
    return getattr(field.type, "__name__", str(field.type))
