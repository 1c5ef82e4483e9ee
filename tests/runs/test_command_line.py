import enum
import json
import pickle
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from runs.run_files import read_files
from runs.toy_agent import PRESETS, Args, main, train

from resim_envs.runs import exit_on_error, load_run, parse_args, require_within, resolve_args


def parse_flags(*argv, defaults_for=None):
    return parse_args(Args, PRESETS, defaults_for, [str(word) for word in argv])


@pytest.fixture
def finished_run(tmp_path):
    return train(parse_flags("--run-dir", tmp_path / "run", "--preset", "slow", "--seed", 7, "--sizes", 3, 4, 5)).dir


def test_a_typed_flag_beats_the_environment_which_beats_the_preset():
    assert (parse_flags().rate, parse_flags().seed) == (1.0, 1)
    args = parse_flags("--preset", "slow", "--rate", 1.0)
    assert (type(args), args.rate, args.width) == (Args, 1.0, 8)
    args = parse_flags("--preset", "slow", "--width", 2, defaults_for=lambda args: {"width": 5, "rate": args.rate * 2})
    assert (args.rate, args.width) == (0.02, 2)


def test_flags_are_checked_against_each_other_only_with_the_preset_in():
    @dataclass
    class Checked(Args):
        depth: int = 1

        def __post_init__(self):
            if self.depth > self.width:
                raise ValueError("too deep")

    assert parse_args(Checked, PRESETS, argv=["--preset", "slow", "--depth", "6"]).depth == 6
    with pytest.raises(ValueError, match="too deep"):
        parse_args(Checked, PRESETS, argv=["--depth", "6"])


def test_the_last_of_repeated_flags_wins_as_cleanrl_s_launcher_needs():
    args = parse_flags("--env_id", "A", "--seed", 1, "--env-id", "B", "--seed", 2)
    assert (args.env_id, args.seed) == ("B", 2)


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["--sed", "2"], "perhaps you meant --seed"),
        (["--seed", "x"], "'x'"),
        (["--seed"], "--seed"),
        (["--seed", "-1"], "--seed is -1"),
        (["--seed", "9" * 30], "from 0 to 4294967295"),
        (["--preset", "slwo"], "'slow'"),
        (["--rate", "nan"], "--rate is nan"),
        (["--run-dir", ""], "--run-dir is empty"),
        (["--resume", ""], "--resume is empty"),
        (["--resume", "nowhere"], "does not exist"),
        (["--checkpoint-seconds", "-1"], "--checkpoint-seconds is -1"),
    ],
)
def test_a_bad_command_line_gives_one_line_and_no_files(argv, cause, capsys, tmp_path):
    with pytest.raises(SystemExit, match="1"):
        main(argv)
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not list(tmp_path.iterdir())


def test_help_explains_the_shared_flags(capsys):
    with pytest.raises(SystemExit, match="0"):
        parse_flags("--help")
    assert "seed of every random number generator" in capsys.readouterr().out


def test_resume_takes_every_flag_from_the_run_even_after_a_move(finished_run):
    moved = finished_run.rename(finished_run.with_name("moved"))
    args = parse_flags(
        "--resume", moved, "--total-timesteps", 200, "--seed", 7, defaults_for=lambda args: {"rate": 9.0}
    )
    assert args == Args(
        resume=str(moved), preset="slow", rate=0.01, width=8, seed=7, sizes=(3, 4, 5), total_timesteps=200
    )


@pytest.mark.parametrize("change", [("--seed", 1), ("--env-id", "Other"), ("--preset", "fast"), ("--rate", 1.0)])
def test_resume_rejects_flags_that_would_make_it_another_run(finished_run, change):
    with pytest.raises(ValueError, match=f"cannot resume with {change[0]}"):
        parse_flags("--resume", finished_run, *change)


@pytest.mark.parametrize("more", [[], ["--total-timesteps", "50"]])
def test_resuming_a_finished_run_changes_nothing(finished_run, more, capsys):
    before = read_files(finished_run)
    main(["--resume", str(finished_run), *more])
    assert "is finished" in capsys.readouterr().out
    assert read_files(finished_run) == before


