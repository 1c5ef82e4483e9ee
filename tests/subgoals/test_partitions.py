import gymnasium as gym
import numpy as np
import pytest
import torch

from resim_envs.subgoals import NO_PELLET, PelletTracker, Subgoals, SubgoalSettings, decision_table

ENV_INDICES = np.array([0])


def make_line_subgoals(**options):
    """Return subgoals for one walker on a line, with a frozen effort model whose distance is (s - x)^2."""
    options = {"subgoals_start": 0, "check_frequency": 1, "ending_margin": 0, "review_period": 1} | options
    subgoals = Subgoals(gym.spaces.Box(-99, 99, (1,)), gym.spaces.Discrete(2), 1, SubgoalSettings(**options))
    subgoals.learner, model = None, subgoals.model
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
        for layer in (model.encoder.linear, model.hidden):
            layer.weight[0, 0], layer.bias[0] = 1, 200
        model.output.weight[0, 0] = 1
    return subgoals


def run_episode(subgoals, *positions, start=0):
    """Run one episode through the positions. Return each step's pellet and its value."""
    subgoals.begin(ENV_INDICES, np.float32([[start]]), lambda env_index: start)
    steps = [
        subgoals.advance(
            ENV_INDICES,
            np.float32([[position]]),
            ENV_INDICES,
            np.array([age == len(positions)]),
            lambda _, at=position: at,
        )
        for age, position in enumerate(positions, 1)
    ]
    return [(pellet[0], rewards[0]) for pellet, rewards in steps]


def list_positions(subgoals):
    return [frame.item() for frame in subgoals.partitions.frames]


def test_the_schedule_adds_the_farthest_state_after_growing_periods():
    subgoals = make_line_subgoals(schedule_period=4, schedule_growth=1.5)
    run_episode(subgoals, 1, 9, 3, 2, *[8, 4, 10, 1, -2, 0], *[3] * 8, 20, 0)
    assert list_positions(subgoals) == subgoals.partitions.snapshots == [0, 9, 4, 20]
    decisions = np.array([decision[:4] for decision in subgoals.partitions.decisions])
    assert decisions == pytest.approx(np.array([(4, 1, 0, 81), (10, 2, 0, 16), (19, 3, 1, 121)]))


def test_nothing_is_admitted_before_the_search_starts():
    subgoals = make_line_subgoals(subgoals_start=3, schedule_period=2)
    assert subgoals.wants_random_actions
    run_episode(subgoals, 50, 40, 1, 2, 3)
    assert list_positions(subgoals) == [0, 3]
    assert not subgoals.wants_random_actions


def test_an_episodes_last_steps_yield_no_candidate():
    subgoals = make_line_subgoals(schedule_period=8, ending_margin=2)
    run_episode(subgoals, 1, 5, 50, 60)
    run_episode(subgoals, 2, 3, 70, 80)
    assert list_positions(subgoals) == [0, 5]


def test_the_starting_partition_pays_nothing_and_the_others_once():
    subgoals = make_line_subgoals()
    run_episode(subgoals, 0)
    subgoals.partitions.add(np.float32([10]), None)
    assert run_episode(subgoals, 1, 8, 1, 9) == [(NO_PELLET, 0), (1, 1), (NO_PELLET, 0), (NO_PELLET, 0)]
    assert run_episode(subgoals, 9, 1, start=9) == [(NO_PELLET, 0), (0, pytest.approx(2**-0.5))]


def test_the_partition_is_looked_up_every_fourth_step():
    subgoals = make_line_subgoals(check_frequency=4)
    run_episode(subgoals, 0, 0, 0, 0)
    subgoals.partitions.add(np.float32([10]), None)
    assert [pellet for pellet, _ in run_episode(subgoals, 9, 9, 9, 9)] == [NO_PELLET, NO_PELLET, NO_PELLET, 1]


def test_the_distance_rule_admits_an_outlier_only():
    subgoals = make_line_subgoals(admission="distance", review_period=30)
    run_episode(subgoals, *[1, 2, 3] * 10)
    run_episode(subgoals, *[1, 2] * 14, 9, 1)
    assert list_positions(subgoals) == [0, 9]
    table = decision_table(subgoals.partitions.decisions)
    assert "| 30 | rejected | 0 | 9 | tail probability 0.095 is not below 0.01 |" in table
    assert "| 60 | admitted as subgoal 1 | 0 | 81 | tail probability" in table


@pytest.mark.parametrize(("later", "expected"), [(1, [0, 8]), (7, [0])])
def test_the_visit_rate_rule_retains_its_candidate_and_admits_it_if_it_is_off_the_path(later, expected):
    subgoals = make_line_subgoals(admission="visit-rate", relative_visit_rate=True)
    run_episode(subgoals, 8, 0)
    while not subgoals.partitions.decisions:
        run_episode(subgoals, later, -20)
    assert list_positions(subgoals) == expected
    assert f"visited in {5 * (later == 7)} of 5 episodes" in subgoals.partitions.decisions[0].reason


