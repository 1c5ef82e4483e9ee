import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from resim_envs.runs import RecentEpisodes


@settings(max_examples=30, derandomize=True)
@given(st.lists(st.lists(st.integers(-9, 9), max_size=8), min_size=1, max_size=6).filter(any))
def test_the_window_contains_the_last_episodes_across_saving(batches):
    recent = RecentEpisodes(5)
    for batch in batches:
        recent.add(batch, [value > 0 for value in batch])
        recent, state = RecentEpisodes(5), recent.state_dict()
        recent.load_state_dict(state)
    last = np.concatenate(batches)[-5:]
    assert (recent.mean_return, recent.success_rate, recent.full) == (last.mean(), (last > 0).mean(), len(last) == 5)


def test_targets_need_a_full_window_and_all_must_be_met():
    recent = RecentEpisodes(2)
    assert math.isnan(recent.mean_return)
    recent.add([30], [True])
    assert not recent.reached(24)
    recent.add([18], [False])
    assert recent.reached(24) and recent.reached(None, 0.5) and recent.reached(24, 0.5)
    assert not (recent.reached() or recent.reached(24.1) or recent.reached(24, 0.6))
    assert str(recent) == "return 24.00 and success 50% over the last 2 primary episodes"


def test_unequal_lengths_are_rejected():
    with pytest.raises(ValueError, match="2 returns and 1 successes"):
        RecentEpisodes().add([1, 2], [True])
