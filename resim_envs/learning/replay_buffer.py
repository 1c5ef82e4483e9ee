"""A replay buffer for mixed Monte Carlo Q-learning, which computes pellet rewards at sampling time."""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray

from resim_envs.learning.frames import EnvIndices, Frames
from resim_envs.learning.ring_buffer import Columns, EpisodeRing, Positions

Floats = NDArray[np.float32]
NO_PELLET = -1
MIN_DISCOUNT = 1e-4
"""Rewards and values with a smaller discount are omitted from a Monte Carlo return."""


class ReplayBatch(NamedTuple):
    """B sampled transitions, as arrays or tensors.

    `stacks` and `pellets` contain the B states, then their B successors, then the last stored state of the episode of
    each transition in `bootstrap_rows`.
    """

    stacks: Any
    pellets: Any
    actions: Any
    rewards: Any
    discounts: Any
    """Gamma, or 0 where the transition terminates the episode."""
    returns: Any
    """The discounted rewards up to the last stored state of the episode."""
    bootstrap_rows: Any
    """The transitions whose episode was truncated or still runs, so that their return lacks the last state's value."""
    bootstrap_discounts: Any


class Replay(EpisodeRing):
    """Stores each frame of `members` sub-environments once, and the step at which an episode collected each pellet.

    On a GPU `device`, stacks are tensors on it, and every batch has the same shapes: `bootstrap_rows` lists all
    transitions, with a discount of 0 where the return is complete.
    """

    rewards: Floats
    """The task's reward on reaching the frame."""
    returns: Floats
    """The task's discounted rewards since the frame."""
    terminated: NDArray[np.bool_]
    """By episode: whether it has terminated."""
    collected: NDArray[np.int32]
    """By episode and pellet: 1 + the age at which it was collected, or 0."""

    def __init__(
        self,
        space: gym.spaces.Box,
        members: int,
        size: int,
        gamma: float,
        stack: int = 1,
        pellets: int = 0,
        device: str | torch.device = "cpu",
    ) -> None:
        columns: Columns = dict.fromkeys(("rewards", "returns"), ((), np.float32))
        columns |= {"terminated": ((), bool), "collected": ((pellets,), np.int32)}
        super().__init__(space, members, size, columns, device)
        if not 1 <= stack < self.length // 2:
            raise ValueError(f"a stack of {stack} frames needs a buffer size of at least {2 * (stack + 1) * members}")
        self._gamma, self._lags = gamma, np.arange(stack)[::-1]
        discounts = gamma ** np.arange(self.length)
        self._discounts = discounts[discounts >= MIN_DISCOUNT].astype(np.float32)

    def start(self, env_indices: EnvIndices, frames: Frames, pellets: NDArray[np.intp]) -> None:
        """Store the first frames of new episodes, and the pellets of their starting partitions, which pay nothing."""
        slots = self.begin_episodes(env_indices, frames)
        self.collected[self.episodes[slots]] = 0
        self._record_outcomes(slots, pellets, False)

    def add(
        self,
        env_indices: EnvIndices,
        frames: Frames,
        actions: NDArray[Any],
        rewards: NDArray[Any],
        terminated: NDArray[np.bool_],
        pellets: NDArray[np.intp],
    ) -> None:
        """Store one transition per sub-environment: the next frame, the task's reward, and a pellet or `NO_PELLET`."""
        slots = self.append_steps(env_indices, frames, actions)
        self.rewards[slots] = rewards
        self._record_outcomes(slots, pellets, terminated)
        for row in rewards.nonzero()[0]:
            discounts = self._discounts[: min(self.ages[slots[row]], self.length - 1)]
            earlier_positions = self.counts[env_indices[row]] - 2 - np.arange(len(discounts))
            self.returns[self.get_slots(env_indices[row], earlier_positions)] += rewards[row] * discounts

    def _record_outcomes(self, slots: Positions, pellets: NDArray[np.intp], terminated: Any) -> None:
        self.returns[slots] = 0
        self.terminated[self.episodes[slots]] = terminated
        if len(rows := (pellets != NO_PELLET).nonzero()[0]):
            self.collected[self.episodes[slots[rows]], pellets[rows]] = self.ages[slots[rows]] + 1

    def credit_pellet(self, pellet: int, frame: Frames) -> None:
        """Mark `pellet` as collected in every stored episode that reached `frame` exactly, at its first occurrence."""
        count = self.used_slot_count
        stored = self.frames[:count].reshape(count, -1).view(f"V{frame.nbytes}")[:, 0]
        slots = ((stored == np.void(frame.tobytes())) & (self.ages[:count] > 0)).nonzero()[0]
        slots = slots[self.ages[slots].argsort()]
        episodes, first_rows = np.unique(self.episodes[slots], return_index=True)
        self.collected[episodes, pellet] = self.ages[slots[first_rows]] + 1

    def get_latest_stacks(self) -> Any:
        """Return every sub-environment's current stack of frames."""
        return self._get_stacks(np.arange(self.num_envs), self.counts - 1)

    def _get_stacks(self, env_indices: EnvIndices, positions: Positions) -> Any:
        """Return the frames up to each position, oldest first, padded with the episode's first frame."""
        slots = self.get_slots(env_indices, positions)[:, None]
        if len(self._lags) > 1:
            lags = np.minimum(self._lags, self.ages[slots])
            slots = self.get_slots(env_indices[:, None], positions[:, None] - lags)
        return self.gather_frames(slots)

    def sample(self, count: int, rng: np.random.Generator, values: Floats, input_values: Floats) -> ReplayBatch:
        """Return `count` transitions, in which pellets pay `values` and, once collected, appear as `input_values`."""
        env_indices, positions, remaining = self.sample_positions(count, rng, history=len(self._lags) - 1)
        slots, next_slots = self.get_slots(env_indices, positions), self.get_slots(env_indices, positions + 1)
        episodes = self.episodes[slots]
        terminated = self.terminated[episodes]
        bootstrap_discounts = self._discounts.take(remaining, mode="clip")
        bootstrap_discounts[terminated | (remaining >= len(self._discounts))] = 0
        rows = bootstrap_discounts.nonzero()[0] if self._device_frames is None else np.arange(count)

        times = self.collected[episodes]
        ever_collected = times > 0
        delays = times - self.ages[slots, None] - 1  # steps until each pellet; 0 or less once it is collected
        pellet_discounts = (delays > 0) * np.float32(self._gamma) ** np.maximum(delays - 1, 0, dtype=np.float32)
        collected = [ever_collected & (delays <= 0), ever_collected & (delays <= 1), ever_collected[rows]]
        return ReplayBatch(
            stacks=self._get_stacks(
                np.concatenate([env_indices, env_indices, env_indices[rows]]),
                np.concatenate([positions, positions + 1, (positions + remaining)[rows]]),
            ),
            pellets=np.concatenate(collected) * input_values,
            actions=self.actions[next_slots].astype(np.int64),
            rewards=self.rewards[next_slots] + (delays == 1) @ values,
            discounts=np.float32(self._gamma) * ~(terminated & (remaining == 1)),
            returns=self.returns[slots] + pellet_discounts @ values,
            bootstrap_rows=rows,
            bootstrap_discounts=bootstrap_discounts[rows],
        )
