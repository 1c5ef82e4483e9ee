"""Restarts along given trajectories, from their ends backward."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from resim_envs.curriculum.history import History
from resim_envs.curriculum.starts import Starts
from resim_envs.curriculum.strategy import Strategy, validate_ranges
from resim_envs.state import Snapshot
from resim_envs.state.trajectory import Trajectory

DEFAULT_MAX_TRAJECTORIES = 20
MIN_STAGED_LENGTH, MIN_MEAN_STAGE_LENGTH = 200, 50
_IDS_PER_TRAJECTORY = 2**32  # a start's id is `trajectory_id * _IDS_PER_TRAJECTORY + snapshot_index`
_RETURN_ROUNDING = 1e-6  # relative; absorbs float32 rewards and the order of summation


@dataclasses.dataclass
class _Progress:
    """A trajectory, and how far its restarts have come."""

    trajectory: Trajectory
    windows: list[range]
    """The ranges of snapshot indices from which restarts are sampled, in the order in which they are learned."""
    stage_ends: list[int]
    """The steps that follow each stage's reward; empty if the trajectory is learned in one piece."""
    window_index: int = 0
    success_streak: int = 0
    """Negative for consecutive failures."""
    passed_indices: Sequence[int] = ()
    """The snapshot indices of the windows before `window_index`."""
    passed_step_count: int = 0

    def select_window(self, window_index: int) -> None:
        """Move the frontier to a window, or with `len(windows)` mark the trajectory as complete."""
        self.window_index, self.success_streak = min(max(window_index, 0), len(self.windows)), 0
        self.passed_indices = indices = sorted(itertools.chain(*self.windows[: self.window_index]))
        self.passed_step_count = np.diff(self.trajectory.snapshot_steps, append=len(self.trajectory))[indices].sum()

    @property
    def is_complete(self) -> bool:
        return self.window_index == len(self.windows)

    @property
    def frontier(self) -> int:
        return 0 if self.is_complete else int(self.trajectory.snapshot_steps[self.windows[self.window_index].start])

    def find_end_step(self, step: int) -> int:
        """Return the step up to which a restart at `step` has to match the trajectory."""
        return next((end_step for end_step in self.stage_ends if end_step > step), len(self.trajectory))


