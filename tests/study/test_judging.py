"""What each run in a directory is judged by."""

import math

import numpy as np
import pandas as pd
import pytest

from resim_envs.study import load_results, report

REACHER = {"env_id": "SparseReacher-exp2"}
RISING = [0] * 5 + [30] * 5


@pytest.fixture
def load_runs(tmp_path):
    return lambda **options: load_results(tmp_path / "runs", **options).runs.set_index("run")


@pytest.mark.parametrize(
    ("total_timesteps", "returns", "expected"),
    [
        (9000, [20, 25, 26], 3000),  # The last 100 episodes can average 24 while the 120 of their epochs do not.
        (3000, [20, 25, 26], math.nan),
        (3500, [20, 25, 26], math.nan),
        (5000, [20, 25, 26, math.nan, math.nan], math.nan),
        (9000, [1, 2, 3], math.nan),
    ],
)
def test_a_format_1_run_reached_its_target_only_if_it_stopped_there(
    total_timesteps, returns, expected, write_run, load_runs
):
    write_run("a", returns, {"target_return": 24.0, "total_timesteps": total_timesteps}, primary_episodes=40)
    np.testing.assert_equal(load_runs()["steps_to_threshold"]["a"], expected)


def test_only_a_confirmed_target_counts(write_run, load_runs):
    flags = {"env_id": "CartPole-v1", "target_return": 475.0}
    columns = {"eval_return": [480, math.nan, 490], "eval_episodes": [100, 0, 100], "seconds": [1, 2, 3]}
    write_run(
        "confirmed", [9] * 3, flags, metrics={"solved": True, "solved_step": 3000, "solved_seconds": 3.5}, **columns
    )
    final_evaluation = {"eval_return": 65, "eval_episodes": 100, "eval_step": 3000}
    write_run("lucky", [500] * 3, flags, metrics={"solved": False, **final_evaluation}, **columns)
    names = ["solved", "steps_to_threshold", "seconds_to_threshold", "final_score"]
    np.testing.assert_equal(load_runs()[names].to_numpy(), [[1, 3000, 3.5, 490], [0, math.nan, math.nan, 65]])
    assert load_runs(budget=2000)["solved"].tolist() == [0, 0]
    assert load_runs(threshold=400)["steps_to_threshold"].tolist() == [1000, 1000]
    assert load_runs(score="primary_return")["solved"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("flags", "returns", "columns", "expected"),
    [
        (REACHER, RISING, {"primary_success": 0.0}, ["primary_return", 24, 1]),
        (REACHER, RISING, {"eval_return": 3.0}, ["eval_return", 24, 0]),
        (REACHER, RISING, {"eval_return": math.nan}, ["primary_return", 24, 1]),
        (REACHER | {"target_success": 0.5}, RISING, {"primary_success": 0.6}, ["primary_success", 0.5, 1]),
        ({"env_id": "MountainCar-v0"}, [-150] * 3, {"primary_success": 1.0}, ["primary_success", 0.9, 1]),
        ({"env_id": "FrozenLake-v1"}, [1] * 3, {"eval_return": 1.0, "eval_success": 1.0}, ["eval_success", 0.9, 1]),
        ({"env_id": "CartPole-v1"}, [65] * 3, {}, ["primary_return", 475, 0]),
        ({"env_id": "custom:Task"}, RISING, {}, ["primary_return", math.nan, math.nan]),
        (None, [0, 1, 1], {}, ["primary_return", 0.9, 1]),
        (None, [0, 0, 1], {"primary_episodes": 1}, ["primary_return", 0.9, 0]),
        (None, RISING, {}, ["primary_return", 24, 1]),
        (None, [-200, -100], {}, ["primary_return", math.nan, math.nan]),
    ],
)
def test_the_default_criterion_follows_from_the_run(flags, returns, columns, expected, write_run, load_runs):
    write_run("a", returns, flags, **columns)
    np.testing.assert_equal(load_runs().loc["a", ["metric", "threshold", "solved"]].tolist(), expected)


def test_a_run_that_never_reports_success_is_unsolved(write_run, load_runs):
    write_run("a", [0, 1], {"env_id": "custom:Task"}, primary_success=[math.nan, 1])
    write_run("b", [0, 0], {"env_id": "custom:Task"}, primary_success=math.nan)
    assert load_runs()[["solved", "tf", "final_score"]].to_numpy().tolist() == [[1, 0.5, 1], [0, 0, 0]]


