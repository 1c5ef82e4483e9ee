"""Reports a trainer that never calls `update` although a strategy waits for it."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

UPDATE_ADVICE = "call envs.update(advantages) after each rollout (with Stable-Baselines3, pass ResimulationCallback)"


class UpdateMonitor:
    """Counts the steps before the first `update`, across resets, and warns at most once."""

    def __init__(self, waiting_names: Sequence[str], step_limit: int) -> None:
        self._waiting_names, self._step_limit = list(waiting_names), step_limit
        self._discarded_steps = 0
        self.is_enabled = bool(waiting_names)
        self.has_finished_episodes = False

    def count_discarded_steps(self, step_count: int) -> None:
        """Count steps that a reset discarded, and warn once they reach the limit."""
        self._discarded_steps += step_count
        if self._discarded_steps >= self._step_limit:
            self.warn_if_never_updated()

    def warn_if_never_updated(self) -> None:
        """Warn if episodes have finished and `update` was never called."""
        if self.is_enabled and self.has_finished_episodes:
            self.is_enabled = False
            warnings.warn(
                f"update() was never called, so the strategies {self._waiting_names} chose no start and their "
                f"sub-environments ran the unaltered task; {UPDATE_ADVICE}",
                RuntimeWarning,
                stacklevel=2,
            )
