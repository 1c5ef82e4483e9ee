"""The episode starts that a strategy returns, and their validation."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from resim_envs.state import Snapshot
from resim_envs.state.sub_env_protocols import SubEnvAccess


class Starts(NamedTuple):
    """A batch of episode starts, highest priority first. If there are fewer than requested, they are reused."""

    snapshots: Snapshot | None = None
    """The state of each start. Without snapshots, an episode begins with the task's reset and then gets its goal."""
    goals: NDArray[Any] | None = None
    """For each start, the goal that replaces that of the snapshot or of the task's reset."""
    max_steps: NDArray[np.int64] | None = None
    """For each start, the number of steps after which its episode is truncated."""
    origins: NDArray[np.intp] | None = None
    """For plots: each start's `(row, env_index)` in the history. A negative row lies before that history."""
    reset_elapsed_steps: bool = False
    """Whether an episode gets the task's full time limit, instead of the steps that remained in its snapshot."""
    task_reset_probability: float | NDArray[Any] = 0.0
    """The probability, for all starts or for each, that an episode ignores its start and runs the unaltered task."""
    ids: NDArray[np.int64] | None = None
    """For each start, the non-negative integer that `Episodes.start` reports instead of its serial number."""


def count_starts(starts: Starts) -> int:
    """Return the number of starts. `Starts(task_reset_probability=1)` counts as one."""
    if starts.snapshots is not None:
        return len(starts.snapshots)
    return 1 if starts.goals is None else len(starts.goals)


def validate_starts(starts: Any, access: SubEnvAccess) -> Starts:
    """Return `starts` with its sequences copied into arrays. Raises `TypeError` or `ValueError` if it is invalid."""
    if not isinstance(starts, Starts) or not (starts.snapshots is None or isinstance(starts.snapshots, Snapshot)):
        raise TypeError(f"expected None, or Starts whose snapshots are one Snapshot; got {starts!r:.200}")
    if starts.goals is not None:
        starts = Starts(starts.snapshots, _validate_goals(starts.goals, starts.snapshots, access), *starts[2:])
    if not (count := count_starts(starts)):
        raise ValueError("the batch of starts is empty; return None to keep the current starts")
    probability = starts.task_reset_probability
    if type(probability) is not float or probability:
        probability = np.array(probability, np.float64)
        if probability.shape not in ((), (count,)) or not ((probability >= 0) & (probability <= 1)).all():
            raise ValueError(f"task_reset_probability must be 1 or {count} values in [0, 1], got {probability}")
    if starts.snapshots is not None:
        access.to_records(starts.snapshots)
    elif starts.goals is None and not np.all(probability == 1):
        raise ValueError("starts without snapshots and goals need task_reset_probability=1")
    return Starts(
        starts.snapshots,
        starts.goals,
        _validate_integers("max_steps", starts.max_steps, count, minimum=1),
        starts.origins,
        bool(starts.reset_elapsed_steps),
        probability,
        _validate_integers("ids", starts.ids, count, minimum=0),
    )


def _validate_goals(values: Any, snapshots: Snapshot | None, access: SubEnvAccess) -> NDArray[Any]:
    if not access.has_goals:
        raise ValueError("the starts have goals, but the task has none")
    goals, template = np.array(values, ndmin=1), access.desired_goals(slice(0, 1))
    expected_shape = (len(goals if snapshots is None else snapshots), *template.shape[1:])
    if goals.shape != expected_shape:
        raise ValueError(f"goals must have shape {expected_shape}, got {goals.shape}")
    if goals.dtype.kind not in "biuf":
        raise TypeError(f"goals must be numbers, got dtype {goals.dtype}")
    if np.count_nonzero(np.isfinite(goals)) < goals.size:
        raise ValueError("a goal contains a NaN or an infinity")
    if template.dtype.kind == "f":
        return goals if goals.dtype.kind == "f" else goals.astype(template.dtype)
    with np.errstate(invalid="ignore"):
        converted_goals = goals.astype(template.dtype)
    if (is_changed := converted_goals != goals).any():
        raise ValueError(f"the task's goals have dtype {template.dtype}, got the value {goals[is_changed][0]}")
    return converted_goals


def _validate_integers(name: str, values: Any, count: int, minimum: int) -> NDArray[np.int64] | None:
    if values is None:
        return None
    array = np.asarray(values)
    if array.shape != (count,) or array.dtype.kind not in "iu" or array.min() < minimum:
        sign = "positive" if minimum else "non-negative"
        raise ValueError(f"{name} must be one {sign} integer for each of the {count} starts, got {array}")
    return array.astype(np.int64)