def test_runs_without_a_threshold_are_compared_by_score(write_run, run_report, tmp_path, capsys):
    for name, score in {"slow/1": -200, "slow/2": -180, "fast/1": -100, "fast/2": -120}.items():
        write_run(name, [score])
    for source in (tmp_path / "runs", tmp_path / "runs.csv"):
        tables = run_report(source)
        assert "solve-rates" not in tables
        assert tables["comparisons"]["final_score"].tolist() == [-80]
        (tmp_path / "report/runs.csv").replace(tmp_path / "runs.csv")
    assert "give --threshold" in capsys.readouterr().out


@pytest.mark.parametrize("flags", [REACHER, None])
@pytest.mark.parametrize("other_returns", [[1], [30] * 50, [0, math.inf, 0], [-math.inf], [math.nan], ["high"]])
def test_another_run_changes_no_runs_measures(flags, other_returns, write_run, load_runs, run_report, tmp_path):
    write_run("a", RISING, flags)
    expected = load_runs().loc["a"]
    assert expected[["transitions", "solved", "tf"]].tolist() == [10_000, 1, 0.5]
    write_run("b", other_returns, flags)
    pd.testing.assert_series_equal(load_runs().loc["a"], expected)
    assert run_report(tmp_path / "runs")["runs"]["solved"][0] == 1


def test_an_infinite_return_is_named_and_never_solves(write_run, run_report, tmp_path, capsys):
    for name, returns in {"a": [0, math.inf, 1], "b": [30, -math.inf, 30], "c": [30, 30, -math.inf]}.items():
        write_run(name, returns, REACHER)
    assert run_report(tmp_path / "runs")["runs"][["solved", "failed"]].to_numpy().tolist() == [[0, 0], [1, 0], [0, 1]]
    assert capsys.readouterr().out.count("has an infinite primary_return") == 3


def test_factors_are_the_flags_that_differ(write_run, load_runs, run_report, tmp_path, capsys):
    write_run("a", RISING, REACHER | {"algo": "g", "gamma": 0.9, "width": 8, "clip": 1, "exp_name": "a", "seed": 1})
    write_run("b", RISING, REACHER | {"algo": "g", "gamma": 0.8, "width": 8, "clip": 1, "exp_name": "b", "seed": 1})
    write_run("c", RISING, REACHER | {"algo": "sg", "gamma": 0.9, "width": 16, "clip": 1, "exp_name": "c", "seed": 1})
    assert list(load_runs())[:5] == ["part", "task", "algo", "gamma", "seed"]
    assert run_report(tmp_path / "runs")["comparisons"]["against"].tolist() == ["algo=g", "gamma=0.9"]
    assert "differ only with the algo: width" in capsys.readouterr().out
    assert load_runs(where={"width": 16}).index.tolist() == ["c"]


def test_changes_of_code_and_libraries_are_never_pooled_silently(write_run, run_report, tmp_path, capsys):
    for seed, (digest, version) in enumerate([("aa", "2.8"), ("aa", "2.9"), ("bb", "2.9")]):
        provenance = {
            "source_hashes": {"strategy": digest},
            "versions": {"torch": version},
            "changed_on_resume": seed == 2,
        }
        write_run(f"run-{seed}", RISING, REACHER | {"seed": seed}, provenance=provenance)
    assert run_report(tmp_path / "runs")["solve-rates"]["runs"].tolist() == [2, 1]
    text = capsys.readouterr().out
    for expected in ("versions of strategy.py", "torch: 2.8 (1 runs), 2.9 (2 runs)", "during 1 runs, such as run-2"):
        assert expected in text
    assert run_report(tmp_path / "runs", "--factors", "task")["solve-rates"]["runs"].tolist() == [3]
    assert "pool runs that differ in: code" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("progress.csv", "", "contains no epochs"),
        ("progress.csv", "global_step,primary_return\n1,2\n3", "last line is truncated"),
        ("progress.csv", "global_step,primary_return\n1,2,5\n", "cannot be read"),
        ("progress.csv", "global_step,primary_retrun\n1,2\n", "did you mean 'primary_retrun'"),
        ("progress.csv", "global_step,primary_return\n1,high\n", "'high'"),
        ("progress.csv", "global_step,primary_return\n5,1\n3,1\n", "does not increase in row 2"),
        ("config.json", '{"format": 1, "ag', "is damaged"),
        ("config.json", '{"format": 99}', "has format 99"),
    ],
)
def test_a_damaged_run_is_named_and_blocks_no_other(
    file_name, content, message, write_run, run_report, get_error, tmp_path, capsys
):
    (write_run("a", RISING, REACHER) / file_name).write_text(content)
    assert message in get_error(report.main, tmp_path / "runs")
    write_run("b", RISING, REACHER)
    assert run_report(tmp_path / "runs")["solve-rates"]["runs"].sum() == 1
    assert message in capsys.readouterr().out
