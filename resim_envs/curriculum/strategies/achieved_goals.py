"""G: repeat a primary episode with the goal that it achieved (algorithm 1 of Scholte's thesis)."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from resim_envs.curriculum.history import History
from resim_envs.curriculum.starts import Starts
from resim_envs.curriculum.strategy import Strategy
from resim_envs.state import Snapshot


class AchievedGoals(Strategy):
    """Restarts from the first state of a primary episode, with the goal that its last state achieved.

    The use counts of the primary sub-environments that have finished an episode differ by at most one. One that is used
    several times supplies its latest episodes, newest first.
    """

    name = "g"
    needs_goals = True

    def __init__(self) -> None:
        # The sub-environment index, first state and achieved goal of each sub-environment's latest episodes.
        self._sources: tuple[NDArray[np.intp], Snapshot, NDArray[Any]] | None = None

    def choose(self, history: History, count: int, rng: np.random.Generator) -> Starts | None:
        """Return `count` pairs of a first state and an achieved goal."""
        episodes = history.episodes
        if not len(episodes.member):
            return None
        indices, first_states, goals = episodes.member[::-1], episodes.first[::-1], episodes.achieved_goal[::-1]
        episode_counts = np.bincount(indices, minlength=history.members[-1] + 1)
        if self._sources is not None and len(retained := (episode_counts[self._sources[0]] == 0).nonzero()[0]):
            indices = np.concatenate([indices, self._sources[0][retained]])
            first_states = Snapshot.concatenate([first_states, self._sources[1][retained]])
            goals = np.concatenate([goals, self._sources[2][retained]])
            episode_counts = np.bincount(indices)
        self._sources = indices, first_states, goals
        use_counts, turns = np.divmod(np.arange(count), np.count_nonzero(episode_counts))
        source_indices = rng.permutation(episode_counts.nonzero()[0])[turns]
        offsets = (episode_counts.cumsum() - episode_counts)[source_indices]
        selected = indices.argsort(kind="stable")[offsets + use_counts % episode_counts[source_indices]]
        return Starts(first_states[selected], goals[selected])
