"""Batched access to the episode state of a vector environment's sub-environments: the interface that curricula use."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from resim_envs.state.snapshot import Records as Records
from resim_envs.state.snapshot import Snapshot

Indices = slice | NDArray[np.intp]
SINGLE_INDEX = np.zeros(1, np.intp)
"""The `indices` of a single environment, which is a batch of one."""


def compact_indices(indices: NDArray[np.intp]) -> Indices:
    """Return sorted, distinct indices as a slice if they are neighbours, which NumPy copies many times faster."""
    if len(indices) and indices[-1] - indices[0] + 1 == len(indices):
        return slice(int(indices[0]), int(indices[-1]) + 1)
    return indices


class SubEnvAccess(Protocol):
    """The sub-environments of one vector environment, seen through its entire wrapper stack.

    These calls sit in the step loop, so they trust their arguments. They never touch learned state.
    """

    has_goals: bool

    @property
    def replayed_steps(self) -> int:
        """The simulator steps that action replay has spent in restores so far. Reading it calls no worker."""

    def uses_action_replay(self) -> bool:
        """Return whether a restore costs the steps since the episode's reset. It verifies, as a first `save` does."""

    def get_observations(self) -> Any:
        """Return every current observation, as `restore` would."""

    def save(self, indices: Indices) -> Records:
        """Return the sub-environments' episode states. Rows may be a view that the next step overwrites."""

    def restore(
        self,
        indices: NDArray[np.intp],
        records: Records,
        seeds: NDArray[np.uint64] | None,
        goals: NDArray[Any] | None,
        reset_elapsed_steps: bool = False,
    ) -> tuple[Any, dict[str, Any]]:
        """Put each sub-environment in its record's state, with a new goal if `goals` is given.

        `seeds` branches the RNGs; None replays the saved RNG states. `reset_elapsed_steps` gives each episode its full
        time limit again. Cancels a pending autoreset of these sub-environments. Returns what a masked `reset` would:
        a new batch with every current observation, and an info whose masks cover `indices` alone.
        """

    def reset_elapsed_steps(self, indices: NDArray[np.intp]) -> Any:
        """Give the current episodes their full time limit again, and return every observation, which may show it.

        Call it before the limit is reached: it does not cancel a pending autoreset.
        """

    def skip_resets(self, indices: NDArray[np.intp]) -> None:
        """Announce a restore of `indices` right after the next step, so that its autoreset may be omitted."""

    def achieved_goals(self, indices: Indices) -> NDArray[Any]:
        """Return the goals that the sub-environments' current states achieve."""

    def desired_goals(self, indices: Indices) -> NDArray[Any]:
        """Return the sub-environments' current goals."""

    def final_goals(self, indices: NDArray[np.intp], info: dict[str, Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the achieved and desired goals of sub-environments whose episodes ended in the step that gave `info`.

        They are those of the final state also when that step has already reset the sub-environments.
        """

    def goal_distance(self, achieved: NDArray[Any], desired: NDArray[Any]) -> NDArray[Any]:
        """Return the task's distance between goals, batched."""

    def to_snapshot(self, records: Records) -> Snapshot:
        """Wrap records as a public snapshot, without copying them."""

    def to_records(self, snapshot: Snapshot) -> Records:
        """Unwrap a snapshot; raise if it does not match this environment."""


class NativeTask(Protocol):
    """An environment, single or vector, whose complete episode state is one float64 row per sub-environment.

    Rows pass between any two such environments with equal `task`, and contain the RNG state and the flag that the
    episode is done. A single environment is a batch of one: `indices` is `[0]` and observations are unbatched.
    """

    task: dict[str, Any]
    """The name and the parameters that a snapshot must match, as serializable data."""

    def get_rows(self, indices: Indices) -> NDArray[np.float64]:
        """Return the sub-environments' rows, possibly as a view. Raises before the first reset."""

    def check_rows(self, rows: NDArray[Any]) -> None:
        """Raise `ValueError` unless `rows` are valid states."""

    def set_rows(
        self,
        indices: NDArray[np.intp],
        rows: NDArray[np.float64],
        seeds: NDArray[np.uint64] | None = None,
        goals: NDArray[Any] | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        """Overwrite the sub-environments' states unchecked, and return what `SubEnvAccess.restore` does."""

    def reset_row_steps(self, rows: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return a copy of `rows` whose episodes have their full time limit."""
