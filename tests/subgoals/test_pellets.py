import numpy as np
import pytest

from resim_envs.subgoals import NO_PELLET, SubgoalSettings
from resim_envs.subgoals.pellets import Pellets, compute_pellet_values

ENV_INDICES = np.array([0])


def run_episode(pellets, *partitions):
    pellets.collected[0] = False
    rewards = [pellets.enter_partitions(ENV_INDICES, np.array([partition]))[1][0] for partition in partitions]
    pellets.end_episode(0)
    return rewards


def test_a_pellet_is_worth_the_scale_over_the_root_of_its_visits():
    assert compute_pellet_values([0, 1, 4, 100], scale=2).tolist() == [2, 2, 1, 0.2]


def test_a_pellet_pays_once_an_episode_and_less_with_every_visit():
    pellets = Pellets(1, SubgoalSettings(pellet_scale=0.5))
    for visits in range(6):
        assert run_episode(pellets, 3, 3) == pytest.approx([0.5 / max(1, visits) ** 0.5, 0])


def test_sub_envs_collect_separately_and_share_the_count():
    pellets = Pellets(3, SubgoalSettings())
    pellets.enter_partitions(ENV_INDICES, np.array([1]))
    collected, rewards = pellets.enter_partitions(np.arange(3), np.array([1, 1, 1]))
    assert (collected.tolist(), rewards.tolist(), pellets.visits[1]) == ([NO_PELLET, 1, 1], [0, 1, 1], 3)


def test_a_late_subgoal_on_a_frequent_path_is_soon_worth_as_little_as_an_old_one():
    pellets = Pellets(1, SubgoalSettings())
    for episode in range(1000):
        run_episode(pellets, *([0, 1] if episode >= 900 else [0]))
    assert pellets.visits[:2].tolist() == [1000, 100]
    assert pellets.values[:2] == pytest.approx([1000**-0.5, (1000 * (1 - 0.99**100)) ** -0.5])


@pytest.mark.parametrize(("pellet_input", "expected"), [("value", 0.5), ("binary", 1)])
def test_a_collected_pellet_shows_as_its_current_value_or_as_one(pellet_input, expected):
    pellets = Pellets(1, SubgoalSettings(pellet_input=pellet_input, max_subgoals=3))
    for _ in range(4):
        run_episode(pellets, 1)
    assert pellets.get_inputs().tolist() == [[0, expected, 0]]
