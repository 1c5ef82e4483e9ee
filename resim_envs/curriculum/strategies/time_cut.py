"""The time cut that section 5.2.4 of Scholte's thesis proposes for tasks that terminate on success."""

from __future__ import annotations

import warnings

import numpy as np

from resim_envs.curriculum.history import History
from resim_envs.curriculum.starts import Starts
from resim_envs.curriculum.strategy import Strategy


class TimeCut(Strategy):
    """Repeats the latest primary episodes that terminated in success, and allows only the steps that each took."""

    name = "cut"

    def choose(self, history: History, count: int, rng: np.random.Generator) -> Starts | None:
        """Return the first states of up to `count` successes, newest first."""
        episodes = history.episodes
        # This is no error, because a task may set its success key only on success.
        if np.isnan(episodes.success).any():
            warnings.warn(
                "the time cut has no effect until the task reports info['is_success']; if it never does, "
                "pass success_criterion='terminated' or 'terminal_reward'",
                RuntimeWarning,
                stacklevel=1,
            )
        latest = (episodes.terminated & (episodes.success > 0)).nonzero()[0][::-1][:count]
        return Starts(episodes.first[latest], max_steps=episodes.lengths[latest]) if len(latest) else None
