"""Records the steps, calls the strategies when they are due, and stores their starts."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv
from numpy.typing import ArrayLike, NDArray

from resim_envs.curriculum.assignments import Assignments
from resim_envs.curriculum.episode_tracker import EpisodeTracker
from resim_envs.curriculum.history import History, HistoryScope
from resim_envs.curriculum.roles import Role, allocate_roles
from resim_envs.curriculum.step_buffer import StepBuffer
from resim_envs.curriculum.strategy import Strategy
from resim_envs.curriculum.update_monitor import UPDATE_ADVICE, UpdateMonitor
from resim_envs.state.sub_env_protocols import SubEnvAccess
from resim_envs.tasks.success import SuccessCriterion

_SEED_PREFIX = 0x7E51  # separates the curriculum's RNG from those of environments with the same seed


class Planner:
    """Everything that a curriculum knows apart from the autoreset state of its sub-environments.

    *Eager* roles choose whenever an episode that they read ends. *Deferred* roles wait for `update`.
    """

    last_history: History | None
    steps_since_update: int
    _stored_steps: int

    def __init__(
        self,
        envs: VectorEnv,
        access: SubEnvAccess,
        fractions: Mapping[Strategy, float],
        *,
        repeats: int | None,
        self_refresh: bool,
        success_criterion: SuccessCriterion,
        history_limit: int,
    ) -> None:
        self._access, self._num_envs, self._action_space = access, envs.num_envs, envs.single_action_space
        self._repeats, self._success_criterion, self._history_limit = repeats, success_criterion, history_limit
        for strategy in fractions:
            if (strategy.needs_goals or strategy.needs_achieved_goals) and not access.has_goals:
                raise ValueError(
                    f"the strategy {strategy.name!r} needs a task with achieved_goal, desired_goal and set_goal; "
                    "the algos 's' and 'uniform' work without goals"
                )
        self.roles = allocate_roles(fractions, envs.num_envs)
        self._eager_roles: list[Role] = []
        self._deferred_roles: list[Role] = []
        is_trigger = np.zeros(envs.num_envs, np.bool_)
        for role in self.roles:
            if role.strategy.chooses_per_episode or (self_refresh and not role.strategy.needs_advantages):
                self._eager_roles.append(role)
                triggers = role.scope.is_read.copy()
                triggers[role.indices] |= role.strategy.chooses_per_episode
                is_trigger |= triggers if triggers.any() else True
            else:
                self._deferred_roles.append(role)
        self._trigger_indices = frozenset(is_trigger.nonzero()[0].tolist())  # their episodes make eager roles choose
        self._stores_until_update = bool(self._deferred_roles) or not self_refresh
        self.update_monitor = UpdateMonitor([role.strategy.name for role in self._deferred_roles], history_limit)
        self._empty_scope = HistoryScope(np.zeros(envs.num_envs, np.bool_), frozenset())
        self.is_suspended = False
        self._initial_states = [strategy.get_snapshot() for strategy in fractions]
        self._initialize(np.random.default_rng())

    def handle_full_reset(self, seed: Any) -> None:
        """Discard the steps since the last `update`. With a `seed` or seeds, discard all state, unless suspended."""
        self.update_monitor.count_discarded_steps(self.steps_since_update)
        if seed is None or self.is_suspended:
            self._refresh_eager_roles()
            self._discard_history()
            self.steps_since_update = 0
        else:
            seeds = [int(value) for value in (seed if np.ndim(seed) else [seed]) if value is not None]
            for role, initial_state in zip(self.roles, self._initial_states, strict=True):
                role.strategy.reset_state(initial_state)
                role.starts, role.first_id, role.assigned_count = None, 0, 0
            self._initialize(np.random.default_rng([_SEED_PREFIX, *seeds] if seeds else None))
        if roles := [role for role in self._eager_roles if role.strategy.chooses_per_episode]:
            self._refresh_roles(roles)

    def prepare_step(self, actions: Any) -> None:
        """Record the data from before a step. Raises `RuntimeError` if a deferred role's history is at its limit."""
        if self.is_suspended:
            return
        if self._stored_steps >= self._history_limit:
            if self._deferred_roles:
                self.update_monitor.is_enabled = False
                raise RuntimeError(
                    f"{self._history_limit} steps have passed without update(), which the strategy "
                    f"{self._deferred_roles[0].strategy.name!r} waits for; {UPDATE_ADVICE}, or raise history_limit"
                )
            self._refresh_eager_roles()
            self._discard_history()
        if self._buffer:
            self._buffer.prepare_row(actions)

    def record_step(self, rewards: NDArray[Any], autoreset_indices: NDArray[np.intp]) -> None:
        """Count a step, which the sub-environments `autoreset_indices` spent on an autoreset."""
        tracker = self.tracker
        tracker.step_count += 1
        tracker.returns += rewards
        if not self.is_suspended:
            self.steps_since_update += 1
            self._stored_steps += 1
            if self._buffer:
                self._buffer.commit_row(rewards, autoreset_indices)

    def finish_episodes(
        self,
        indices: NDArray[np.intp],
        cutoff_indices: NDArray[np.intp],
        rewards: NDArray[Any],
        terminated: NDArray[np.bool_],
        info: dict[str, Any],
    ) -> dict[str, Any]:
        """Finish the episodes of `indices`, of which `cutoff_indices` reached `max_steps`, and return their metrics."""
        tracker = self.tracker
        metrics = tracker.summarize_episodes(rewards, terminated, info)
        if self.is_suspended:
            return metrics
        tracker.store_episodes(indices, metrics, terminated, tracker.read_final_goals(indices, info, cutoff_indices))
        self.update_monitor.has_finished_episodes = True
        if self._buffer:
            self._buffer.mark_ends(indices)
        if self._eager_roles and not self._trigger_indices.isdisjoint(indices.tolist()):
            self._refresh_eager_roles()
            if not self._stores_until_update:
                self._discard_history()
        return metrics

    def begin_episodes(self, indices: NDArray[np.intp], start_ids: NDArray[np.int64] | int) -> None:
        """Begin episodes at the current states of the sub-environments `indices`."""
        self.tracker.begin_episodes(indices, start_ids)
        if self._buffer:
            self._buffer.mark_begins(indices)

    def update(self, advantages: ArrayLike | None) -> None:
        """Let every role choose."""
        validated_advantages = self._validate_advantages(advantages)
        self.update_monitor.is_enabled = False
        if self._stored_steps:
            self._refresh_eager_roles()
            roles = self._deferred_roles
            self.last_history = self._refresh_roles(roles, advantages=validated_advantages if roles else None)
        self._discard_history()
        self.steps_since_update = 0

    def get_snapshot(self) -> dict[str, Any]:
        """Return the planner's state as serializable data."""
        return {
            "counters": (self.steps_since_update, self._stored_steps, self._first_unread_row, self._first_unread_batch),
            "rng": copy.deepcopy(self.rng),
            "ledger": self.tracker.get_snapshot(),
            "assignments": self.assignments.get_snapshot(),
            "tape": self._buffer and self._buffer.get_snapshot(),
            "strategies": [role.strategy.get_snapshot() for role in self.roles],
        }

    def set_snapshot(self, data: dict[str, Any]) -> None:
        """Restore the state that `get_snapshot` returned."""
        self._initialize(copy.deepcopy(data["rng"]))
        self.steps_since_update, self._stored_steps, self._first_unread_row, self._first_unread_batch = data["counters"]
        self.tracker.set_snapshot(data["ledger"])
        self.assignments.set_snapshot(data["assignments"])
        if self._buffer:
            self._buffer.set_snapshot(data["tape"])
        for role, state in zip(self.roles, data["strategies"], strict=True):
            role.strategy.set_snapshot(state)
        if any(role.starts for role in self._deferred_roles):  # `update` was called before the snapshot
            self.update_monitor.is_enabled = False

    def _initialize(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.tracker = EpisodeTracker(self._access, self._num_envs, self._success_criterion, bool(self.roles))
        self.assignments = Assignments(self._access, self.roles, self._num_envs, self._repeats)
        records_steps = any(role.scope.fields and role.scope.is_read.any() for role in self.roles)
        self._buffer = StepBuffer(self._access, self.roles, self._action_space) if records_steps else None
        self.last_history = None
        self.steps_since_update = 0  # or since the last full reset
        self._stored_steps = 0  # how many of those steps the history still contains
        self._first_unread_row = self._first_unread_batch = 0  # where the next history of the eager roles begins

    def _discard_history(self) -> None:
        self._stored_steps = self._first_unread_row = self._first_unread_batch = 0
        self.tracker.finished = []
        if self._buffer:
            self._buffer.clear()

    def _refresh_eager_roles(self) -> None:
        if self._eager_roles and self._first_unread_row < self._stored_steps:
            self._refresh_roles(self._eager_roles, self._first_unread_row, self._first_unread_batch)
            self._first_unread_row, self._first_unread_batch = self._stored_steps, len(self.tracker.finished)

    def _refresh_roles(
        self, roles: list[Role], first_row: int = 0, first_batch: int = 0, advantages: NDArray[np.float64] | None = None
    ) -> History:
        """Let `roles` choose from the history that begins at `first_row` and `first_batch`, and return that history."""
        distance, to_snapshot, buffer = self._access.goal_distance, self._access.to_snapshot, self._buffer
        episodes, steps = self.tracker.get_episodes(first_batch), buffer.get_steps(first_row) if buffer else None
        for role in roles:
            history = History(episodes, distance, role.scope, steps, advantages, to_snapshot)
            count = self.assignments.count_required_starts(role, episodes.member)
            if (starts := role.strategy.choose(history, count, self.rng)) is not None:
                self.assignments.set_starts(role, starts)
        return History(
            episodes, distance, buffer.scope if buffer else self._empty_scope, steps, advantages, to_snapshot
        )

    def _validate_advantages(self, advantages: ArrayLike | None) -> NDArray[np.float64] | None:
        if advantages is None:
            for role in self.roles:
                if role.strategy.needs_advantages:
                    raise ValueError(f"update() needs advantages, because the strategy {role.strategy.name!r} does")
            return None
        array = np.asarray(advantages, np.float64)
        if array.shape != (expected_shape := (self.steps_since_update, self._num_envs)):
            raise ValueError(
                f"advantages must have shape {expected_shape}, a row for each step() since the last update() or "
                f"reset(); got {array.shape}"
            )
        if np.count_nonzero(np.isfinite(array)) < array.size:
            row, column = np.argwhere(~np.isfinite(array))[0]
            raise ValueError(f"advantages must be finite, got {array[row, column]} in row {row}, column {column}")
        return array
