"""S+ and S-: restart where a swing event began (algorithm 2 of Scholte's thesis)."""

from __future__ import annotations

import numpy as np

from resim_envs.curriculum.history import History
from resim_envs.curriculum.strategies.segments import SegmentStrategy
from resim_envs.curriculum.swings import Swings, find_swings, scale_advantages


class SwingEvents(SegmentStrategy):
    """Restarts where primary and G episodes began their greatest positive (`sign` 1) or negative (-1) advantages.

    With `swing_length`, an episode is truncated after as many steps as its swing event took.
    """

    needs_advantages = True

    def __init__(self, sign: int, swing_length: bool = False) -> None:
        if sign not in (1, -1):
            raise ValueError(f"sign must be 1 for successes or -1 for mistakes, got {sign!r}")
        self.name = "s+" if sign > 0 else "s-"
        self._sign, self._stretch_only = sign, swing_length

    def _find_segments(self, history: History, rng: np.random.Generator) -> Swings:
        advantages = scale_advantages(history.advantages, history.is_transition)
        if self._sign < 0:
            np.negative(advantages, out=advantages)
        return find_swings(advantages, history.begins, history.ends, self._carry)
