"""Statistics of the episodes that training finishes."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from resim_envs.curriculum import PRIMARY
from resim_envs.tasks import compute_success_rate


class Outcomes(NamedTuple):
    """One entry an episode."""

    returns: NDArray[np.float64]
    successes: NDArray[np.float64]


class RecentEpisodes:
    """The returns and successes of the last `size` episodes. Means are NaN while there is none."""

    def __init__(self, size: int = 100) -> None:
        if size < 1:
            raise ValueError(f"size is {size}; a window contains at least one episode")
        self._size, self._returns, self._successes = size, np.zeros(0), np.zeros(0)

    def add(self, returns: ArrayLike, successes: ArrayLike) -> None:
        """Append finished episodes, oldest first. Success is NaN where the task does not report it."""
        returns, successes = np.ravel(returns), np.ravel(successes)
        if len(returns) != len(successes):
            raise ValueError(f"got {len(returns)} returns and {len(successes)} successes; give both for each episode")
        self._returns = np.concatenate([self._returns, returns])[-self._size :]
        self._successes = np.concatenate([self._successes, successes])[-self._size :]

    @property
    def full(self) -> bool:
        """Whether `size` episodes have been seen."""
        return len(self._returns) == self._size

    @property
    def mean_return(self) -> float:
        """The mean return in the window."""
        return float(self._returns.mean()) if len(self._returns) else math.nan

    @property
    def success_rate(self) -> float:
        """The fraction of successes in the window. Beside reported outcomes, a NaN is a failure."""
        return compute_success_rate(self._successes)

    def get_latest(self, count: int) -> Outcomes:
        """Return the last `count` episodes of the window."""
        return Outcomes(self._returns[-count:], self._successes[-count:])

    def reached(self, target_return: float | None = None, target_success: float | None = None) -> bool:
        """Return whether the window is full and at or above every target that is given; False if none is."""
        pairs = ((self.mean_return, target_return), (self.success_rate, target_success))
        results = [value >= target for value, target in pairs if target is not None]
        return self.full and bool(results) and all(results)

    def state_dict(self) -> dict[str, Any]:
        """Return the window's contents, for a checkpoint."""
        return {"returns": self._returns, "successes": self._successes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replace the window's contents by those of `state_dict`."""
        self._returns, self._successes = state["returns"], state["successes"]

    def __str__(self) -> str:
        means, count = format_means(self.mean_return, self.success_rate), len(self._returns)
        return f"{means} over the last {count} primary episodes" if count else "no finished primary episode"


class EpisodeLog:
    """The current epoch's finished episodes by role, and in `recent` the last 100 primary ones."""

    def __init__(self) -> None:
        self.recent, self.reports_success = RecentEpisodes(), False
        self.batches: defaultdict[str, list[Any]] = defaultdict(list)

    def add(self, returns: ArrayLike, lengths: ArrayLike, successes: ArrayLike, role: str = PRIMARY) -> None:
        """Append finished episodes. Success is NaN where the task does not report it."""
        batch = np.array([returns, lengths, successes], np.float64).reshape(3, -1)
        self.reports_success = self.reports_success or not np.isnan(batch[2]).all()
        self.batches[role].append(batch)
        if role == PRIMARY:
            self.recent.add(batch[0], batch[2])

    def summarize(self, role: str = PRIMARY) -> tuple[int, float, float, float]:
        """Return the count, mean return, mean length and success rate of a role's episodes in this epoch.

        Once the task has reported any outcome, an episode without one is a failure.
        """
        episodes = np.concatenate([np.zeros((3, 0)), *self.batches.get(role, ())], axis=1)
        if not (count := episodes.shape[1]):
            return 0, math.nan, math.nan, math.nan
        total_return, total_length, _ = episodes.sum(axis=1).tolist()
        success_count = np.count_nonzero(episodes[2] == 1) if self.reports_success else math.nan
        return count, total_return / count, total_length / count, float(success_count / count)


def format_means(mean_return: float, success_rate: float) -> str:
    """Return a mean return and, unless it is NaN, a success rate as text."""
    return f"return {mean_return:.2f}" + ("" if math.isnan(success_rate) else f" and success {success_rate:.0%}")
