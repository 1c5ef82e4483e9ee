"""Restarts where the achieved goal moves through rarely visited cells."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from resim_envs.curriculum.history import History
from resim_envs.curriculum.starts import Starts
from resim_envs.curriculum.strategy import PRIMARY, Strategy, validate_ranges
from resim_envs.state import Snapshot

Array = NDArray[Any]
MOVE_SPEED = 0.5  # the least speed that is movement, relative to one that takes an episode from start to goal
WINDOW_EPISODES = 10
MAX_TASK_GOALS = 200
MIN_STARTS = 12  # a trainer that interrupts restarts uses several between two calls of `choose`
FULL_CELL_COUNT = 20  # with fewer cells, restarts would repeat the same few states


class RareGoalRestarts(Strategy):
    """Restarts shortly before steps that moved the achieved goal, and most often where it has rarely been.

    A restart samples a cell of the achieved goal with weight 1 / (visits + 1), and less outside the bounding box of the
    task's starts and goals. It takes one of the cell's snapshots and, if the task has `set_goal`, an earlier reset's
    goal. The strategy's sub-environments spend `restart_fraction` of their steps on restarts, and the rest on the
    task's resets.

    Args:
        resolution: The number of cells along the typical distance from a start to its goal.
        length_fraction: A restart's maximum length, as a fraction of the longest episode.
        lead_steps: A snapshot lies up to this many steps before the movement.
        snapshots_per_cell: Beyond this number, a new snapshot replaces its cell's oldest.
        max_cells: Beyond this number, a new cell replaces the one of least weight.
    """

    name = "rare-goals"
    reads = (PRIMARY, name)
    restarts_inside_episodes = chooses_per_episode = True
    needs_steps = needs_observations = True

    def __init__(
        self,
        *,
        resolution: float = 7,
        length_fraction: float = 0.5,
        lead_steps: int = 5,
        snapshots_per_cell: int = 4,
        max_cells: int = 512,
    ) -> None:
        validate_ranges(
            ("resolution", resolution, 1, 1e6),
            ("length_fraction", length_fraction, 1e-6, 1),
            ("lead_steps", lead_steps, 0, 1000),
            ("snapshots_per_cell", snapshots_per_cell, 1, 1e6),
            ("max_cells", max_cells, 1, 1e6),
        )
        self.resolution, self.length_fraction, self.lead_steps = resolution, length_fraction, lead_steps
        self.snapshots_per_cell, self.max_cells = snapshots_per_cell, max_cells
        self.visits: dict[tuple[int, ...], int] = {}
        """For each stored cell, the steps that moved the achieved goal there, plus the episodes that began there."""
        self._snapshots: dict[tuple[int, ...], list[Snapshot]] = {}
        self._running: dict[int, dict[str, Any]] = {}  # each sub-environment's unfinished episode
        self._cell_size, self._horizon = 0.0, 1
        self._restart_length = 0.0  # a running mean
        self._task_goals: list[Array] = []
        self._task_box = self._reached_box = np.empty(0)  # of starts and goals, and of what reset episodes achieved
        self._wasted_fractions: list[float] = []

    @property
    def restart_fraction(self) -> float:
        """The fraction of the steps that the last 10 episodes from the task's reset wasted; less while cells are few.

        A failed episode wastes the steps that did not move the achieved goal, and all steps if its goal lies beyond
        the bounding box of what such episodes have achieved.
        """
        wasted_fraction = sum(self._wasted_fractions) / max(1, len(self._wasted_fractions))
        return wasted_fraction * min(1.0, math.sqrt(len(self.visits) / FULL_CELL_COUNT))

    def choose(self, history: History, count: int, rng: np.random.Generator) -> Starts | None:
        """Store the new steps that moved the achieved goal, and return at least `count` restarts."""
        if len(history.begins):
            self._record_steps(history, rng)
        if not (fraction := self.restart_fraction):
            return Starts(task_reset_probability=1.0)
        cells, weights = list(self.visits), self._compute_weights()
        count = max(count, MIN_STARTS)
        stored = [self._snapshots[cells[index]] for index in rng.choice(len(cells), count, p=weights / weights.sum())]
        snapshots = [candidates[rng.integers(len(candidates))] for candidates in stored]
        has_set_goal = history.all_episodes.desired_goal.shape[1:] != (0,)
        goals = [self._task_goals[index] for index in rng.integers(len(self._task_goals), size=count)]
        # Restarts are shorter than other episodes, so their fraction of the episodes exceeds that of the steps.
        reset_weight = (1 - fraction) * (self._restart_length or self.length_fraction * self._horizon) / self._horizon
        return Starts(
            Snapshot.concatenate(snapshots),
            np.array(goals) if has_set_goal else None,
            max_steps=np.full(count, math.ceil(self.length_fraction * self._horizon)),
            reset_elapsed_steps=True,
            task_reset_probability=reset_weight / (reset_weight + fraction),
        )

    def _record_steps(self, history: History, rng: np.random.Generator) -> None:
        observations, begins, ends, episodes = history.observations, history.begins, history.ends, history.episodes
        if not (isinstance(observations, Mapping) and {"achieved_goal", "desired_goal"} <= observations.keys()):
            raise ValueError(f"the strategy {self.name!r} needs observations with achieved_goal and desired_goal")
        goals = observations["desired_goal"]
        achieved = observations["achieved_goal"].reshape(*begins.shape, -1).astype(np.float64)
        self._horizon = int(episodes.lengths.max(initial=self._horizon))
        if not self._cell_size and begins.any():  # no restart has happened yet
            offsets = goals[begins].reshape(-1, achieved.shape[-1]) - achieved[begins]
            self._cell_size = math.sqrt(np.square(offsets).sum(1).mean()) / self.resolution
        for column, env_index in enumerate(history.members.tolist()):
            indices = iter((episodes.member == env_index).nonzero()[0])
            for row in history.is_transition[:, column].nonzero()[0]:
                point, snapshot = achieved[row, column].copy(), history.snapshots(np.array([row]), np.array([column]))
                if begins[row, column] or env_index not in self._running:
                    self._begin_episode(env_index, point, goals[row, column].copy())
                self._record_state(self._running[env_index], point, snapshot, rng)
                if ends[row, column] and episodes.from_task_reset[index := next(indices)]:
                    self._record_reset_episode(self._running.pop(env_index), episodes.success[index] == 1)

    def _begin_episode(self, env_index: int, start: Array, goal: Array) -> None:
        if restart := self._running.get(env_index):  # a finished episode from the task's reset has been removed
            self._restart_length += (0.1 if self._restart_length else 1) * (
                restart["state_count"] - self._restart_length
            )
        if self._cell_size and (cell := self._get_cell(start)) in self.visits:
            self.visits[cell] += 1
        self._running[env_index] = {"start": start, "goal": goal, "point": start, "box": np.array([start, start])}
        self._running[env_index] |= {"snapshots": [], "state_count": 0, "move_count": 0}

    def _get_cell(self, point: Array) -> tuple[int, ...]:
        return tuple(map(int, np.rint(point / self._cell_size).tolist()))

    def _record_state(
        self, episode: dict[str, Any], point: Array, snapshot: Snapshot, rng: np.random.Generator
    ) -> None:
        min_distance = MOVE_SPEED * self._cell_size * self.resolution / self._horizon
        if self._cell_size and math.dist(point, episode["point"]) > min_distance:
            episode["move_count"] += 1
            episode["box"] = _extend_box(episode["box"], point)
            cell = self._get_cell(episode["point"])
            if cell not in self.visits and len(self.visits) >= self.max_cells:
                evicted = list(self.visits)[self._compute_weights().argmin()]
                del self.visits[evicted], self._snapshots[evicted]
            self.visits[cell] = self.visits.get(cell, 0) + 1
            earlier = episode["snapshots"][rng.integers(len(episode["snapshots"]))]
            self._snapshots[cell] = [*self._snapshots.get(cell, ()), earlier][-self.snapshots_per_cell :]
        episode["point"], episode["state_count"] = point, episode["state_count"] + 1
        episode["snapshots"] = [*episode["snapshots"], snapshot][-1 - self.lead_steps :]

    def _record_reset_episode(self, episode: dict[str, Any], has_succeeded: bool) -> None:
        goal = episode["goal"].ravel()
        self._task_goals = [*self._task_goals, episode["goal"]][-MAX_TASK_GOALS:]
        self._task_box = _extend_box(self._task_box, episode["start"], goal)
        self._reached_box = _extend_box(self._reached_box, *episode["box"])
        is_reachable = math.dist(goal, goal.clip(*self._reached_box)) <= self._cell_size
        useful_fraction = (
            1 if has_succeeded else is_reachable * episode["move_count"] / max(1, episode["state_count"] - 1)
        )
        self._wasted_fractions = [*self._wasted_fractions, float(1 - useful_fraction)][-WINDOW_EPISODES:]

    def _compute_weights(self) -> Array:
        weights = 1 / (np.fromiter(self.visits.values(), np.float64) + 1)
        if not self._task_box.size:
            return weights
        cells = np.array(list(self.visits), np.float64)
        outside_distances = np.linalg.norm(cells - cells.clip(*self._task_box / self._cell_size), axis=1)
        return weights / np.maximum(outside_distances, 1) ** 6


def _extend_box(box: Array, *points: Array) -> Array:
    """Return the lower and upper corner of the smallest box that contains `box`, which may be empty, and `points`."""
    corners = np.array([*box, *points])
    return np.array([corners.min(0), corners.max(0)])
