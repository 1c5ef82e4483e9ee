"""The newest episodes of several sub-environments, with each frame stored once."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray

from resim_envs.learning.frames import EnvIndices, Frames
from resim_envs.tasks.memory import require_memory

Positions = NDArray[np.int64]
Columns = dict[str, tuple[tuple[int, ...], Any]]
MIN_LENGTH = 16
MAX_SAMPLING_ATTEMPTS = 100


class EpisodeRing:
    """A ring buffer of `size` frames, split evenly between sub-environments. Running episodes can be sampled.

    A frame's *position* counts its sub-environment's frames from 0, and its *slot* is its index in every column. Memory
    is committed only as the ring fills. On a GPU `device`, a copy of the frames is stored there for `gather_frames`.
    """

    frames: Frames
    actions: NDArray[np.int32]
    """The action that led to the frame."""
    ages: NDArray[np.int32]
    """The steps between the episode's start and the frame."""
    episodes: NDArray[np.int64]
    """The index of the frame's episode in the columns that have one entry per episode."""
    newest: Positions
    """By episode: the position of its latest frame."""

    def __init__(
        self,
        space: gym.spaces.Box,
        num_envs: int,
        size: int,
        extra_columns: Columns | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        if size < MIN_LENGTH * num_envs:
            raise ValueError(
                f"a buffer size of {size} is too small for {num_envs} sub-environments; "
                f"give at least {MIN_LENGTH * num_envs}"
            )
        self.num_envs, self.length = num_envs, size // num_envs
        self._columns: Columns = {"frames": (space.shape, space.dtype), **(extra_columns or {})}
        self._columns |= dict.fromkeys(("actions", "ages"), ((), np.int32))
        self._columns |= dict.fromkeys(("episodes", "newest"), ((), np.int64))
        self.nbytes = size * sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in self._columns.values())
        require_memory(self.nbytes, f"a buffer of {size:,} steps", "the buffer size")
        for name, (shape, dtype) in self._columns.items():
            setattr(self, name, np.zeros((self.length * num_envs, *shape), dtype))
        self.counts = np.zeros(num_envs, np.int64)
        """The frames that each sub-environment has stored, overwritten ones included."""
        self._episode_counts = np.zeros(num_envs, np.int64)
        self._device_frames = None
        if torch.device(device).type != "cpu":
            self._device_frames = torch.empty_like(torch.from_numpy(self.frames), device=device)

    @property
    def used_slot_count(self) -> int:
        """The number of slots up to the last that is in use."""
        return min(int(self.counts.max()), self.length) * self.num_envs

    def get_slots(self, env_indices: EnvIndices, positions: Positions) -> Positions:
        """Return the slots of the sub-environments' frames at `positions`."""
        return positions % self.length * self.num_envs + env_indices

    def gather_frames(self, slots: Positions) -> Any:
        """Return the frames at `slots`: an array, or on a GPU a tensor."""
        return self.frames[slots] if self._device_frames is None else self._device_frames[self._upload(slots)]

    def _upload(self, array: NDArray[Any]) -> torch.Tensor:
        assert self._device_frames is not None
        return torch.from_numpy(array).to(self._device_frames.device, non_blocking=True)

    def begin_episodes(self, env_indices: EnvIndices, frames: Frames) -> Positions:
        """Store the first frames of new episodes, and return their slots."""
        episodes = self.get_slots(env_indices, self._episode_counts[env_indices])
        self._episode_counts[env_indices] += 1
        return self._append_frames(env_indices, frames, episodes, 0)

    def append_steps(self, env_indices: EnvIndices, frames: Frames, actions: NDArray[Any]) -> Positions:
        """Store the frames that `actions` led to, and return their slots."""
        previous = self.get_slots(env_indices, self.counts[env_indices] - 1)
        slots = self._append_frames(env_indices, frames, self.episodes[previous], self.ages[previous] + 1)
        self.actions[slots] = actions
        return slots

    def _append_frames(self, env_indices: EnvIndices, frames: Frames, episodes: Positions, ages: Any) -> Positions:
        positions = self.counts[env_indices]
        slots = self.get_slots(env_indices, positions)
        self.frames[slots], self.episodes[slots], self.ages[slots] = frames, episodes, ages
        self.newest[episodes] = positions
        self.counts[env_indices] = positions + 1
        if self._device_frames is not None:
            self._device_frames[self._upload(slots)] = self._upload(self.frames[slots])
        return slots

    def sample_positions(
        self, count: int, rng: np.random.Generator, history: int = 0
    ) -> tuple[EnvIndices, Positions, Positions]:
        """Sample `count` frames that have a successor. Return their sub-environments, positions and remaining steps.

        The `history` frames before each have not been overwritten. Raises `ValueError` if there is no such frame.
        """
        oldest = np.where(self.counts > self.length, self.counts - self.length + history, 0)
        ends = (self.counts - oldest).cumsum()
        for _ in range(MAX_SAMPLING_ATTEMPTS if ends[-1] else 0):
            samples = rng.integers(ends[-1], size=2 * count)
            env_indices = ends.searchsorted(samples, side="right")
            positions = (self.counts - ends)[env_indices] + samples
            remaining = self.newest[self.episodes[self.get_slots(env_indices, positions)]] - positions
            if len(valid := remaining.nonzero()[0]):
                valid = valid[:count] if len(valid) >= count else np.resize(valid, count)
                return env_indices[valid], positions[valid], remaining[valid]
        raise ValueError("the buffer contains no transition; add steps before sampling")

    def state_dict(self) -> dict[str, Any]:
        """Return views of the used slots, for a checkpoint."""
        columns = {name: getattr(self, name)[: self.used_slot_count] for name in self._columns}
        return {"counts": self.counts, "begun": self._episode_counts, "columns": columns}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the buffer from `state`, and remove the columns from it so that no large array exists twice."""
        self.counts, self._episode_counts = state["counts"], state["begun"]
        for name in self._columns:
            saved = state["columns"].pop(name)
            if len(saved) == self.length * self.num_envs:
                setattr(self, name, saved)
            else:
                getattr(self, name)[: len(saved)] = saved
        if self._device_frames is not None:
            self._device_frames[: self.used_slot_count] = torch.from_numpy(self.frames[: self.used_slot_count])
