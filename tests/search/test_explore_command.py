import io
import json
import os
import signal

import imageio.v2
import numpy as np
import pytest
from PIL import Image

from resim_envs import Trajectory, cli
from resim_envs.coverage_plot import plot_coverage
from resim_envs.explore_command import main
from resim_envs.search import Search, load_demonstrations, run_search
from resim_envs.tasks import Task

MAZE, ROOM = "search.sparse_tasks:make_lever_maze", "search.sparse_tasks:make_lever_room"


def explore(directory, *flags, env_id=MAZE):
    return main(["--env-id", env_id, "--out", str(directory), "--quiet", *flags])


def read_result(directory):
    return json.loads((directory / "result.json").read_text())


def test_writes_demonstrations_a_plot_and_a_video_longer_than_the_time_limit(tmp_path, capsys):
    kwargs = '{"view": "image", "max_episode_steps": 30}'
    env_id = "search.sparse_tasks:LeverMaze"
    assert cli.main(["explore", "--env-id", env_id, "--env-kwargs", kwargs, "--out", str(tmp_path)]) == 0
    output = capsys.readouterr()
    assert "Found the first success" in output.out and "where the time limit allows 30" in output.out
    assert "steps/s" in output.err
    (trajectory,) = load_demonstrations(tmp_path, Task(env_id, kwargs)).trajectories
    assert read_result(tmp_path)["trajectories"] == [
        {"file": "trajectory-00.resim", "return": 1.0, "length": len(trajectory), "success": True}
    ]
    with imageio.v2.get_reader(tmp_path / "best.mp4") as reader:
        frames = list(reader.iter_data())
    assert len(frames) == len(trajectory) + 1
    assert np.abs(frames[-1].astype(int) - trajectory.observations[-1]).mean() < 8
    with Image.open(tmp_path / "coverage.png") as image:
        assert np.array(image).std() > 20


def test_reports_coverage_when_it_finds_nothing_and_resumes_exactly(tmp_path, capsys):
    explore(tmp_path / "resumed", "--total-timesteps", "1000", "--no-video")
    output = capsys.readouterr().out
    assert "Found no reward in 1,000 steps" in output and "observation[3] was always 0" in output
    assert "--cell-fn" in output and "--total-timesteps 4000" in output
    assert read_result(tmp_path / "resumed")["trajectories"] == []
    with pytest.raises(ValueError, match="cannot resume with --seed 2: the search has 1"):
        main(["--resume", str(tmp_path / "resumed"), "--seed", "2"])
    main(["--resume", str(tmp_path / "resumed"), "--total-timesteps", "9000"])
    explore(tmp_path / "reference", "--total-timesteps", "9000", "--no-video")
    assert read_result(tmp_path / "resumed") == read_result(tmp_path / "reference")
    actual, expected = (Trajectory.load(tmp_path / name / "trajectory-00.resim") for name in ("resumed", "reference"))
    np.testing.assert_array_equal(actual.actions, expected.actions)


def test_signal_saves_a_checkpoint(tmp_path, monkeypatch, capsys):
    run = Search.run
    monkeypatch.setattr(Search, "run", lambda *args: os.kill(os.getpid(), signal.SIGTERM) or run(*args))
    assert explore(tmp_path, env_id=ROOM) == 128 + signal.SIGTERM
    assert "--resume" in capsys.readouterr().out
    step_count = read_result(tmp_path)["steps"]
    main(["--resume", str(tmp_path)])
    assert read_result(tmp_path)["steps"] == step_count + 32 * 8


def test_cell_fn_and_target_return(tmp_path):
    flags = "--env-kwargs", '{"max_episode_steps": 60}', "--target-return", "2", "--num-envs", "2"
    explore(tmp_path, *flags, "--cell-fn", "numpy:ravel", env_id="search.sparse_tasks:CoinCorridor")
    result = read_result(tmp_path)
    assert result["cells"] == "custom" and result["trajectories"][0]["return"] >= 2 and result["steps"] < 5000


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--num-envs", "0"], "--num-envs is 0"),
        (["--total-timesteps", "10"], "--total-timesteps is 10"),
        (["--cell-fn", "numpy"], "module:name"),
        (["--cell-fn", "builtins:set"], "cell_fn must return"),
        (["--env-kwargs", "{"], "--env-kwargs must be a JSON object"),
    ],
)
def test_bad_flag_creates_no_directory(tmp_path, flags, message):
    with pytest.raises((ValueError, TypeError), match=message):
        explore(tmp_path / "out", *flags)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("view", ["discrete", "dict", "grid", "float_image", "padded_image"])
def test_coverage_plot_of_any_observation_is_not_blank(view):
    envs = Task(MAZE, {"view": view}).make_vector_env(8)
    png = plot_coverage(run_search(envs, 400).get_coverage(), envs.single_observation_space, "$x^$")
    assert np.array(Image.open(io.BytesIO(png)).convert("L")).std() > 10


def test_existing_results_are_never_overwritten(tmp_path):
    (tmp_path / "trajectory-03.resim").write_text("mine")
    with pytest.raises(FileExistsError, match=r"trajectory-03\.resim exists; give another --out"):
        explore(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["trajectory-03.resim"]


def test_a_task_without_a_success_criterion_is_not_searched_to_the_end_for_the_same_goal(tmp_path):
    explore(tmp_path, "--no-video", env_id="search.sparse_tasks:CombinationLock")
    result = read_result(tmp_path)
    assert [each["return"] for each in result["trajectories"]] == [1.0] * 20 and result["steps"] < 100_000
