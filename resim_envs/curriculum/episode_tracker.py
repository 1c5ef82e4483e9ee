"""The running episode of each sub-environment, and the finished episodes that strategies have yet to read."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from resim_envs.curriculum.history import TASK_RESET, Episodes
from resim_envs.state.sub_env_protocols import Records, SubEnvAccess
from resim_envs.tasks.success import SuccessCriterion, read_success

_FIRST = Episodes._fields.index("first")
_NO_INDICES = np.empty(0, np.intp)


class EpisodeTracker:
    """Accumulates each sub-environment's return and length, and stores the finished episodes."""

    def __init__(
        self, access: SubEnvAccess, num_envs: int, criterion: SuccessCriterion, saves_first_states: bool
    ) -> None:
        self._access, self._criterion, self._saves_first_states = access, criterion, saves_first_states
        self.step_count = 0
        self.returns = np.zeros(num_envs)
        self.start_ids = np.full(num_envs, TASK_RESET, np.int64)
        self.from_task_reset = self.start_ids == TASK_RESET  # replaced, never modified, because infos share it
        self._first_steps = np.zeros(num_envs, np.int64)
        self._first_states: Records | None = None
        # A task may set its success key only on success. Once it has, an episode without the key is a failure.
        self._reports_success = False
        self.finished: list[tuple[Any, ...]] = []  # the fields of `Episodes`, for each step on which episodes ended

    def begin_episodes(self, indices: NDArray[np.intp], start_ids: NDArray[np.int64] | int) -> None:
        """Begin episodes at the current states of the sub-environments `indices`."""
        self.returns[indices], self._first_steps[indices], self.start_ids[indices] = 0.0, self.step_count, start_ids
        self.from_task_reset = self.start_ids == TASK_RESET
        if self._first_states is not None:
            self._first_states[indices] = self._access.save(indices)
        elif self._saves_first_states:
            self._first_states = self._access.save(slice(None)).copy()

    def summarize_episodes(self, rewards: Any, terminated: NDArray[np.bool_], info: dict[str, Any]) -> dict[str, Any]:
        """Return the metrics that each sub-environment's episode has if it ends with the step that returned `info`."""
        success = read_success(self._criterion, rewards, terminated, info)
        if not self._reports_success:
            self._reports_success = not np.isnan(success).all()
        return {
            "return": self.returns.copy(),
            "length": self.step_count - self._first_steps,
            "success": self._fill_failures(success),
            "from_task_reset": self.from_task_reset,
        }

    def store_episodes(
        self, indices: NDArray[np.intp], metrics: dict[str, Any], terminated: NDArray[np.bool_], goals: tuple[Any, Any]
    ) -> None:
        """Store the episodes of `indices` as finished, with their last achieved and desired `goals`."""
        returns, lengths, success = self.returns[indices], metrics["length"][indices], metrics["success"][indices]
        first_states = None if self._first_states is None else self._first_states.take(indices, axis=0)
        self.finished.append(
            (indices, self.start_ids[indices], returns, lengths, terminated[indices], success, first_states, *goals)
        )

    def read_final_goals(
        self, indices: NDArray[np.intp], info: dict[str, Any], cutoff_indices: NDArray[np.intp]
    ) -> tuple[Any, Any]:
        """Return the achieved and the desired goals of the episodes of `indices`, which ended with `info`'s step.

        `cutoff_indices` are those that reached their `max_steps`, which the inner environment does not know.
        """
        access = self._access
        if not access.has_goals:
            return np.empty((len(indices), 0)), np.empty((len(indices), 0))
        if not len(cutoff_indices):
            return access.final_goals(indices, info)
        achieved, desired = access.achieved_goals(indices).copy(), access.desired_goals(indices).copy()
        if len(cutoff_indices) < len(indices):
            done_by_task = np.ones(len(indices), np.bool_)
            done_by_task[indices.searchsorted(cutoff_indices)] = False
            achieved[done_by_task], desired[done_by_task] = access.final_goals(indices[done_by_task], info)
        return achieved, desired

    def get_episodes(self, first_batch: int) -> Episodes:
        """Return the episodes of `finished[first_batch:]`."""
        batches = self.finished[first_batch:] or [self._make_empty_batch()]
        fields = [None if parts[0] is None else np.concatenate(parts) for parts in zip(*batches, strict=True)]
        episodes = Episodes(*_convert_first_states(fields, self._access.to_snapshot))
        self._fill_failures(episodes.success)
        return episodes

    def get_snapshot(self) -> dict[str, Any]:
        """Return the running and the finished episodes as serializable data."""
        to_snapshot = self._access.to_snapshot
        first_states = None if self._first_states is None else to_snapshot(self._first_states.copy())
        arrays = (self.returns.copy(), self._first_steps.copy(), self.start_ids.copy())
        return {
            "open": (self.step_count, *arrays, first_states),
            "finished": [_convert_first_states(batch, to_snapshot) for batch in self.finished],
            "reports_success": self._reports_success,
        }

    def set_snapshot(self, data: dict[str, Any]) -> None:
        """Restore the state that `get_snapshot` returned."""
        to_records = self._access.to_records
        self.step_count, *arrays, first_states = data["open"]
        self.returns, self._first_steps, self.start_ids = (array.copy() for array in arrays)
        self.from_task_reset = self.start_ids == TASK_RESET
        self._first_states = None if first_states is None else to_records(first_states).copy()
        self.finished = [_convert_first_states(batch, to_records) for batch in data["finished"]]
        self._reports_success = data["reports_success"]

    def _fill_failures(self, success: NDArray[np.float64]) -> NDArray[np.float64]:
        """Replace each NaN in `success` with 0, in place, if the task reports outcomes."""
        return np.fmax(success, 0.0, out=success) if self._reports_success else success

    def _make_empty_batch(self) -> tuple[Any, ...]:
        integers, floats = _NO_INDICES, np.empty(0)
        goals = self._access.desired_goals(slice(0, 1))[:0] if self._access.has_goals else np.empty((0, 0))
        first_states = self._access.save(_NO_INDICES) if self._saves_first_states else None
        return integers, integers, floats, integers, integers > 0, floats, first_states, goals, goals


def _convert_first_states(fields: Any, convert: Any) -> tuple[Any, ...]:
    """Return the fields of `Episodes`, with `convert` applied to the first states if there are any."""
    return (*fields[:_FIRST], None if fields[_FIRST] is None else convert(fields[_FIRST]), *fields[_FIRST + 1 :])
