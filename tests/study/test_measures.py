import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from resim_envs.study.statistics.measures import Criterion, Curve, compute_measures, compute_trailing_mean
from resim_envs.study.statistics.scoring import parse_scoring

CRITERION = Criterion("primary_return", 24, 0, 100, needs_full_window=False)


def make_curve(scores, episodes=None):
    episodes = np.ones(len(scores)) if episodes is None else np.array(episodes, float)
    steps = 100.0 * np.arange(1, len(scores) + 1)
    return Curve(steps, steps / 50, np.array(scores, float), episodes)


def test_measures_of_a_worked_example():
    actual = compute_measures(make_curve([0, 24, 0, 20, 30, 30, 30, 30, 30, 10]), 1000, CRITERION._replace(window=2))
    assert actual._asdict() == {
        "solved": True,
        "tf": 0.6,
        "first_hit": 200,
        "steps_to_threshold": 500,
        "seconds_to_threshold": 10,
        "final_score": 10,
    }


def test_solving_needs_both_a_peak_and_a_good_end():
    assert not compute_measures(make_curve([30] * 9 + [0]), 1000, CRITERION).solved
    assert not compute_measures(make_curve([23.9] * 10), 1000, CRITERION).solved


def test_the_floor_of_a_task_with_negative_returns():
    collapsed = make_curve([-120] * 9 + [-200])
    assert compute_measures(collapsed, 1000, CRITERION._replace(threshold=-150, floor=-math.inf)).solved
    assert not compute_measures(collapsed, 1000, CRITERION._replace(threshold=-150, floor=-200)).solved


def test_the_final_score_weighs_epochs_by_their_episodes():
    assert compute_measures(make_curve([0] * 18 + [10, -2], [1] * 19 + [3]), 2000, CRITERION).final_score == 1


def test_a_run_without_episodes_is_unsolved():
    actual = compute_measures(make_curve([]), 50, CRITERION)
    assert not actual.solved
    assert all(map(math.isnan, actual[1:]))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(-50, 50), st.integers(1, 9)), max_size=20), st.integers(1, 30))
def test_trailing_mean_equals_a_reference_loop(epochs, window):
    expected = []
    for end in range(1, len(epochs) + 1):
        returns = []
        for score, episodes in reversed(epochs[:end]):
            if len(returns) < window:
                returns += [score] * episodes
        expected.append(np.mean(returns))
    actual = compute_trailing_mean(
        make_curve([score for score, _ in epochs], [episodes for _, episodes in epochs]), window
    )
    np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_an_evaluation_counts_until_the_next_one():
    curve = Curve(*np.array([[100, 200, 800], [1, 2, 8], [30, 0, 30], [5, 15, 20]], float))
    actual = compute_measures(curve, 1000, Criterion("eval_return", 24, 0, 20, needs_full_window=True))
    assert actual == (1, (100 + 200) / 1000, 100, 800, 8, 30)


def test_one_successful_episode_is_not_a_success_rate():
    criterion = Criterion("primary_success", 0.9, 0, 5, needs_full_window=True)
    assert compute_measures(make_curve([0] * 9 + [1]), 1000, criterion).solved == 0
    assert compute_measures(make_curve([0] * 5 + [1] * 5), 1000, criterion).solved == 1


@pytest.mark.parametrize("setting", [{"threshold": math.nan}, {"floor": "0"}, {"window": 0}, {"treshold": 1}])
def test_bad_scoring(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        parse_scoring(setting)
