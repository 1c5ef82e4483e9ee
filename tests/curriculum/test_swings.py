import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from resim_envs.curriculum import find_swings, scale_advantages


def find_episode_swings(values, lengths, carry=None):
    """Return the swings of one sub-environment's consecutive episodes of the given `lengths`."""
    values, bounds = np.array(values, float)[:, None], np.cumsum([0, *lengths])
    rows = np.arange(len(values))[:, None]
    return find_swings(values, np.isin(rows, bounds), np.isin(rows + 1, bounds), carry)


def list_segments(swings):
    return list(zip(swings.area, swings.row, swings.length, strict=True))


def test_the_greatest_area_wins_not_the_highest_peak_or_the_longest_segment():
    values = [2.5, -1, 1, 1, 1, -0.5, -2, 0.1, 0.1, 0.1, 0.1]
    assert list_segments(find_episode_swings(values, [11])) == [(3, 2, 3)]
    assert list_segments(find_episode_swings(np.negative(values), [11])) == [(2.5, 5, 2)]


def test_a_segment_stops_at_an_episodes_end():
    assert list_segments(find_episode_swings([-1, 1, 1, 2, -1, -1], [3, 3])) == [(2, 1, 2), (2, 3, 1)]


def test_episodes_without_the_sign_and_unfinished_ones_give_nothing():
    assert list_segments(find_episode_swings([-1, 0, 3, 3], [2, 5])) == []


def test_an_interrupted_episode_is_dropped():
    begins, ends = np.array([[1], [0], [1], [0]], bool), np.array([[0], [0], [0], [1]], bool)
    assert list_segments(find_swings(np.array([[3.0], [3], [1], [-1]]), begins, ends)) == [(1, 2, 1)]


@settings(deadline=None, derandomize=True)
@given(st.lists(st.integers(-3, 3), min_size=2, max_size=20), st.data())
def test_find_swings_matches_a_reference_search_also_across_a_carry(values, data):
    runs = [list(run) for positive, run in itertools.groupby(values, lambda value: value > 0) if positive]
    expected = [(sum(best), len(best)) for best in [max(runs, key=sum, default=[])] if best]
    unsplit = find_episode_swings(values, [len(values)])
    assert list(zip(unsplit.area, unsplit.length, strict=True)) == expected
    split = data.draw(st.integers(1, len(values) - 1))
    before, rest = find_episode_swings(values[:split], [len(values)]), np.array(values[split:], float)[:, None]
    carry, no_begins = before.carry.copy(), np.zeros(rest.shape, bool)
    after = find_swings(rest, no_begins, np.arange(len(rest))[:, None] == len(rest) - 1, before.carry)
    assert list(zip(after.area, after.length, strict=True)) == expected
    assert [row + split if row >= 0 else before.carry_rows[-1 - row, 0] for row in after.row] == list(unsplit.row)
    np.testing.assert_array_equal(before.carry, carry)


def test_scaling_clips_and_does_not_center():
    values = np.array([[1.0] * 30 + [2.0] * 30 + [40.0, 1e9]])
    is_transition = values < 1e9
    expected = np.minimum(values / values[is_transition].std(), 3) * is_transition
    np.testing.assert_allclose(scale_advantages(values, is_transition), expected)


@pytest.mark.parametrize("value", [0.0, -0.1])
def test_equal_values_keep_their_sign(value):
    np.testing.assert_allclose(scale_advantages(np.full((3, 2), value), np.ones((3, 2), bool)), np.sign(value))