class BackwardCurriculum(Strategy):
    """Restarts on trajectories, at a frontier that moves toward the first step as the agent succeeds from there.

    A restart samples a trajectory, then a snapshot between its frontier and its previous frontier. On a trajectory that
    ends in success, the restart must meet the success criterion. On any other, it must earn the return that the
    trajectory earned from there. A trajectory is complete once the restarts at its first snapshot succeed.

    A trajectory without success that has more than 200 steps, and at least 50 for each reward, is learned in stages:
    the frontier moves from its first reward back to the start, then from the second back to the first, and so on. A
    restart then has to earn only the next reward.

    Args:
        trajectories: The initial trajectories. Without any, episodes begin with the task's reset.
        frontier_step: The fraction of a trajectory by which its frontier moves, or else by one snapshot.
        required_successes: The consecutive successes that move a frontier.
        many_trajectories: From this number of trajectories on, one success moves a frontier.
        max_failures: The consecutive failures that move a frontier toward the end again, as when luck has moved it.
        rehearsal_distance: Once a frontier has passed more steps than this, half of the restarts are sampled among
            them. Episodes from the frontier seldom get so far, and the agent would forget how to go on.
        step_factor: A restart is truncated after this multiple of the trajectory's remaining steps, plus `extra_steps`.
        extra_steps: See `step_factor`. The task's time limit applies as well.
        return_tolerance: The fraction of the trajectory's return by which a successful restart may fall short.
        restart_probability: The probability of a restart instead of the task's reset, on an incomplete trajectory.
        complete_restart_probability: The probability that a complete trajectory gives a restart at a uniformly sampled
            snapshot instead of the task's reset. By default 0 if it succeeded or terminated, and 1 otherwise.
        reset_elapsed_steps: Whether a restart gets the task's full time limit.
        max_trajectories: Beyond this number, `add_trajectories` evicts the oldest. By default 20, or the number of
            initial trajectories if that is greater.
    """

    name = "backward"
    reads = ()
    restarts_inside_episodes = True
    chooses_per_episode = True

    def __init__(
        self,
        trajectories: Trajectory | Iterable[Trajectory] = (),
        *,
        frontier_step: float = 0.1,
        required_successes: int = 3,
        many_trajectories: int = 5,
        max_failures: int = 16,
        rehearsal_distance: int = 200,
        step_factor: float = 2.0,
        extra_steps: int = 10,
        return_tolerance: float = 0.0,
        restart_probability: float = 1.0,
        complete_restart_probability: float | None = None,
        reset_elapsed_steps: bool = True,
        max_trajectories: int | None = None,
    ) -> None:
        trajectories = _validate_trajectories(trajectories)
        if max_trajectories is None:
            max_trajectories = max(DEFAULT_MAX_TRAJECTORIES, len(trajectories))
        validate_ranges(
            ("frontier_step", frontier_step, 0, 1),
            ("required_successes", required_successes, 1, math.inf),
            ("many_trajectories", many_trajectories, 1, math.inf),
            ("max_failures", max_failures, 1, math.inf),
            ("rehearsal_distance", rehearsal_distance, 1, math.inf),
            ("step_factor", step_factor, 1, 1e6),
            ("extra_steps", extra_steps, 0, 1e12),
            ("return_tolerance", return_tolerance, 0, 1),
            ("restart_probability", restart_probability, 0, 1),
            ("complete_restart_probability", complete_restart_probability or 0, 0, 1),
            ("max_trajectories", max_trajectories, max(1, len(trajectories)), math.inf),
        )
        self.frontier_step, self.required_successes = frontier_step, required_successes
        self.many_trajectories, self.max_trajectories = many_trajectories, max_trajectories
        self.max_failures, self.rehearsal_distance = max_failures, rehearsal_distance
        self.step_factor, self.extra_steps = step_factor, extra_steps
        self.return_tolerance, self.complete_restart_probability = return_tolerance, complete_restart_probability
        self.restart_probability, self.reset_elapsed_steps = restart_probability, reset_elapsed_steps
        self._progress: dict[int, _Progress] = {}  # by trajectory id, oldest first
        self.add_trajectories(trajectories)

    @property
    def trajectories(self) -> list[Trajectory]:
        """The stored trajectories, oldest first."""
        return [progress.trajectory for progress in self._progress.values()]

    @property
    def frontiers(self) -> NDArray[np.int64]:
        """For each of `trajectories`, the earliest step at which episodes restart."""
        return np.array([progress.frontier for progress in self._progress.values()], np.int64)

    @property
    def has_stages(self) -> bool:
        """Whether there are trajectories, and all are learned one reward at a time."""
        return bool(self._progress) and all(progress.stage_ends for progress in self._progress.values())

    @property
    def is_complete(self) -> NDArray[np.bool_]:
        """For each of `trajectories`, whether the restarts at its first snapshot have succeeded."""
        return np.array([progress.is_complete for progress in self._progress.values()], np.bool_)

    def add_trajectories(self, trajectories: Trajectory | Iterable[Trajectory]) -> None:
        """Add trajectories, each with its frontier near its end. They are used from the next episode on."""
        for trajectory in _validate_trajectories(trajectories):
            self._progress[next(reversed(self._progress), -1) + 1] = self._make_progress(trajectory)
            if len(self._progress) > self.max_trajectories:
                del self._progress[next(iter(self._progress))]

    def choose(self, history: History, count: int, rng: np.random.Generator) -> Starts | None:
        """Move the frontiers by the outcomes of earlier restarts, and return `count` new restarts."""
        outcomes = history.outcomes
        columns = (outcomes.start, outcomes.returns, outcomes.lengths, outcomes.terminated, outcomes.success)
        for outcome in zip(*(column.tolist() for column in columns), strict=True):
            self._record_outcome(*outcome)
        if not self._progress:
            return None
        trajectory_ids = next(iter(self._progress)) + rng.integers(len(self._progress), size=count)
        samples = map(self._sample_start, trajectory_ids.tolist(), rng.random(count).tolist())
        snapshots, ids, max_steps, probabilities = zip(*samples, strict=True)
        return Starts(
            Snapshot.concatenate(snapshots),
            max_steps=np.array(max_steps),
            reset_elapsed_steps=self.reset_elapsed_steps,
            task_reset_probability=np.array(probabilities),
            ids=np.array(ids),
        )

    def get_snapshot(self) -> dict[int, dict[str, Any]]:
        """Return the trajectories and their frontiers. The trajectories are immutable, and are not copied."""
        return {
            trajectory_id: {
                "trajectory": progress.trajectory.state_dict(),
                "window_index": progress.window_index,
                "success_streak": progress.success_streak,
            }
            for trajectory_id, progress in self._progress.items()
        }

    def set_snapshot(self, data: dict[int, dict[str, Any]]) -> None:
        """Replace the trajectories and their frontiers with those that `get_snapshot` returned."""
        self._progress = {}
        for trajectory_id, fields in data.items():
            progress = self._make_progress(Trajectory.from_state_dict(fields["trajectory"]))
            progress.select_window(fields["window_index"])
            progress.success_streak, self._progress[trajectory_id] = fields["success_streak"], progress

    def reset_state(self, initial_state: Any) -> None:
        """Move every frontier back to the end of its trajectory. Added trajectories stay."""
        self._progress = dict(enumerate(map(self._make_progress, self.trajectories)))

    def _make_progress(self, trajectory: Trajectory) -> _Progress:
        stage_ends, steps, windows = _find_stage_ends(trajectory), trajectory.snapshot_steps, []
        for first_step, end_step in itertools.pairwise([0, *(stage_ends or [len(trajectory)])]):
            first_index, stop = steps.searchsorted([first_step, end_step]).tolist()
            frontier, distance = end_step, math.ceil(self.frontier_step * (end_step - first_step))
            while stop > first_index:
                start = min(max(int(steps.searchsorted(frontier - distance)), first_index), stop - 1)
                windows.append(range(start, stop))
                frontier, stop = steps[start], start
        return _Progress(trajectory, windows, stage_ends)

    def _sample_start(self, trajectory_id: int, uniform: float) -> tuple[Snapshot, int, int, float]:
        """Return a start's snapshot, id, `max_steps` and `task_reset_probability`, given a `uniform` in [0, 1)."""
        progress = self._progress[trajectory_id]
        trajectory, restart_probability = progress.trajectory, self.restart_probability
        index = self._sample_index(progress, uniform)
        if progress.is_complete and self.complete_restart_probability is not None:
            restart_probability = self.complete_restart_probability
        elif progress.is_complete and (trajectory.success == 1 or trajectory.terminated):
            restart_probability = 0.0
        step = int(trajectory.snapshot_steps[index])
        rewards = trajectory.rewards[step : progress.find_end_step(step)]
        max_steps: float = len(rewards)
        # Where steps cost reward, a longer episode could never match the trajectory's return.
        if trajectory.success == 1 or rewards.sum() >= 0:
            max_steps = self.step_factor * max_steps + self.extra_steps
        start_id = trajectory_id * _IDS_PER_TRAJECTORY + index
        return trajectory.snapshots[index], start_id, math.ceil(max_steps), 1 - restart_probability

    def _sample_index(self, progress: _Progress, uniform: float) -> int:
        """Return the index of a snapshot in the current window or, as a rehearsal, in those before it."""
        indices = progress.passed_indices if progress.is_complete else progress.windows[progress.window_index]
        if not progress.is_complete and progress.passed_step_count > self.rehearsal_distance:
            indices, uniform = indices if uniform < 0.5 else progress.passed_indices, 2 * uniform % 1
        return indices[int(uniform * len(indices))]

    def _record_outcome(
        self, start_id: int, episode_return: float, length: int, terminated: bool, success: float
    ) -> None:
        trajectory_id, index = divmod(start_id, _IDS_PER_TRAJECTORY)
        progress = self._progress.get(trajectory_id)
        if progress is None or progress.is_complete or index not in progress.windows[progress.window_index]:
            return  # the trajectory was evicted, or its frontier moved, while the episode ran
        step = int(progress.trajectory.snapshot_steps[index])
        succeeded = self._has_succeeded(progress, step, episode_return, length, terminated, success)
        streak = progress.success_streak
        progress.success_streak = streak = max(streak, 0) + 1 if succeeded else min(streak, 0) - 1
        if streak >= (1 if len(self._progress) >= self.many_trajectories else self.required_successes):
            progress.select_window(progress.window_index + 1)
        elif streak <= -self.max_failures:
            progress.select_window(progress.window_index - 1)

    def _has_succeeded(
        self, progress: _Progress, step: int, episode_return: float, length: int, terminated: bool, success: float
    ) -> bool:
        """Return whether an episode that restarted at `step` of the trajectory counts as a success."""
        trajectory = progress.trajectory
        if trajectory.success == 1 and not math.isnan(success):
            return success == 1
        if trajectory.success == 1 and trajectory.terminated:
            # The curriculum has no outcome to report, so the episode must end as the trajectory did.
            return terminated and (episode_return > 0 or trajectory.rewards[-1] <= 0)
        rewards = trajectory.rewards[step : progress.find_end_step(step)]
        if not (terminated or trajectory.terminated or trajectory.success == 1 or progress.stage_ends):
            # The task's time limit may be shorter than the rest of the trajectory.
            rewards = rewards[:length]
        expected_return = rewards.sum()
        tolerance = self.return_tolerance * abs(expected_return) + _RETURN_ROUNDING * np.abs(rewards).sum()
        return episode_return >= expected_return - tolerance


def _find_stage_ends(trajectory: Trajectory) -> list[int]:
    """Return the step after each positive reward, or [] unless the trajectory is long and its rewards are far apart."""
    end_steps = (1 + np.flatnonzero(trajectory.rewards > 0)).tolist()
    is_long = len(trajectory) > max(MIN_STAGED_LENGTH, MIN_MEAN_STAGE_LENGTH * len(end_steps))
    has_restart = bool(end_steps) and trajectory.snapshot_steps[0] < end_steps[-1]
    return end_steps if is_long and has_restart and trajectory.success != 1 else []


def _validate_trajectories(trajectories: Trajectory | Iterable[Trajectory]) -> list[Trajectory]:
    trajectories = [trajectories] if isinstance(trajectories, Trajectory) else list(trajectories)
    for index, trajectory in enumerate(trajectories):
        if not isinstance(trajectory, Trajectory):
            raise TypeError(f"expected Trajectory objects, got {trajectory!r:.80}; read a file with Trajectory.load")
        if not trajectory.snapshot_steps.searchsorted(len(trajectory)):
            raise ValueError(f"trajectory {index} has no snapshot before its last step, so it offers no restart")
    return trajectories
