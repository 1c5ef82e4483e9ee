"""The search for candidates: the states farthest from their nearest subgoal."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from resim_envs.learning.frames import EnvIndices, Frames
from resim_envs.state import Snapshot
from resim_envs.subgoals.admission import compute_tail_probability
from resim_envs.subgoals.settings import SubgoalSettings

SaveFunction = Callable[[int], Snapshot | None]
"""Returns a snapshot of the sub-environment with the given index, or None if snapshots are not stored."""


class Candidate(NamedTuple):
    """A state that may become a subgoal."""

    frame: Frames
    snapshot: Snapshot | None
    nearest: int
    distance: float
    age: int
    """The steps that its episode had taken."""


class CandidateSearch:
    """Stores the farthest state of each partition, and the statistics of the distances in it.

    A state is pending until its episode has run for `ending_margin` more steps.
    """

    def __init__(self, num_envs: int, settings: SubgoalSettings) -> None:
        self._ending_margin, self._candidate_count = settings.ending_margin, settings.candidates
        self._distance_sums = np.zeros((settings.max_subgoals, 3))
        self._thresholds = np.zeros((num_envs, settings.max_subgoals), np.float32)
        """By sub-environment and partition: the distance that a state must exceed to be stored."""
        self._farthest: dict[int, Candidate] = {}
        self._pending: dict[int, list[Candidate]] = {}

    def record_distances(self, nearest: NDArray[np.intp], distances: NDArray[np.float32]) -> None:
        """Add states' distances from their `nearest` subgoals to the statistics of those partitions."""
        np.add.at(self._distance_sums, nearest, distances[:, None].astype(np.float64) ** (0, 1, 2))

    def reset_statistics(self) -> None:
        """Discard the recorded distances."""
        self._distance_sums[:] = 0

    def get_tail_probability(self, candidate: Candidate) -> float:
        """Return the probability of a distance at least as great as the candidate's in its partition."""
        return compute_tail_probability(candidate.distance, *self._distance_sums[candidate.nearest].tolist())

    def offer_states(
        self,
        env_indices: EnvIndices,
        frames: Frames,
        nearest: NDArray[np.intp],
        distances: NDArray[np.float32],
        ages: NDArray[np.int64],
        save: SaveFunction,
    ) -> None:
        """Store those of the sub-environments' current states that can become candidates; only they call `save`."""
        for row in (distances > self._thresholds[env_indices, nearest]).nonzero()[0]:
            index = int(env_indices[row])
            state = Candidate(
                frames[row].copy(), save(index), int(nearest[row]), float(distances[row]), int(ages[index])
            )
            self._pending.setdefault(index, []).append(state)
            self._thresholds[index, state.nearest] = state.distance
        for index in list(self._pending):
            self._promote_pending(index, ages[index])

    def end_episode(self, env_index: int, age: int) -> None:
        """Discard the sub-environment's states within `ending_margin` steps of `age`."""
        self._promote_pending(env_index, age)
        if self._pending.pop(env_index, None):
            self._thresholds[env_index] = self._compute_shared_thresholds()

    def _promote_pending(self, env_index: int, age: int) -> None:
        pending = self._pending.get(env_index, [])
        while pending and pending[0].age + self._ending_margin <= age:
            if self._store_if_farthest(pending.pop(0)):
                np.maximum(self._thresholds, self._compute_shared_thresholds(), out=self._thresholds)
        if not pending:
            self._pending.pop(env_index, None)

    def _store_if_farthest(self, state: Candidate) -> bool:
        previous = self._farthest.get(state.nearest)
        if is_farthest := state.distance > (previous.distance if previous else 0):
            self._farthest[state.nearest] = state
        return is_farthest

    def _compute_shared_thresholds(self) -> NDArray[np.float32]:
        """Return, by partition, the distance that a state must exceed to be among the candidates."""
        thresholds = np.zeros_like(self._thresholds[0])
        thresholds[list(self._farthest)] = [state.distance for state in self._farthest.values()]
        return np.maximum(thresholds, np.sort(thresholds)[-min(self._candidate_count, len(thresholds))])

    def pop_farthest(self, count: int, excluded_partitions: Collection[int]) -> list[Candidate]:
        """Remove and return the `count` farthest states outside `excluded_partitions`, the farthest first."""
        eligible = [state for state in self._farthest.values() if state.nearest not in excluded_partitions]
        farthest = sorted(eligible, key=lambda state: -state.distance)[:count]
        return [self._farthest.pop(state.nearest) for state in farthest]

    def remeasure_states(self, remeasure: Callable[[list[Candidate]], list[Candidate]]) -> None:
        """Replace the stored states' partitions and distances by those that `remeasure` returns."""
        states, self._farthest = remeasure(list(self._farthest.values())), {}
        for state in states:
            self._store_if_farthest(state)
        self._pending = {index: remeasure(pending) for index, pending in self._pending.items()}
        self._thresholds[:] = self._compute_shared_thresholds()

    def state_dict(self) -> dict[str, Any]:
        """Return the statistics and the stored states."""
        return {
            "arrays": (self._distance_sums, self._thresholds),
            "farthest": [tuple(state) for state in self._farthest.values()],
            "waiting": {index: [tuple(state) for state in states] for index, states in self._pending.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the statistics and the stored states from `state`."""
        self._distance_sums, self._thresholds = state["arrays"]
        self._farthest = {candidate.nearest: candidate for candidate in map(Candidate._make, state["farthest"])}
        self._pending = {index: list(map(Candidate._make, states)) for index, states in state["waiting"].items()}
