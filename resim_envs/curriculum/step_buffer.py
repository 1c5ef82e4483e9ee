"""The per-step data that strategies request, stored until they have read it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Space, Tuple
from numpy.typing import NDArray

from resim_envs.curriculum.history import HistoryScope, Steps
from resim_envs.curriculum.roles import Role
from resim_envs.state.sub_env_protocols import Records, SubEnvAccess, compact_indices
from resim_envs.state.trajectory import map_batch

AUTORESET, BEGINS, ENDS = range(3)
_INITIAL_CAPACITY = 16


class StepBuffer:
    """The episode boundaries and the fields that `roles` request, of the sub-environments that they read."""

    def __init__(self, access: SubEnvAccess, roles: Sequence[Role], action_space: Space[Any]) -> None:
        self._access = access
        self._has_composite_actions = isinstance(action_space, Dict | Tuple)
        scopes = [role.scope for role in roles if role.scope.fields]
        self._fields = frozenset().union(*(scope.fields for scope in scopes))
        self._has_values = bool(self._fields - {"steps"})
        has_values = np.any([scope.is_read for scope in scopes], axis=0)
        has_states = np.any([scope.is_read & ("steps" in scope.fields) for scope in scopes], axis=0)
        self._value_indices, self._state_indices = np.flatnonzero(has_values), np.flatnonzero(has_states)
        self._last_index = int(self._value_indices[-1])
        self._has_states = bool(has_states.any())
        self._save_states = functools.partial(access.save, compact_indices(self._state_indices))
        self.scope = HistoryScope(has_states if "steps" in self._fields else has_values, self._fields)
        """All recorded fields, and the sub-environments for which each of them is recorded."""
        self._states: Records = np.empty((0, len(self._state_indices)))
        self._values: list[dict[str, Any]] = []
        self._pending_values: dict[str, Any] = {}
        self._masks = np.zeros((3, 1, len(has_values)), np.bool_)  # has one more row, for the next step
        self.row_count = self._capacity = 0

    def prepare_row(self, actions: Any) -> None:
        """Record the data from before a step. It counts only after `commit_row`, so a step may raise."""
        row = self.row_count
        if row == self._capacity:
            self._grow(row + max(_INITIAL_CAPACITY, row // 2))
        if self._has_states:
            self._states[row] = self._save_states()
        if self._has_values:
            self._pending_values = self._read_values(actions)

    def commit_row(self, rewards: NDArray[Any], autoreset_indices: NDArray[np.intp]) -> None:
        """Complete the row of a step that the sub-environments `autoreset_indices` spent on an autoreset."""
        if len(autoreset_indices):
            self._mark(AUTORESET, self.row_count, autoreset_indices)
        if self._has_values:
            if "rewards" in self._fields:
                self._pending_values["rewards"] = np.asarray(rewards, np.float64)[self._value_indices]
            self._values.append(self._pending_values)
        self.row_count += 1

    def mark_begins(self, indices: NDArray[np.intp]) -> None:
        """Record that the next step is the first of an episode in the sub-environments `indices`."""
        self._mark(BEGINS, self.row_count, indices)

    def mark_ends(self, indices: NDArray[np.intp]) -> None:
        """Record that the latest step was the last of an episode in the sub-environments `indices`."""
        self._mark(ENDS, self.row_count - 1, indices)

    def get_steps(self, first_row: int) -> Steps:
        """Return the rows from `first_row` on, as views."""
        is_autoreset, begins, ends = self._masks[:, first_row : self.row_count]
        states, values = self._states[first_row : self.row_count], self._values[first_row:]
        return Steps(~is_autoreset, begins, ends, self._state_indices, states, self._value_indices, values)

    def clear(self) -> None:
        """Discard all rows. Views of their states stay valid until the next step."""
        if self.row_count:
            masks = np.zeros(self._masks.shape, np.bool_)
            masks[:, 0] = self._masks[:, self.row_count]
            self._masks, self._values, self.row_count = masks, [], 0

    def get_snapshot(self) -> dict[str, Any]:
        """Return the rows as serializable data."""
        return {
            "states": [self._access.to_snapshot(row.copy()) for row in self._states[: self.row_count]],
            "values": list(self._values),
            "marks": self._masks[:, : self.row_count + 1].copy(),
        }

    def set_snapshot(self, data: dict[str, Any]) -> None:
        """Restore the rows that `get_snapshot` returned."""
        rows = [self._access.to_records(snapshot) for snapshot in data["states"]]
        self._states = np.stack(rows) if rows else np.empty((0, len(self._state_indices)))
        self._values, self._masks = list(data["values"]), data["marks"].copy()
        self.row_count = self._capacity = self._masks.shape[1] - 1

    def _mark(self, mask_index: int, row: int, sorted_indices: NDArray[np.intp]) -> None:
        # The sub-environments of S come last, are not recorded, and end their episodes most often.
        if len(sorted_indices) and sorted_indices.item(0) <= self._last_index:
            self._masks[mask_index, row][sorted_indices] = True

    def _read_values(self, actions: Any) -> dict[str, Any]:
        indices, values = self._value_indices, {}

        def copy_rows(batch: Any) -> NDArray[Any]:
            return np.asarray(batch)[indices]

        if "observations" in self._fields:
            values["observations"] = map_batch(copy_rows, self._access.get_observations())
        if "actions" in self._fields:
            values["actions"] = map_batch(copy_rows, actions) if self._has_composite_actions else copy_rows(actions)
        if "achieved_goals" in self._fields:
            values["achieved_goals"] = self._access.achieved_goals(indices)
        return values

    def _grow(self, capacity: int) -> None:
        if self._has_states:
            # Sub-environments are the fastest axis, as in a native environment, so that a row is copied contiguously.
            records = self._save_states()
            states = np.moveaxis(np.empty((capacity, *records.shape[1:], len(records)), records.dtype), -1, 1)
            if self.row_count:
                states[: self.row_count] = self._states
            self._states = states
        self._masks = np.pad(self._masks, ((0, 0), (0, capacity - self._capacity), (0, 0)))
        self._capacity = capacity
