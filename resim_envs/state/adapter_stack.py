"""Snapshots of one environment with all its wrappers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from resim_envs.state import format_1
from resim_envs.state.action_replay import Backend
from resim_envs.state.adapter import STACK_ATTRIBUTE
from resim_envs.state.errors import MissingObjectError, SnapshotError
from resim_envs.state.frozen import freeze_value, thaw_value
from resim_envs.state.graph.handler import LoadOptions
from resim_envs.state.interception import Info, InterceptingStack
from resim_envs.state.observer import compute_observation
from resim_envs.state.pinning import find_parameter_paths, preserve_values
from resim_envs.state.record import Record, encode_delta
from resim_envs.state.rng import Brancher
from resim_envs.state.sub_env_protocols import SINGLE_INDEX


class RestoreOptions(NamedTuple):
    """The arguments of a restore that all sub-environments have in common."""

    learned: bool = False
    restore_parameters: bool = True
    is_restart: bool = False
    """Whether the episode continues even if the record is of its last step."""
    reset_elapsed_steps: bool = False
    preserves_shared: bool = False
    """Whether the objects that sub-environments share are preserved."""
    transaction: object = None
    """The token with which `roll_back` undoes the restore. Without one, the previous state is not saved."""


def get_stack(env: gym.Env[Any, Any]) -> Stack:
    """Return the stack of `env`. It is created once and stored on it; a copy or pickle of `env` leaves it behind."""
    stack = vars(env).get(STACK_ATTRIBUTE)
    if stack is None or stack.env is not env:
        stack = vars(env)[STACK_ATTRIBUTE] = Stack(env)
    return stack


class Stack(InterceptingStack):
    """Saves and restores an environment and its wrappers. Groups of sub-environments call its methods by name."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.shared_objects: dict[int, Any] = {}
        """The objects, by id, that other sub-environments refer to as well."""
        self._undo: tuple[object, Any] = None, None
        self._last_record: Any = None
        self._sent: tuple[int, Any] = 0, None

    def save(self, learned: bool = False, observation: Any = None, done: bool = False) -> Any:
        """Return a `Record`, or the row of a native task. A caller that knows the current observation passes it."""
        for adapter in self._start_checks:
            adapter.require_started()
        backend = self.select_backend()
        if self.in_rows:
            return self.base.env.get_rows(SINGLE_INDEX)[0].copy()
        record, previous, tracker = Record(self.signature, done=bool(done)), self._last_record, self._tracker
        if tracker is not None:
            if observation is None:
                record.done = tracker.episode_ended
            if info := tracker.last_info:
                info = {key: info[key] for key in info if key != "episode"} if "episode" in info else info
                record.info = freeze_value(info, previous and previous.info)
        is_recorded = tracker is not None and self.base.has_slow_observation and not self._above_tracker
        if is_recorded or not self._observes_exactly or backend is not Backend.GRAPH:
            observation = self.observe(strict=True) if observation is None else observation
            record.observation = freeze_value(observation, previous and previous.observation, "the observation")
        elif observation is None:
            for adapter in self._wrappers:
                adapter.check_observable()
        self._save_state(record, learned)
        if record.graph is not None:
            self.states.check_readable(record.graph)
        self._last_record = record
        return record

    def _save_state(self, record: Record, learned: bool) -> None:
        if self.backend is Backend.GRAPH:
            record.graph, record.extras = self.states.save()
        else:
            record.log, record.log_length = self._logger.get_position(self.base.name)
        if learned:
            record.learned = self.states.save_learned(), self._pins.get_paths(self.states.graph)

    def save_delta(self, learned: bool, base_number: int) -> tuple[int, Any]:
        """Like `save`, for a receiver that has the record with `base_number`. Return the new number and a delta."""
        (number, base), record = self._sent, self.save(learned)
        self._sent = number + 1, record
        return number + 1, record if self.in_rows else encode_delta(record, base if number == base_number else None)

    def restore(self, record: Any, seed: Any, goal: Any, options: RestoreOptions) -> tuple[Any, Info, bool, int]:
        """Load a compatible record. Return the observation, the info, whether it is done, and the replayed steps."""
        self.select_backend()
        is_scanned = self._begin_transaction(options.transaction)
        if self.in_rows:
            return self._restore_row(record, seed, goal, options)
        try:
            replayed_steps = self._load_record(record, seed, options, is_scanned)
        except MissingObjectError:
            if self.is_started() and (self._tracker is not None or self._last_record is not None):
                raise
            self.env.reset()  # An environment may create its simulator in its first reset.
            replayed_steps = self._load_record(record, seed, options, False)
        if isinstance(record, dict):
            record = format_1.convert_outputs(record, self.adapters, self.signature)
        if options.reset_elapsed_steps:
            self._reset_step_counters()
        if goal is not None:
            self._set_goal(goal)
        observation = self._get_restored_observation(record, goal is not None, options)
        if self.backend is not Backend.GRAPH and (seed is not None or goal is not None or options.reset_elapsed_steps):
            self._log_state()
        if options.is_restart and self.verifier and (step_count := self.verifier.schedule_audit(self)):
            self._audited_steps = step_count
            self._update_interception()
        info = self._get_restored_info(record, goal is not None)
        return *self._finish_restore(observation, info, record.done and not options.is_restart), replayed_steps

    def _restore_row(self, row: Any, seed: Any, goal: Any, options: RestoreOptions) -> tuple[Any, Info, bool, int]:
        task = self.base.env
        rows = task.reset_row_steps(row[None]) if options.reset_elapsed_steps else row[None]
        seeds = None if seed is None else np.array([seed], np.uint64)
        observation, info = task.set_rows(SINGLE_INDEX, rows, seeds, None if goal is None else goal[None])
        if any(adapter.changes_observation for adapter in self._wrappers):
            observation = compute_observation(self.states, self._wrappers, observation)
        for adapter in self._wrappers:
            adapter.resume()
        return *self._finish_restore(observation, info, self.base.is_done()), 0

    def _load_record(self, record: Any, seed: Any, options: RestoreOptions, is_scanned: bool) -> int:
        """Load the state of `record`, apart from the parameters that `options` preserve. Return the replayed steps."""
        states = self.states
        brancher = None if seed is None else Brancher(seed, "spawn" in self.usage.code.used_names)
        learned = record.learned if options.learned and type(record) is Record else None
        paths = list(self._pins.get_paths(states.graph)) if learned is None or not options.restore_parameters else []
        if not options.restore_parameters:
            paths += find_parameter_paths(states.graph.scan(), self.usage.code)
        load_options = LoadOptions(brancher, preserves_models=not options.restore_parameters)
        load_options.preserved_ids = self.shared_objects.keys() if options.preserves_shared else ()
        replayed_steps = 0
        if type(record) is Record and record.log is not None:
            replayed_steps = self._replay_record(record, load_options, paths)
        elif self.backend is not Backend.GRAPH:
            raise SnapshotError(f"the snapshot has no action log, which {self.base.name} needs; save it again")
        else:
            with preserve_values(states.graph.roots, paths) if paths else contextlib.nullcontext(()) as preserved_ids:
                load_options.preserved_ids = (
                    {*load_options.preserved_ids, *preserved_ids} if preserved_ids else load_options.preserved_ids
                )
                if type(record) is not Record:
                    format_1.load_record(record, self.adapters, brancher, options.learned)
                    return 0
                states.load(record.graph, record.extras, load_options, is_scanned)  # type: ignore[arg-type]
        self.states.load_learned(learned and learned[0])
        if learned is not None and options.restore_parameters:
            self._pins.set_paths(self.states.graph, learned[1])
        return replayed_steps

    def _get_restored_observation(self, record: Record, has_new_goal: bool, options: RestoreOptions) -> Any:
        if has_new_goal:
            return self.observe(restart=True)
        is_stored = record.observation is not None and record.signature.view == self.signature.view
        is_outdated = self._is_normalized and not (options.learned and record.learned is not None)
        is_outdated |= options.reset_elapsed_steps and any(item.observes_elapsed_steps for item in self.adapters)
        if not is_stored or is_outdated:
            try:
                return self.observe()
            except SnapshotError:
                if not is_stored:
                    raise
        return thaw_value(record.observation, self.states.env_classes)

    def _get_restored_info(self, record: Record, has_new_goal: bool) -> Info:
        try:
            info = {} if record.info is None else thaw_value(record.info, self.states.env_classes)
        except MissingObjectError:
            info = {}
        if has_new_goal:  # The other entries may describe the old goal.
            info = {key: info[key] for key in info.keys() & {"action_mask"}}
        return self.base.info() | info

    def _finish_restore(self, observation: Any, info: Info, done: bool) -> tuple[Any, Info, bool]:
        for adapter in self._restore_hooks:
            adapter.finish_restore(observation, done)
        if self._tracker is not None:
            self._tracker.last_info = info
        return observation, info, done

    def _begin_transaction(self, transaction: object) -> bool:
        """Save what `roll_back` needs. Return whether that has scanned the graph."""
        self._undo = None, None
        if transaction is None:
            return False
        tracker = self._tracker
        outputs = (tracker.last_observation, tracker.last_info, tracker.episode_ended) if tracker else None
        if self.in_rows:
            with contextlib.suppress(gym.error.ResetNeeded):
                self._undo = transaction, (self.base.env.get_rows(SINGLE_INDEX).copy(), outputs)
            return False
        record = Record(self.signature)
        try:
            self._save_state(record, learned=True)
        except Exception:  # An environment that was never reset may fail in any way, and has no state to lose.
            return False
        self._undo = transaction, (record, outputs)
        return record.graph is not None

    def roll_back(self, transaction: object) -> None:
        """Undo the restore or goal change that had the token `transaction`, if it has reached this stack."""
        if self._undo[0] != transaction:
            return
        (record, outputs), self._undo = self._undo[1], (None, None)
        if self.in_rows:
            self.base.env.set_rows(SINGLE_INDEX, record)
        else:
            record.signature = record.signature._replace(view=("unknown",))
            self._load_record(record, None, RestoreOptions(learned=True), False)
        if outputs is not None:
            self._finish_restore(*outputs)

    def switch_goal(self, goal: NDArray[Any], transaction: object) -> Any:
        """Change the goal in mid-episode, and return the new observation."""
        self._begin_transaction(transaction if self.backend is not None else None)
        self.observe()  # If this raises, the goal is unchanged.
        self._set_goal(goal)
        return self._publish_change(self.observe(restart=False))

    def _set_goal(self, goal: NDArray[Any]) -> None:
        goal = np.array(goal, self.base.desired_goal().dtype)
        frozen_goal = freeze_value(goal)
        self.base.set_goal(goal)
        self._logger.add_event("goal", frozen_goal)

    def reset_elapsed_steps(self) -> Any:
        """Give the episode its full time limit again, and return the observation."""
        if not self.usage.is_stock:
            self.states.graph.scan()
        self._reset_step_counters()
        is_observed = any(adapter.observes_elapsed_steps for adapter in self.adapters)
        return self._publish_change(self.observe(strict=not is_observed))

    def _reset_step_counters(self) -> None:
        for adapter in (*self.adapters, *self.states.get_nested_adapters()):
            adapter.reset_elapsed_steps()

    def _publish_change(self, observation: Any) -> Any:
        self._log_state()
        if self._tracker is not None and not any(adapter.changes_observation for adapter in self._above_tracker):
            self._tracker.last_observation = observation
        return observation


def call_stack_in_worker(env: Any, method: str, arguments: Iterable[Any]) -> tuple[Any, Exception | None]:
    """Return the result and the error of `method` of the stack of `env`. Raising the error would end the worker."""
    try:
        return getattr(get_stack(env), method)(*arguments), None
    except Exception as error:
        return None, error