@pytest.mark.parametrize(
    ("edit", "cause"),
    [({"seed": "7"}, "impossible value"), ({"sizes": [1.5]}, "impossible value"), ({"colour": 1}, "agent lacks")],
)
def test_impossible_saved_flags_are_named(finished_run, edit, cause):
    config = json.loads((finished_run / "config.json").read_text())
    config["args"] |= edit
    (finished_run / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=cause):
        parse_flags("--resume", finished_run)


def test_python_keywords_resolve_as_flags_do():
    expected = parse_flags("--preset", "slow", "--width", 2, "--total-timesteps", 300, "--run-dir", "a", "--sizes", 3)
    args = Args(preset="slow", width=np.int64(2), total_timesteps=3e2, run_dir=Path("a"), sizes=[np.int8(3)])
    resolved = resolve_args(args, PRESETS)
    assert (resolved, resolved.rate, type(resolved.total_timesteps)) == (expected, 0.01, int)
    assert resolve_args(resolved, PRESETS, lambda args: {"rate": 5.0}) == expected


def test_fields_stay_explicit_through_copies_and_assignments():
    assigned = Args(preset="slow")
    assigned.width = 2
    explicit = Args(preset="slow", width=2)
    for args in (assigned, replace(Args(width=2), preset="slow"), pickle.loads(pickle.dumps(explicit))):
        assert (resolve_args(args, PRESETS).width, resolve_args(args, PRESETS).rate) == (2, 0.01)
    assert resolve_args(replace(Args(), preset="slow"), PRESETS).width == 8


@pytest.mark.parametrize("keywords", [{"width": 2.5}, {"width": float("inf")}, {"rate": "1"}, {"preset": "slwo"}])
def test_a_value_that_could_not_be_resumed_is_rejected_at_once(keywords):
    with pytest.raises(ValueError, match=f"--{next(iter(keywords))} the impossible value"):
        resolve_args(Args(**keywords), PRESETS)


class Mode(enum.Enum):
    LOW, HIGH = 1, 2


@dataclass
class ExtendedArgs(Args):
    mode: Mode = Mode.LOW

    def validate(self):
        if self.mode is Mode.LOW:
            self.reject_flags("rate", "with --mode LOW")


def test_an_enum_flag_survives_a_resume():
    train(parse_args(ExtendedArgs, argv=["--mode", "HIGH", "--run-dir", "a"]))
    assert parse_args(ExtendedArgs, argv=["--resume", "a", "--total-timesteps", "200"]).mode is Mode.HIGH


def test_a_flag_without_effect_is_rejected_unless_a_preset_gave_it():
    assert parse_args(ExtendedArgs, PRESETS, argv=["--preset", "slow"]).rate == 0.01
    with pytest.raises(ValueError, match="--rate has no effect with --mode LOW"):
        parse_args(ExtendedArgs, PRESETS, argv=["--rate", "0.01"])


@pytest.mark.parametrize(
    ("function", "has_traceback"),
    [
        (lambda: int("a bug"), True),
        (lambda: np.stack([]), True),
        (lambda: require_within(Args(), "a bug", 1, "seed"), True),
        (lambda: require_within(Args(), 5, 6, "seed"), False),
        (lambda: load_run("nowhere"), False),
    ],
)
def test_the_user_s_bugs_print_a_traceback_and_the_package_s_messages_one_line(function, has_traceback, capsys):
    with pytest.raises(SystemExit, match="1"), exit_on_error():
        function()
    lines = capsys.readouterr().err.splitlines()
    assert ("<lambda>" in "".join(lines), len(lines) > 1) == (has_traceback, has_traceback)


def test_bugs_keep_their_traceback_and_so_does_anything_on_request(monkeypatch):
    with pytest.raises(KeyError), exit_on_error():
        raise KeyError("a bug")
    monkeypatch.setenv("RESIM_TRACEBACK", "1")
    with pytest.raises(ValueError, match="bad input"), exit_on_error():
        raise ValueError("bad input")
