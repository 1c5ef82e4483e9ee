"""`save_state`, `restore_state` and `set_goal`. They validate first, and undo what fails half way."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded
from numpy.typing import ArrayLike, NDArray

from resim_envs.state.adapter_stack import RestoreOptions
from resim_envs.state.errors import SnapshotError
from resim_envs.state.rng import Brancher, make_seeds
from resim_envs.state.snapshot import Snapshot
from resim_envs.state.sub_env_backends import Index, Seeds, defer_interrupts
from resim_envs.state.vector_access import Access

_transactions = itertools.count()


def save_state(env: Any, *, indices: ArrayLike | slice | None = None) -> Snapshot:
    """Return the state of an environment and all its wrappers. The environment continues as if nothing had happened.

    For a vector environment the snapshot has one state for each of `indices`. Without `indices` it has them all, and
    also the learned state and that of the vector wrappers. Raises `SnapshotError`, naming the layer, if anything
    cannot be saved exactly, and `ResetNeeded` before the first reset.
    """
    access = Access(env)
    snapshot = access.group.to_snapshot(access.group.export(_validate_indices(access, indices), indices is None))
    if indices is None and access.is_vector:
        snapshot._shared = [wrapper.save_all() for wrapper in access.stateful]
    return snapshot


def restore_state(
    env: Any,
    snapshot: Snapshot,
    *,
    seed: Any = None,
    goal: ArrayLike | None = None,
    learned: bool = True,
    indices: ArrayLike | slice | None = None,
    restore_parameters: bool = True,
) -> tuple[Any, Any]:
    """Put an environment in a saved state, and return the observation that was current then, with its info.

    The saved RNG states are replayed; `seed` (an integer, or one for each sub-environment) branches into new ones.
    `goal` restarts the state with another goal, and leaves no trace of the old one in stacked frames.
    `learned=False` keeps normalizers' statistics and the parameters set by `set_attr` or `call`; episode statistics
    then count from here. `indices` selects sub-environments and implies `learned=False`; all observations are returned.
    The snapshot has one state for each, or a single one that goes into them all.
    `restore_parameters=False` moves the dynamic state alone, also into a task with other masses, gravity or arguments.
    Raises `SnapshotError` if the snapshot does not match. After any exception the environment is as it was.
    """
    if not isinstance(snapshot, Snapshot):
        raise TypeError(f"expected a Snapshot from save_state or Snapshot.load, got a {type(snapshot).__name__}")
    access = Access(env)
    env_indices = _validate_indices(access, indices)
    seeds = make_seeds(seed, len(env_indices))
    goals = None if goal is None else _validate_goals(access, env_indices, goal)
    learned, transaction = learned and indices is None, next(_transactions)
    preserves_shared = len(env_indices) < access.group.count
    options = RestoreOptions(learned, restore_parameters, preserves_shared=preserves_shared, transaction=transaction)
    try:
        snapshot = _broadcast_snapshot(snapshot, len(env_indices))
        records = access.group.validate_records(snapshot, env_indices, restore_parameters)
        wrapper_states = _validate_wrapper_states(access, snapshot) if learned else None
        if wrapper_states is None:
            access.check_partial_restore()

        def load() -> tuple[Any, Any]:
            _load_wrapper_states(access, wrapper_states, seeds)
            result = access.apply_wrappers(*access.group.load(env_indices, records, seeds, goals, options))
            if access.wrappers:
                with defer_interrupts():
                    access.notify_restored(env_indices, access.group.get_done(env_indices), wrapper_states is not None)
                    completed.append(True)
            return result

        completed: list[bool] = []
        return _run_atomically(load, access, env_indices, transaction, bool(wrapper_states), completed)
    except (SnapshotError, ResetNeeded):
        raise
    except Exception as error:
        if snapshot._trusted:
            raise
        raise SnapshotError(f"the snapshot contains no state of this environment: {error!s:.300}") from error


def set_goal(env: Any, goal: ArrayLike, *, indices: ArrayLike | slice | None = None) -> Any:
    """Change the goal in mid-episode, and return the new observation. The reward and the rendered image follow.

    `goal` is in the unwrapped environment's coordinates: one goal, or one for each of a vector environment's
    `indices`. Only the newest frame of a stack changes, and no statistics are updated. A wrong shape or a value that
    is not finite raises `ValueError` and changes nothing.
    """
    access = Access(env)
    env_indices, transaction = _validate_indices(access, indices), next(_transactions)
    goals = _validate_goals(access, env_indices, goal)

    def switch_goals() -> Any:
        return access.apply_wrappers(access.group.switch_goals(env_indices, goals, transaction), {})[0]

    return _run_atomically(switch_goals, access, env_indices, transaction, False, [])


def _run_atomically(
    change: Callable[[], Any],
    access: Access,
    indices: Index,
    transaction: int,
    has_wrappers: bool,
    completed: list[bool],
) -> Any:
    """Return `change()`. Undo it if it raises before it is `completed`, as user code, a file or Ctrl-C can make it."""
    wrapper_states = None
    if has_wrappers:
        try:
            wrapper_states = [wrapper.save_all() for wrapper in access.stateful]
        except Exception:  # A wrapper that was never reset may fail in any way, and has no state to lose.
            wrapper_states = None
    try:
        return change()
    except BaseException:
        if not completed:
            with defer_interrupts():
                _load_wrapper_states(access, wrapper_states, None)
                access.group.roll_back(indices, transaction)
        raise


def _load_wrapper_states(access: Access, states: Any, seeds: Seeds) -> None:
    if states:
        brancher = None if seeds is None else Brancher(int(seeds[0]) + 2**64)
        for wrapper, state in zip(access.stateful, states, strict=True):
            wrapper.load_all(state, brancher)


def _broadcast_snapshot(snapshot: Snapshot, count: int) -> Snapshot:
    if len(snapshot) == count:
        return snapshot
    if len(snapshot) == 1:
        return snapshot[np.zeros(count, np.intp)]
    raise SnapshotError(
        f"cannot restore a snapshot of {len(snapshot)} states into {count} environments; "
        "index it, as in snapshot[0], or select as many sub-environments with indices="
    )


def _validate_wrapper_states(access: Access, snapshot: Snapshot) -> Any:
    """Return the vector wrappers' saved states, or None if the snapshot is not of a complete vector environment."""
    if snapshot._shared is None or not access.is_vector:
        return None
    saved, expected = [state[0] for state in snapshot._shared], [wrapper.name for wrapper in access.stateful]
    if saved != expected:
        raise SnapshotError(
            f"the snapshot contains the vector wrappers {saved!r:.200}, but the environment has {expected}; "
            "pass learned=False to restore the sub-environments alone"
        )
    return snapshot._shared


