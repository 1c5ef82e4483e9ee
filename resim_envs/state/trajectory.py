"""One episode with snapshots along it: what the search finds, and what a demonstration is."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from resim_envs.state.snapshot import Snapshot
from resim_envs.state.storage import read_tree, write_tree

FORMAT = 1


def map_batch(function: Callable[[Any], Any], batch: Any) -> Any:
    """Apply `function` to every array of a batch of observations or actions, and return the same structure.

    A part that Gymnasium batches as a tuple of values, such as `Text`, is passed as an array of objects.
    """
    if isinstance(batch, dict):
        return {key: map_batch(function, part) for key, part in batch.items()}
    if not isinstance(batch, tuple):
        return function(batch)
    if not batch or not isinstance(batch[0], str):
        return tuple(map_batch(function, part) for part in batch)
    result = function(np.array(batch, object))
    return tuple(result) if isinstance(result, np.ndarray) else result


def list_arrays(batch: Any) -> list[NDArray[Any]]:
    """Return the arrays of a batch, in the order in which `map_batch` visits them."""
    arrays: list[NDArray[Any]] = []
    map_batch(arrays.append, batch)
    return arrays


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Trajectory:
    """An episode of T steps from a reset. `len(trajectory)` is T. It may be longer than the task's time limit."""

    observations: Any
    """T + 1 observations, batched as a vector environment batches them. `actions[t]` was taken at observation t."""
    actions: Any
    """T actions, batched likewise."""
    rewards: NDArray[np.float64]
    """T rewards."""
    snapshots: Snapshot
    """The state at each of `snapshot_steps`."""
    snapshot_steps: NDArray[np.int64]
    """Increasing indices into `observations`. Not every step has a snapshot."""
    success: float
    """1 or 0, or NaN if the task defines no success."""
    terminated: bool
    """Whether the last step terminated the episode."""
    action_repeat: int = 1
    """The simulator steps for which each action was repeated."""

    def __post_init__(self) -> None:
        converted = {
            "rewards": np.asarray(self.rewards, np.float64),
            "snapshot_steps": np.asarray(self.snapshot_steps, np.int64),
            "success": float(self.success),
            "terminated": bool(self.terminated),
            "action_repeat": int(self.action_repeat),
        }
        for name, value in converted.items():
            object.__setattr__(self, name, value)
        if self.rewards.ndim != 1 or not len(self.rewards):
            raise ValueError(f"rewards must have shape (T,) with T >= 1, got {self.rewards.shape}")
        for name, expected_length in ("observations", len(self) + 1), ("actions", len(self)):
            if (lengths := set(map(len, list_arrays(getattr(self, name))))) != {expected_length}:
                raise ValueError(f"{len(self)} rewards need {expected_length} {name}, got {sorted(lengths)}")
        steps = self.snapshot_steps
        if not isinstance(self.snapshots, Snapshot) or steps.shape != (len(self.snapshots),):
            raise ValueError(f"snapshots must be a Snapshot with one state for each of {steps.size} snapshot_steps")
        if (np.diff(steps, prepend=-1, append=len(self) + 1) <= 0).any():
            raise ValueError(f"snapshot_steps must increase within [0, {len(self)}], got {steps!r:.80}")
        if not (self.success in (0, 1) or np.isnan(self.success)):
            raise ValueError(f"success must be 1, 0 or NaN, got {self.success}")
        if self.action_repeat < 1:
            raise ValueError(f"action_repeat must be at least 1, got {self.action_repeat}")

    def __len__(self) -> int:
        return len(self.rewards)

    def __repr__(self) -> str:
        observations, actions = (
            map_batch(lambda part: list(np.shape(part)), batch) for batch in (self.observations, self.actions)
        )
        return (
            f"Trajectory(steps={len(self)}, observations={observations}, actions={actions}, "
            f"snapshots={len(self.snapshots)}, episode_return={self.episode_return:g}, success={self.success:g}, "
            f"terminated={self.terminated}, action_repeat={self.action_repeat})"
        )

    @property
    def episode_return(self) -> float:
        """The undiscounted sum of `rewards`."""
        return float(self.rewards.sum())

    def state_dict(self) -> dict[str, Any]:
        """Return the fields as a tree that a checkpoint can contain. Arrays are not copied."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @staticmethod
    def from_state_dict(state: dict[str, Any]) -> Trajectory:
        """Return the trajectory whose `state_dict` is `state`."""
        return Trajectory(**state)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the trajectory to a file, atomically."""
        write_tree(path, "trajectory", FORMAT, self.state_dict())

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Trajectory:
        """Read a file that `save` wrote. It runs no code; a damaged or foreign file raises `ValueError`."""
        state = read_tree(path, "trajectory", FORMAT)
        try:
            return Trajectory.from_state_dict(state)
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"{path} is not a readable trajectory file: {error!s:.200}") from None
