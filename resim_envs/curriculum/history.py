"""The input of a strategy: the finished episodes and the steps since it last chose."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from resim_envs.state import Snapshot
from resim_envs.state.sub_env_protocols import Records, compact_indices
from resim_envs.state.trajectory import list_arrays, map_batch

# Values of `Episodes.start` for episodes that did not begin at a strategy's start.
TASK_RESET, EXTERNAL_RESTORE = -1, -2
# The per-step data that a strategy requests with the attribute `needs_<field>`. "steps" stands for the snapshots.
STEP_FIELDS = ("steps", "observations", "actions", "rewards", "achieved_goals")


class Episodes(NamedTuple):
    """Finished episodes in the order in which they ended. Episodes that a `reset` interrupted are omitted."""

    member: NDArray[np.intp]
    """The index of the sub-environment."""
    start: NDArray[np.int64]
    """The id of its start, by default a serial number from 0; -1 after the task's reset, -2 after `restore_state`."""
    returns: NDArray[np.float64]
    lengths: NDArray[np.int64]
    terminated: NDArray[np.bool_]
    success: NDArray[np.float64]
    """1 or 0, or NaN if the task has not reported any outcome yet."""
    first: Snapshot
    """The first state. A curriculum without strategies takes no snapshots, and has None here."""
    achieved_goal: NDArray[Any]
    """The goal that the last state achieved. For a task without goals, this and `desired_goal` have no columns."""
    desired_goal: NDArray[Any]

    @property
    def from_task_reset(self) -> NDArray[np.bool_]:
        """Whether the episode began with the task's reset, unaltered."""
        return self.start == TASK_RESET

    def select(self, index: Any) -> Episodes:
        """Return the episodes that an index array, a mask or a slice selects."""
        return Episodes._make([None if field is None else field[index] for field in self])


class Steps(NamedTuple):
    """The recorded data of consecutive `step()` calls, one row each."""

    is_transition: NDArray[np.bool_]
    begins: NDArray[np.bool_]
    ends: NDArray[np.bool_]
    """The three masks have a column for every sub-environment, which is valid for `value_indices`."""
    state_indices: NDArray[np.intp]
    states: Records
    """A column for each of `state_indices`."""
    value_indices: NDArray[np.intp]
    values: list[dict[str, Any]]
    """For each row, the other recorded fields, batched over `value_indices`."""


class HistoryScope:
    """The sub-environments and the per-step fields that a history shows, and the sub-environments of its role."""

    def __init__(self, is_read: NDArray[np.bool_], fields: frozenset[str], role_indices: range = range(0)) -> None:
        self.is_read, self.fields, self.role_indices = is_read, fields, role_indices
        self.indices = is_read.nonzero()[0]
        self.indices.flags.writeable = False
        self.columns = compact_indices(self.indices)


@dataclass
class History:
    """The episodes and steps since a strategy last chose.

    Arrays of steps have a row for each `step()` call and a column for each of `members`. They are available only to
    strategies that set the corresponding `needs_*` attribute.
    """

    all_episodes: Episodes
    """The finished episodes of every role."""
    goal_distance: Callable[[NDArray[Any], NDArray[Any]], NDArray[Any]]
    """The task's distance between two batches of goals."""
    _scope: HistoryScope
    _steps: Steps | None
    _advantages: NDArray[np.float64] | None
    _to_snapshot: Callable[[Records], Snapshot]

    @property
    def members(self) -> NDArray[np.intp]:
        """The indices of the sub-environments whose roles the strategy reads."""
        return self._scope.indices

    @cached_property
    def episodes(self) -> Episodes:
        """The finished episodes of the roles that the strategy reads."""
        return self.all_episodes.select(self._scope.is_read[self.all_episodes.member].nonzero()[0])

    @cached_property
    def outcomes(self) -> Episodes:
        """The finished episodes that began at the strategy's own starts."""
        indices, role_indices = self.all_episodes.member, self._scope.role_indices
        is_in_role = (indices >= role_indices.start) & (indices < role_indices.stop)
        return self.all_episodes.select(is_in_role & (self.all_episodes.start >= 0))

    @property
    def is_transition(self) -> NDArray[np.bool_]:
        """False where a step was spent on an autoreset."""
        return self._select_columns(self._get_steps().is_transition)

    @property
    def begins(self) -> NDArray[np.bool_]:
        """True on an episode's first transition."""
        return self._select_columns(self._get_steps().begins)

    @property
    def ends(self) -> NDArray[np.bool_]:
        """True on a finished episode's last transition."""
        return self._select_columns(self._get_steps().ends)

    @property
    def advantages(self) -> NDArray[np.float64]:
        """The raw advantages that `update` received."""
        if self._advantages is None:
            raise ValueError("this history has no advantages; set needs_advantages = True on the strategy")
        return self._select_columns(self._advantages)

    @cached_property
    def observations(self) -> Any:
        """The observation at which each step was taken. `Dict` and `Tuple` observations keep their structure."""
        return self._stack_values("observations")

    @cached_property
    def actions(self) -> Any:
        """The action of each step, structured like the action space."""
        return self._stack_values("actions")

    @cached_property
    def rewards(self) -> NDArray[np.float64]:
        """The reward of each step."""
        return self._stack_values("rewards")

    @cached_property
    def achieved_goals(self) -> NDArray[Any]:
        """The goal achieved by the state in which each step was taken."""
        return self._stack_values("achieved_goals")

    def snapshots(self, rows: NDArray[np.intp], columns: NDArray[np.intp]) -> Snapshot:
        """Return the states in which the steps at `rows` and `columns` were taken."""
        steps = self._get_steps("steps")
        return self._to_snapshot(steps.states[rows, steps.state_indices.searchsorted(self.members[columns])])

    def _get_steps(self, field: str | None = None) -> Steps:
        if self._steps is None or not (field in self._scope.fields if field else self._scope.fields):
            field = field or "steps"
            raise ValueError(f"this history has no {field}; set needs_{field} = True on the strategy")
        return self._steps

    def _stack_values(self, field: str) -> Any:
        steps = self._get_steps(field)
        if not steps.values:
            return np.empty((0, len(self.members)))
        columns = steps.value_indices.searchsorted(self.members)
        parts = zip(*(list_arrays(row[field]) for row in steps.values), strict=True)
        return map_batch(lambda _: np.stack(next(parts))[:, columns], steps.values[0][field])

    def _select_columns(self, rows: NDArray[Any]) -> NDArray[Any]:
        return rows[:, self._scope.columns].copy()
