"""The start at which each sub-environment begins its next episode."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from resim_envs.curriculum.history import TASK_RESET
from resim_envs.curriculum.roles import Role
from resim_envs.curriculum.starts import Starts, count_starts, validate_starts
from resim_envs.state.autoreset import Info, merge_info
from resim_envs.state.sub_env_protocols import Indices, Records, SubEnvAccess

NO_LIMIT = 2**62
# The per-sub-environment arrays of `Assignments`, in the order in which snapshots store them.
_ARRAY_NAMES = (
    "_start_ids",
    "max_steps",
    "_has_goal",
    "_remaining_repeats",
    "_goals",
    "has_snapshot",
    "_resets_elapsed_steps",
    "_task_reset_probabilities",
)


class Assignments:
    """Distributes the roles' starts over their sub-environments, and restores them."""

    def __init__(self, access: SubEnvAccess, roles: list[Role], num_envs: int, repeats: int | None) -> None:
        self._access, self._roles, self._repeats = access, roles, repeats
        self.max_steps = np.full(num_envs, NO_LIMIT, np.int64)
        self.has_snapshot, self._has_goal, self._resets_elapsed_steps = np.zeros((3, num_envs), np.bool_)
        self._start_ids = np.full(num_envs, TASK_RESET, np.int64)
        self._remaining_repeats = np.zeros(num_envs, np.int64)
        self._task_reset_probabilities = np.zeros(num_envs)
        self._records: Records = np.empty(0)
        self._goals: NDArray[Any] = np.empty(0)
        # These flags let the step loop skip the work for features that no start has used.
        self.uses_max_steps = False
        self.uses_task_resets = False
        self._uses_elapsed_step_resets = False

    def count_required_starts(self, role: Role, finished_indices: NDArray[np.intp]) -> int:
        """Return how many starts `role` needs if its sub-environments finish as many episodes as last time."""
        if self._repeats is None:
            return len(role.indices)
        episode_count = len(_select_in_role(finished_indices, role))
        return len(role.indices) * max(1, math.ceil(episode_count / self._repeats / len(role.indices)))

    def set_starts(self, role: Role, starts: Starts) -> None:
        """Replace the queue of `role` with `starts`."""
        try:
            starts = validate_starts(starts, self._access)
        except (TypeError, ValueError) as error:
            raise type(error)(f"the strategy {role.strategy.name!r} chose invalid starts: {error}") from None
        role.first_id += count_starts(role.starts) if role.starts else 0
        role.starts, role.assigned_count = starts, 0
        probability = starts.task_reset_probability
        if starts.snapshots is None or (isinstance(probability, np.ndarray) and probability.any()):
            self.uses_task_resets = True
        if self._repeats is None:
            self._assign(role, slice(role.indices.start, role.indices.stop), len(role.indices))

    def take_start_ids(self, indices: NDArray[np.intp], rng: np.random.Generator) -> NDArray[np.int64]:
        """Count one episode for each of `indices`, and return the id of its start, or `TASK_RESET`."""
        if self._repeats is not None:
            exhausted_indices = indices[self._remaining_repeats[indices] <= 0]
            for role in self._roles:
                if role.starts and len(due_indices := _select_in_role(exhausted_indices, role)):
                    self._assign(role, due_indices, len(due_indices))
                    self._remaining_repeats[due_indices] = self._repeats
            self._remaining_repeats[indices] -= 1
        start_ids = self._start_ids[indices]
        if self.uses_task_resets:
            start_ids[rng.random(len(indices)) < self._task_reset_probabilities[indices]] = TASK_RESET
        return start_ids

    def restore_starts(self, indices: NDArray[np.intp], rng: np.random.Generator, info: Info) -> Any:
        """Restore the starts of `indices` with new seeds, add their entries to `info`, and return all observations.

        A sub-environment whose start is a goal alone must have just been reset.
        """
        if self.uses_task_resets and len(goal_only_indices := indices[~self.has_snapshot[indices]]):
            self._store_records(goal_only_indices, self._access.save(goal_only_indices))
        for goal_group, has_goal in _partition(indices, self._has_goal):
            groups = [(goal_group, False)]
            if self._uses_elapsed_step_resets:
                groups = _partition(goal_group, self._resets_elapsed_steps)
            for group, resets_elapsed_steps in groups:
                records, seeds = self._records.take(group, axis=0), rng.bit_generator.random_raw(len(group))
                goals = self._goals.take(group, axis=0) if has_goal else None
                observations, restored_info = self._access.restore(group, records, seeds, goals, resets_elapsed_steps)
                if restored_info:
                    merge_info(info, restored_info)
        return observations

    def get_snapshot(self) -> dict[str, Any]:
        """Return the assignments and the roles' queues as serializable data."""
        indices = self.has_snapshot.nonzero()[0]
        return {
            "arrays": [getattr(self, name).copy() for name in _ARRAY_NAMES],
            "any_limit": self.uses_max_steps,
            "uses_task_resets": self.uses_task_resets,
            "snapshots": self._access.to_snapshot(self._records[indices]) if len(indices) else None,
            "queues": [
                (role.starts and tuple(role.starts), role.first_id, role.assigned_count) for role in self._roles
            ],
        }

    def set_snapshot(self, data: dict[str, Any]) -> None:
        """Restore the state that `get_snapshot` returned."""
        for name, array in zip(_ARRAY_NAMES, data["arrays"], strict=True):
            setattr(self, name, array.copy())
        self.uses_max_steps, self.uses_task_resets = data["any_limit"], data["uses_task_resets"]
        self._uses_elapsed_step_resets = bool(self._resets_elapsed_steps.any())
        if data["snapshots"] is not None:
            self._store_records(self.has_snapshot, self._access.to_records(data["snapshots"]))
        for role, (starts, first_id, assigned_count) in zip(self._roles, data["queues"], strict=True):
            role.starts, role.first_id, role.assigned_count = starts and Starts(*starts), first_id, assigned_count

    def _assign(self, role: Role, indices: Indices, count: int) -> None:
        """Assign the next `count` starts of the role's queue to the sub-environments `indices`."""
        assert role.starts is not None
        snapshots, goals, max_steps, _, reset_elapsed_steps, probability, ids = role.starts
        slots = np.arange(role.assigned_count, role.assigned_count + count) % count_starts(role.starts)
        role.assigned_count += count
        self._start_ids[indices] = role.first_id + slots if ids is None else ids[slots]
        self.has_snapshot[indices], self._has_goal[indices] = snapshots is not None, goals is not None
        self._uses_elapsed_step_resets |= reset_elapsed_steps
        self.uses_max_steps |= max_steps is not None
        if self._uses_elapsed_step_resets:
            self._resets_elapsed_steps[indices] = reset_elapsed_steps
        if self.uses_max_steps:
            self.max_steps[indices] = NO_LIMIT if max_steps is None else max_steps[slots]
        if self.uses_task_resets:
            self._task_reset_probabilities[indices] = np.broadcast_to(probability, count_starts(role.starts))[slots]
        if snapshots is not None:
            self._store_records(indices, self._access.to_records(snapshots).take(slots, axis=0))
        if goals is not None:
            if not len(self._goals):
                dtype = np.float64 if goals.dtype.kind == "f" else goals.dtype  # float64 would round 64-bit integers
                self._goals = np.zeros((len(self._start_ids), *goals.shape[1:]), dtype)
            self._goals[indices] = goals.take(slots, axis=0)

    def _store_records(self, indices: Any, records: Records) -> None:
        if not len(self._records):
            self._records = np.empty((len(self._start_ids), *records.shape[1:]), records.dtype)
        self._records[indices] = records


def _select_in_role(indices: NDArray[np.intp], role: Role) -> NDArray[np.intp]:
    return indices[(indices >= role.indices.start) & (indices < role.indices.stop)]


def _partition(indices: NDArray[np.intp], flags: NDArray[np.bool_]) -> list[tuple[NDArray[np.intp], bool]]:
    """Return the non-empty groups of `indices` whose `flags` are true and false, each with that value."""
    selected_flags = flags[indices]
    true_indices = indices[selected_flags]
    if len(true_indices) in (0, len(indices)):
        return [(indices, len(true_indices) > 0)]
    return [(true_indices, True), (indices[~selected_flags], False)]