@pytest.mark.parametrize("rule", ["visit-rate", "combined"])
def test_a_state_seen_once_during_a_trial_is_the_next_candidate(rule):
    subgoals = make_line_subgoals(admission=rule)
    run_episode(subgoals, 40, 0)
    run_episode(subgoals, 1, 2, 45, -20, 1)  # 45 is farther from 0 than -20, but near the candidate
    while len(subgoals.partitions.decisions) < 2:
        run_episode(subgoals, *[1, 2, 3] * 5)
    assert list_positions(subgoals) == [0, 40, -20]


def test_a_farther_state_during_a_trial_does_not_make_the_candidates_distance_insignificant():
    subgoals = make_line_subgoals(admission="combined")
    run_episode(subgoals, 10, 0)
    run_episode(subgoals, *[1, 2] * 10, -90, 1)
    assert list_positions(subgoals) == [0, 10]


@pytest.mark.parametrize(("effort_steps", "expected"), [(10**6, [0, 9]), (1, [0])])
def test_a_rejection_renews_the_distance_statistics_until_the_effort_model_is_frozen(effort_steps, expected):
    subgoals = make_line_subgoals(admission="distance", review_period=30, effort_steps=effort_steps)
    run_episode(subgoals, *[10, 20, 30] * 10)
    run_episode(subgoals, *[1, 2] * 14, 9, 1)
    assert list_positions(subgoals) == expected


def test_candidates_are_remeasured_when_the_effort_model_changes():
    subgoals = make_line_subgoals(schedule_period=4)
    run_episode(subgoals, 5, 0)
    with torch.no_grad():
        subgoals.model.output.weight /= 10
    subgoals.partitions.refresh_distances()
    run_episode(subgoals, 6, 0)
    assert list_positions(subgoals) == [0, 6]


def test_an_episode_that_a_reset_interrupts_counts_as_truncated():
    subgoals = make_line_subgoals()
    run_episode(subgoals, 0)
    subgoals.begin(ENV_INDICES, np.float32([[0]]), lambda _: None)
    subgoals.advance(ENV_INDICES, np.float32([[0]]), ENV_INDICES, np.array([False]), lambda _: None)
    assert subgoals.pellets.episodes == 1
    subgoals.begin(ENV_INDICES, np.float32([[0]]), lambda _: None)
    assert subgoals.pellets.episodes == 2


def test_the_tracker_gives_the_pellet_input_of_training_and_clears_it_at_age_0():
    subgoals = make_line_subgoals(check_frequency=2, max_subgoals=4, pellet_input="binary")
    run_episode(subgoals, 0, 0)
    for position in (10, 20):
        subgoals.partitions.add(np.float32([position]), None)
    tracker, collected, inputs = PelletTracker(subgoals), torch.zeros(1, 4), []
    for age, position in [(0, 0), (1, 19), (2, 9), (3, 0), (4, 0), (0, 20)]:
        pellets, collected = tracker(torch.tensor([[float(position)]]), torch.tensor([age]), collected)
        inputs.append(pellets[0].tolist())
    run_episode(subgoals, 19, 9, 0, 0)
    assert inputs[4] == subgoals.pellets.get_inputs()[0].tolist() == [1, 1, 0, 0]
    assert inputs[5] == [0, 0, 1, 0]


def test_several_candidates_lie_near_different_subgoals():
    subgoals = make_line_subgoals(candidates=2, schedule_period=5)
    run_episode(subgoals, 0)
    subgoals.partitions.add(np.float32([50]), None)
    run_episode(subgoals, -9, -8, 53, 0)
    assert list_positions(subgoals) == [0, 50, -9, 53]


def test_a_subgoal_is_never_added_twice():
    subgoals = make_line_subgoals(schedule_period=1, schedule_growth=1)
    run_episode(subgoals, *[0.1, 0.7, 33.3] * 5)
    assert list_positions(subgoals) == pytest.approx([0, 0.1, 0.7, 33.3])


def test_at_the_limit_it_warns_and_continues():
    subgoals = make_line_subgoals(max_subgoals=3, schedule_period=1, schedule_growth=1)
    with pytest.warns(UserWarning, match="limit of 3 subgoals") as caught:
        run_episode(subgoals, 10, 20, 30, 40, 50)
    assert (list_positions(subgoals), len(caught)) == ([0, 10, 20], 1)
    assert "limit of 3 subgoals" in subgoals.partitions.decisions[-1].reason
    assert [pellet for pellet, _ in run_episode(subgoals, 11, 50)] == [1, 2]
