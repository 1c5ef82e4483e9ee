"""Greedy action selection that leaves cycles without reward."""

import torch
from torch import Tensor

LOOP_HISTORY_LENGTH = 128
VALUE_TOLERANCE = 1e-6


def select_loop_free_actions(values: Tensor, history: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    """Return the best action in each row of Q-`values`, discounted for its repetitions, and the new `history`.

    A greedy policy that returns to a state in a deterministic task repeats the same cycle forever. A cycle without
    reward is worth 0, so a positive value is multiplied by `gamma` for each time that the action was taken in the same
    state. `history` contains the values of the latest actions, which identify their states and actions. Pass zeros at
    the start of an episode and after a reward.
    """
    is_repetition = (values[:, :, None] - history[:, None]).abs() < VALUE_TOLERANCE * values[:, :, None]
    actions = (values * gamma ** is_repetition.sum(2)).argmax(1, keepdim=True)
    return actions[:, 0], torch.cat([values.gather(1, actions), history[:, :-1]], 1)
