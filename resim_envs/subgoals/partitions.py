"""The subgoals, the partitions around them, and the trials of candidates."""

import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from resim_envs.learning.frames import EnvIndices, Frames
from resim_envs.state import Snapshot
from resim_envs.subgoals.admission import Evidence, Verdict, judge_candidate
from resim_envs.subgoals.candidates import Candidate, CandidateSearch, SaveFunction
from resim_envs.subgoals.distance import EffortDistance
from resim_envs.subgoals.effort import EffortModel
from resim_envs.subgoals.settings import SubgoalSettings


class Decision(NamedTuple):
    """Why a candidate was admitted or rejected."""

    step: int
    subgoal: int | None
    """The new subgoal's index, or None if the candidate was rejected."""
    nearest: int
    distance: float
    reason: str


@dataclass(eq=False)
class Trial:
    """A nominated candidate, whose frame is fixed until the verdict."""

    candidate: Candidate
    evidence: Evidence
    counted: NDArray[np.bool_]
    """The sub-environments whose episode began during the trial."""
    visited: NDArray[np.bool_]


class Partitions:
    """A state belongs to its nearest subgoal. Subgoal 0 is the first observed state; none is ever removed."""

    def __init__(self, model: EffortModel, num_envs: int, settings: SubgoalSettings) -> None:
        self._model, self._num_envs, self._settings = model, num_envs, settings
        self.frames: list[Frames] = []
        self.snapshots: list[Snapshot | None] = []
        self.decisions: list[Decision] = []
        self._search = CandidateSearch(num_envs, settings)
        self._trials: list[Trial] = []
        self._distance: EffortDistance | None = None
        self._period = float(settings.schedule_period if settings.admission == "schedule" else settings.review_period)
        self._next_review_step = settings.search_start + self._period

    def __len__(self) -> int:
        return len(self.frames)

    @property
    def is_full(self) -> bool:
        """Whether there are `max_subgoals` subgoals."""
        return len(self) >= self._settings.max_subgoals

    def add(self, frame: Frames, snapshot: Snapshot | None) -> None:
        """Make a state a subgoal, regardless of the admission rule. Raises `ValueError` beyond `max_subgoals`."""
        if self.is_full:
            raise ValueError(f"there are {len(self)} subgoals already; raise max_subgoals")
        self.frames.append(np.array(frame))
        self.snapshots.append(snapshot)
        self._search.reset_statistics()
        self.refresh_distances()

    def refresh_distances(self) -> None:
        """Remeasure the candidates, after a change of the effort model, the subgoals or the trials."""
        self._distance = None
        for trial in self._trials:
            (trial.candidate,) = self._remeasure([trial.candidate], target_count=len(self))
        self._search.remeasure_states(lambda states: self._remeasure(states, len(self) + len(self._trials)))

    def _remeasure(self, states: list[Candidate], target_count: int) -> list[Candidate]:
        """Return `states` with their nearest subgoal, and their distance to the first `target_count` targets."""
        if not states:
            return []
        distances = self._compute_distances(np.stack([state.frame for state in states]))
        return [
            state._replace(nearest=int(row[: len(self)].argmin()), distance=float(row[:target_count].min()))
            for state, row in zip(states, distances, strict=True)
        ]

    def _compute_distances(self, frames: Frames) -> NDArray[np.float32]:
        """Return the distances from each frame to the targets: the subgoals, then the candidates on trial."""
        if self._distance is None:
            targets = np.stack(self.frames + [trial.candidate.frame for trial in self._trials])
            self._distance = EffortDistance(self._model, targets[: len(self)], targets)
        return self._distance(frames)

    def find_nearest(self, frames: Frames) -> NDArray[np.intp]:
        """Return the partition of each frame, without side effects."""
        if len(self) == 1:
            return np.zeros(len(frames), np.intp)
        return self._compute_distances(frames)[:, : len(self)].argmin(1)

    def visit_states(
        self, env_indices: EnvIndices, frames: Frames, ages: NDArray[np.int64], save: SaveFunction
    ) -> NDArray[np.intp]:
        """Return the partitions of the current states, and record the states for the search and the trials."""
        distances = self._compute_distances(frames)
        nearest = distances[:, : len(self)].argmin(1)
        if not self.is_full:
            nearest_distances = distances[np.arange(len(env_indices)), nearest]
            is_recorded = np.ones(len(env_indices), np.bool_)
            for column, trial in enumerate(self._trials, len(self)):
                trial.visited[env_indices] |= distances[:, column] < nearest_distances
                # The distance rule tests the maximum of a sample, and one farther state would inflate its variance.
                is_recorded &= (nearest != trial.candidate.nearest) | (nearest_distances <= trial.candidate.distance)
            self._search.record_distances(nearest[is_recorded], nearest_distances[is_recorded])
            # A candidate on trial counts as a subgoal here, or the states around it would displace all others.
            self._search.offer_states(env_indices, frames, nearest, distances.min(1), ages, save)
        return nearest

    def begin_episode(self, env_index: int) -> None:
        """Count the sub-environment's new episode in the running trials."""
        for trial in self._trials:
            trial.counted[env_index], trial.visited[env_index] = True, False

    def end_episode(self, env_index: int, age: int, entered: NDArray[np.bool_], step: int) -> None:
        """Record an episode of `age` steps that entered the partitions in the mask `entered`, and judge the trials."""
        self._search.end_episode(env_index, age)
        for trial in self._trials:
            if trial.counted[env_index]:
                tail, episodes, visits, neighbor_visits = trial.evidence
                visits += int(trial.visited[env_index])
                neighbor_visits += int(entered[trial.candidate.nearest])
                trial.evidence = Evidence(tail, episodes + 1, visits, neighbor_visits)
        self._judge_trials(step)

    def nominate_candidates(self, step: int) -> None:
        """Start trials of the farthest states, if the period is over and fewer than `candidates` trials run."""
        if step < self._next_review_step or self.is_full:
            return
        occupied = {trial.candidate.nearest for trial in self._trials}
        new_candidates = self._search.pop_farthest(self._settings.candidates - len(self._trials), occupied)
        if not new_candidates:
            return
        # Rounding can put a subgoal's own frame at a distance above 0.
        new_candidates = [new for new in new_candidates if not np.array_equal(new.frame, self.frames[new.nearest])]
        self._trials += [Trial(new, Evidence(1.0), *np.zeros((2, self._num_envs), np.bool_)) for new in new_candidates]
        self.refresh_distances()
        if self._settings.admission == "schedule":
            self._period *= self._settings.schedule_growth
        self._next_review_step = step + self._period
        self._judge_trials(step)

    def _judge_trials(self, step: int) -> None:
        # An admission changes the partitions, so every trial is judged before any verdict is applied.
        verdicts = []
        for trial in self._trials:
            trial.evidence = trial.evidence._replace(tail=self._search.get_tail_probability(trial.candidate))
            if verdict := judge_candidate(trial.evidence, len(self), self._settings):
                verdicts.append((trial, trial.candidate, verdict))
        for trial, candidate, verdict in verdicts:
            if not self.is_full:
                self._trials.remove(trial)
                self._apply_verdict(candidate, verdict, step)

    def _apply_verdict(self, candidate: Candidate, verdict: Verdict, step: int) -> None:
        index, reason = len(self) if verdict.admitted else None, verdict.reason
        if verdict.admitted:
            self.add(candidate.frame, candidate.snapshot)
        else:
            if step < self._settings.effort_steps:  # the recorded distances are those of an older effort model
                self._search.reset_statistics()
            self.refresh_distances()
        if self.is_full:
            self._trials.clear()
            message = f"the limit of {len(self)} subgoals is reached, so no more are added"
            warnings.warn(f"{message}; training continues (max_subgoals sets the limit)", stacklevel=1)
            reason += f"; {message}"
        self.decisions.append(Decision(step, index, candidate.nearest, candidate.distance, reason))

    def state_dict(self) -> dict[str, Any]:
        """Return everything but the effort model, as arrays, numbers and snapshots."""
        return {
            "frames": self.frames,
            "snapshots": self.snapshots,
            "decisions": [tuple(decision) for decision in self.decisions],
            "search": self._search.state_dict(),
            "trials": [(tuple(t.candidate), tuple(t.evidence), t.counted, t.visited) for t in self._trials],
            "schedule": (self._period, self._next_review_step),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the subgoals, the decisions, the search and the trials from `state`."""
        self.frames, self.snapshots = state["frames"], state["snapshots"]
        self.decisions = [Decision(*decision) for decision in state["decisions"]]
        self._search.load_state_dict(state["search"])
        self._trials = [
            Trial(Candidate(*candidate), Evidence(*evidence), *masks) for candidate, evidence, *masks in state["trials"]
        ]
        self._period, self._next_review_step = state["schedule"]
        self._distance = None
