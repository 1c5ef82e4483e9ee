from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from runs.bandit_agent import Args, train
from runs.run_files import read_events

from resim_envs import ResimulationVectorEnv, make_vec
from resim_envs.runs import CurriculumPictures, Run, TrainingRun, plots
from resim_envs.runs.image_logging import PositionLog

BLUE, GREEN, ORANGE, PURPLE, YELLOW = (0, 114, 178), (0, 158, 115), (213, 94, 0), (68, 1, 84), (253, 231, 37)
CORNERS = np.array([[-1.0, -1], [-1, 1], [1, -1], [1, 1]])


def find_pixels(image, color):
    """Return the x and y of the pixels of a color above the legend, as fractions of the size from the top left."""
    y, x = (image[: int(0.9 * len(image))] == color).all(axis=-1).nonzero()
    return x / image.shape[1], y / len(image)


@pytest.fixture
def plot_calls(monkeypatch):
    """The arguments of each plot function's calls, which return an empty image."""
    calls = {}
    for name in ("positions", "goals", "success_by_goal", "swings"):

        def record_call(*arguments, name=name):
            calls.setdefault(name, []).append(arguments)
            return np.zeros((1, 1), np.uint8)

        monkeypatch.setattr(plots, f"plot_{name}", record_call)
    return calls


def test_a_chosen_goal_is_drawn_at_its_coordinates():
    x, y = find_pixels(plots.plot_goals(CORNERS, {"g": np.array([[0.9, 0.9]]), "$\\x$": np.empty((0, 2))}), BLUE)
    assert x.min() > 0.75 and y.max() < 0.25


def test_the_success_map_has_x_across_and_y_upward():
    image = plots.plot_success_by_goal(CORNERS, np.array([0.0, 1, 0, 0]))
    x, y = find_pixels(image, YELLOW)
    assert np.median(x) < 0.25 and np.median(y) < 0.3
    assert len(find_pixels(image, PURPLE)[0]) == pytest.approx(3 * len(x), rel=0.1)


def test_swings_start_in_their_own_sub_environment():
    advantages = np.zeros((10, 2))
    advantages[2:6, 0], advantages[6:, 0], advantages[5:, 1] = 2, -1, -2
    starts = {"s+": np.array([[2, 4]]), "s-": np.array([[5, 7]])}
    image = plots.plot_swings(advantages, np.zeros((10, 2), bool), [4, 7], starts)
    (green_x, green_y), (orange_x, orange_y) = find_pixels(image, GREEN), find_pixels(image, ORANGE)
    assert green_x.max() < 0.5 < orange_x.min() and green_y.max() < 0.5 < orange_y.min()


def test_a_restart_is_drawn_in_the_panel_of_its_period():
    visits = np.array([[step, step % 7, step % 5, 1] for step in range(100)], float)
    x, y = find_pixels(plots.plot_positions(visits, np.array([[60.0, 3, 2, 0]]), 100, ["x", "y"]), ORANGE)
    assert x.max() < 0.5 < y.min()


@pytest.mark.parametrize(
    ("env_id", "algo", "names"),
    [
        ("SparseReacher-exp2", "sg", {"positions", "goals", "success_by_goal", "swings"}),
        ("SparseReacher-exp2", "g", {"positions", "goals", "success_by_goal"}),
        ("SparseReacher-exp2", "none", {"positions", "success_by_goal"}),
        ("CartPole-v1", "s", {"positions", "swings"}),
        ("FrozenLake-v1", "none", set()),
    ],
)
def test_each_plot_appears_where_it_has_a_meaning(plot_calls, env_id, algo, names):
    with TrainingRun(Args(env_id=env_id, plots="always", total_timesteps=10**6), "bandit") as run:
        envs = ResimulationVectorEnv(run.task.make_vector_env(18, "SameStep"), algo, self_refresh=False)
        envs.action_space.seed(0)
        envs.reset(seed=0)
        run.register_state(envs=gym.vector.VectorWrapper(envs))
        for epoch in range(3):
            for _ in range(51):
                observations, *_, info = envs.step(envs.action_space.sample())
                run.record_step(observations, info)
            envs.update(np.random.default_rng(epoch).normal(size=(51, 18)))
            run.end_epoch(51 * 18)
        run.finish()
    assert {name: len(calls) for name, calls in plot_calls.items()} == dict.fromkeys(names, 1)
    for visits, restarts, _, labels in plot_calls.get("positions", ()):
        assert labels[0] == ("observation[0]" if env_id == "CartPole-v1" else "achieved_goal[0]")
        assert (len(visits), bool(len(restarts))) == (3 * 51 * 18, algo != "none")


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        ({"plots": "always"}, [80, 160, 240, 320, 400]),
        ({"plots": "auto", "max_action": 0.1}, [400]),
        ({"plots": "auto", "learning_rate": 1.0}, []),
        ({"plots": "never", "max_action": 0.1}, []),
    ],
)
def test_a_short_run_is_plotted_if_it_fails_or_on_request(plot_calls, tmp_path, monkeypatch, flags, steps):
    monkeypatch.setattr(TrainingRun, "PLOT_SECONDS", 1000)
    train(Args(run_dir=tmp_path, total_timesteps=400, **flags))
    assert [step for step, _ in read_events(tmp_path, "image").get("exploration/positions", [])] == steps


def test_plots_are_logged_at_growing_intervals_while_a_run_learns(plot_calls, monkeypatch):
    monkeypatch.setattr(Run, "seconds", property(lambda run: float(run.global_step // 10)))
    train(Args(total_timesteps=1000, plots="auto"))
    assert [last_step for _, _, last_step, _ in plot_calls["positions"]] == [100, 200, 300, 460, 700, 1000]


def test_a_stack_without_a_curriculum_is_rejected():
    with Run(Args(), agent="toy") as run, pytest.raises(TypeError, match="expected a Resim"):
        CurriculumPictures(run, make_vec("CartPole-v1", 2))


def test_positions_are_those_of_the_first_vector_that_steps_change(monkeypatch):
    drawn, box = [], gym.spaces.Box(0, 9, (2,))
    monkeypatch.setattr("resim_envs.runs.plots.plot_positions", lambda *arguments: drawn.extend(arguments))
    run = SimpleNamespace(global_step=0, log_image=lambda tag, image: None)
    log = PositionLog(run, gym.spaces.Dict(port=box, position=box), (0, 1))
    for step in range(3):
        log.add({"port": np.full((1, 2), 9.0), "position": np.full((1, 2), float(step))})
    log.log_plot()
    assert (drawn[0][:, 1].tolist(), drawn[3]) == ([1, 2], ["position[0]", "position[1]"])