def _validate_indices(access: Access, indices: Any) -> Index:
    all_indices = access.group.all_indices
    if indices is None:
        return all_indices
    if not access.is_vector:
        raise ValueError(f"indices={indices!r:.80} needs a vector environment, but this is a single one")
    try:
        selected = all_indices[indices if isinstance(indices, slice) else np.atleast_1d(indices)]
    except (IndexError, ValueError):
        selected = all_indices[:0]
    if selected.ndim != 1 or not len(selected) or len(np.unique(selected)) < len(selected):
        raise ValueError(
            f"indices must select one or more of the {len(all_indices)} sub-environments, each once, by number, slice "
            f"or mask; got {indices!r:.80}"
        )
    return selected


def _validate_goals(access: Access, indices: Index, goal: Any) -> NDArray[Any]:
    """Return one validated goal for each index."""
    if not access.group.has_goals:
        raise SnapshotError("the environment has no goals; a goal task offers achieved_goal, desired_goal and set_goal")
    current = access.group.desired_goals(indices)
    try:
        goals = np.asarray(goal, np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"a goal must be an array of numbers, got {goal!r:.80}") from None
    if goals.shape != current.shape[1:] and not (access.is_vector and goals.shape == current.shape):
        batch = f", or {current.shape} for one each" if access.is_vector else ""
        raise ValueError(f"a goal must have shape {current.shape[1:]}{batch}, got {goals.shape}")
    if not np.isfinite(goals).all():
        raise ValueError(f"a goal must be finite, got {goal!r:.80}")
    if current.dtype.kind != "f" and (goals != np.round(goals)).any():
        raise ValueError(f"this task's goals are integers, got {goal!r:.80}")
    return np.broadcast_to(goals, current.shape)
