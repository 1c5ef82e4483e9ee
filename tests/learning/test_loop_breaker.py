import pytest
import torch

from resim_envs.learning.loop_breaker import LOOP_HISTORY_LENGTH, select_loop_free_actions


def select_actions(rows, gamma=0.9):
    history, actions = torch.zeros(1, LOOP_HISTORY_LENGTH), []
    for values in rows:
        action, history = select_loop_free_actions(torch.tensor([values]), history, gamma)
        actions.append(action.item())
    return actions


def test_each_repetition_in_the_same_state_discounts_the_action_once():
    assert select_actions([[1.0, 0.75]] * 5) == [0, 0, 0, 1, 0]  # 0.9^3 < 0.75, and 0.9 * 0.75 < 0.9^3


def test_a_cycle_through_several_states_is_left_where_the_action_gap_is_smallest():
    assert select_actions([[1.0, 0.5], [0.8, 0.7]] * 3) == [0, 0, 0, 0, 0, 1]


@pytest.mark.parametrize(
    ("rows", "gamma"),
    [
        ([[1.0 + step / 1000, 0.99] for step in range(20)], 0.9),
        ([[-1.0, -1.01]] * 20, 0.9),
        ([[1.0, 0.99]] * 20, 1.0),
    ],
)
def test_actions_stay_greedy_in_new_states_for_negative_values_and_with_a_gamma_of_1(rows, gamma):
    assert select_actions(rows, gamma) == [0] * 20
