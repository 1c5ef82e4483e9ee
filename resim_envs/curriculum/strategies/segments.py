"""The base class of the strategies that restart at the best segment of an episode."""

from __future__ import annotations

from abc import abstractmethod

import numpy as np
from numpy.typing import NDArray

from resim_envs.curriculum.history import History
from resim_envs.curriculum.starts import Starts
from resim_envs.curriculum.strategies.achieved_goals import AchievedGoals
from resim_envs.curriculum.strategy import PRIMARY, Strategy
from resim_envs.curriculum.swings import OPEN_ROW, Swings
from resim_envs.state import Snapshot


class SegmentStrategy(Strategy):
    """Restarts at the best segment of each of the best finished episodes, with that episode's goal and elapsed steps.

    It stores two snapshots of an unfinished episode, however long that is.
    """

    reads = (PRIMARY, AchievedGoals.name)
    restarts_inside_episodes = True
    needs_steps = True
    # Snapshot files contain the names of these attributes.
    _stretch_only = False  # whether an episode is truncated after the length of its segment
    _carry: NDArray[np.float64] | None = None
    _carried: Snapshot | None = None  # the first states of every column's open segment, then those of its best

    @abstractmethod
    def _find_segments(self, history: History, rng: np.random.Generator) -> Swings: ...

    def choose(self, history: History, count: int, rng: np.random.Generator) -> Starts | None:
        """Return one start for each of up to `count` episodes, the greatest area first."""
        segments, starts = self._find_segments(history, rng), None
        if len(segments.area):
            best = (-segments.area).argsort(kind="stable")[:count]
            rows, columns = segments.row[best], segments.column[best]
            max_steps = segments.length[best] if self._stretch_only else None
            origins = np.array([rows, history.members[columns]]).T
            starts = Starts(self._get_snapshots(history, rows, columns), None, max_steps, origins)
        if np.count_nonzero(segments.carry[2]):
            rows = segments.carry_rows.ravel()
            columns = np.arange(len(rows)) % len(history.members)
            self._carry, self._carried = segments.carry, self._get_snapshots(history, rows, columns)
        else:
            self._carry = self._carried = None
        return starts

    def _get_snapshots(self, history: History, rows: NDArray[np.intp], columns: NDArray[np.intp]) -> Snapshot:
        """Return the states at `rows` and `columns`. A negative row refers to a carried state."""
        recent = history.snapshots(np.maximum(rows, 0), columns)
        if self._carried is None:
            return recent
        carried_indices = len(rows) + columns + len(history.members) * (rows != OPEN_ROW)
        return Snapshot.concatenate([recent, self._carried])[np.where(rows < 0, carried_indices, np.arange(len(rows)))]
