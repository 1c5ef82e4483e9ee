"""The calls of a `Restorable` that snapshots must follow: for action replay, for pinned parameters, and for audits."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from typing import Any

from resim_envs.state.action_replay import MAX_EVENTS, ActionLogger, Backend, bypass_recorders
from resim_envs.state.errors import SnapshotError
from resim_envs.state.frozen import freeze_value, thaw_value
from resim_envs.state.graph.handler import LoadOptions
from resim_envs.state.graph.topology import GraphState
from resim_envs.state.layer_stack import LayerStack
from resim_envs.state.layer_states import SUB_ENV_TASKS
from resim_envs.state.pinning import PinnedParameters, preserve_values
from resim_envs.state.record import Record
from resim_envs.state.tree_nodes import is_same_tree

Info = dict[str, Any]
_MAX_SPECULATIVE_EVENTS = 2000
"""The length of a log that is stored only in case a first snapshot needs it."""


class InterceptingStack(LayerStack):
    """Selects the backend. While it needs to, it makes `restorable` call `run_step` and `run_reset`."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.backend: Backend | None = None
        self._logger = ActionLogger()
        self._pins = PinnedParameters(self.usage.code)
        self._watched_state: GraphState | None = None
        self._audited_steps = 0
        self._defers_rebuilds = False

    def save(self, learned: bool = False) -> Any:
        """Return the record of the current state."""
        raise NotImplementedError

    def select_backend(self) -> Backend:
        """Return the backend, after verifying it if that is possible. Raises `SnapshotError` if none is exact."""
        self.update_layers()
        if self._defers_rebuilds:
            self._defers_rebuilds, self._logger.max_events = False, MAX_EVENTS
        if self._watched_state is not None:
            self._finish_watch()
        if self.backend is None:
            state = None if self.in_rows else self.states.save_graph()
            backend = self.verifier.select_backend(self) if self.verifier else None
            if backend is None:
                is_opaque = state is not None and self.states.find_opaque_object(state) is not None
                backend = Backend.REPLAY if is_opaque and self.restorable else Backend.GRAPH
            if backend is Backend.GRAPH and state is not None:
                self.states.check_readable(state)
            self.set_backend(backend)
        assert self.backend is not None
        return self.backend

    def set_backend(self, backend: Backend) -> None:
        """Use `backend` from now on, without verifying it."""
        self.backend, self._logger.max_events = backend, MAX_EVENTS
        if backend is Backend.GRAPH:
            self._logger.log = None
        self._update_interception()

    def _update_interception(self) -> None:
        if self.restorable is not None:
            is_logging = self._logger.log is not None or self.backend not in (None, Backend.GRAPH)
            is_intercepting = is_logging or self._watched_state is not None or self._audited_steps
            self.restorable.resim_interceptor = self if is_intercepting else None

    # Action replay.

    def begin_first_log(self) -> None:
        """Log from the first reset on, since it is not known yet whether the environment needs action replay."""
        if self.backend is None:
            state = self.states.save()
            self._logger.begin_log()
            self._logger.add_event("load", *state)
            self._update_interception()

    def _log_state(self) -> None:
        if self._logger.log is not None:
            self._logger.add_event("load", *self.states.save())

    def run_reset(self, seed: int | None, options: Info | None) -> Any:
        """Reset the layers below the `Restorable`, and log it."""
        if self._watched_state is not None:
            self._finish_watch()
        is_first = self.restorable.last_observation is None
        if self.backend is None and self._logger.log is not None and (seed is None or not is_first):
            # The backend decides how an episode begins, which must not depend on whether snapshots are taken.
            with contextlib.suppress(Exception):  # Only a snapshot may fail.
                if self._has_opaque_object() and self.select_backend() is Backend.REBUILD and self._uses_bullet():
                    self._defers_rebuilds, self._logger.max_events = True, _MAX_SPECULATIVE_EVENTS
            if self.backend is None and not is_first:
                self._logger.log = None
        if self.backend in (Backend.REPLAY, Backend.REBUILD) and not self._defers_rebuilds:
            state = self.states.save()
            self._logger.begin_log()
            self._logger.add_event("load", *state)
            if self.backend is Backend.REBUILD and not is_first:
                self._rebuild_task()
                self.states.load(*state, LoadOptions(preserves_engines=True))
        elif self.backend is Backend.HISTORY and is_first:
            self._logger.begin_log()
            self._log_state()
        result = self._run_logged(("reset", seed, freeze_value(options)), self.restorable.resim_reset, seed, options)
        if self.backend is None and self._logger.log is not None:
            try:
                self._logger.max_events = MAX_EVENTS if self._has_opaque_object() else _MAX_SPECULATIVE_EVENTS
            except Exception:
                self._logger.log = None
        self._update_interception()
        return result

    def _has_opaque_object(self) -> bool:
        return self.states.find_opaque_object(self.states.save_graph()) is not None

    def _uses_bullet(self) -> bool:
        """Creating a Bullet world takes longer than an episode, so code that takes no snapshot must not pay for it."""
        topology = self.states.save_graph().topology
        return any(topology.nodes[index].name.startswith("pybullet") for index in topology.opaque_indices)

    def run_step(self, action: Any) -> Any:
        """Step the layers below the `Restorable`, and log or audit it."""
        if self._watched_state is not None:
            self._finish_watch()
        if not self._audited_steps:
            return self._run_logged(("step", freeze_value(action)), self.restorable.resim_step, action)
        self._audited_steps -= 1
        self._update_interception()
        record, frozen_action = self.save(learned=True), freeze_value(action)
        result = self.restorable.resim_step(action)
        self.verifier.add_audit(record, frozen_action, result)
        return result

    def _run_logged(self, event: tuple[Any, ...], function: Callable[..., Any], *arguments: Any) -> Any:
        log, self._logger.log = self._logger.log, None  # An exception leaves the engine in an unknown state.
        result = function(*arguments)
        self._logger.log = log
        self._logger.add_event(*event)
        return result

    def _rebuild_task(self) -> None:
        """Replace the innermost layer by a new one from the factory."""
        old, new = self.base.env, self.verifier.create_task(self)
        self._layers[-2].env = SUB_ENV_TASKS[id(new)] = new
        self._bind_layers()
        old.close()

    def _replay_record(self, record: Record, options: LoadOptions, preserved_paths: list[Any]) -> int:
        """Replay the log of `record`, and continue it. Return the number of steps."""
        assert record.log is not None
        if self.restorable is None or options.preserves_models:
            raise SnapshotError(
                f"the snapshot of {self.base.name} is an action log, which needs the same parameters, and "
                "resim_envs.state.Restorable as the outermost wrapper, as make_vec adds it"
            )
        events = record.log.get_events(record.log_length)
        learned, self._logger.log = self.states.save_learned(), None
        roots = dict(self.states.graph.roots)
        with preserve_values(roots, preserved_paths) as preserved_ids:
            if self.backend in (Backend.REBUILD, Backend.HISTORY):
                self._rebuild_task()
                roots.update(self.states.graph.roots)
            with bypass_recorders(self.adapters):
                observation = self._run_events(events, {*options.preserved_ids, *preserved_ids})
        is_comparable = record.signature.view == self.signature.view and not self._is_normalized
        if (
            is_comparable
            and observation is not None
            and not is_same_tree(freeze_value(observation), record.observation)
        ):
            raise SnapshotError(
                f"action replay of {self.base.name} gave another observation than the saved one after {len(events)} "
                "events: its engine is not deterministic, or was changed other than through step() and reset()"
            )
        self.states.load_learned(learned)
        if options.brancher is not None:
            self.states.load(*self.states.save(), options, is_scanned=True)
        if self.backend is not Backend.GRAPH:
            self._logger.begin_log(record.log, record.log_length)
            if preserved_paths:
                self._log_state()
        return sum(event[0] == "step" for event in events)

    def _run_events(self, events: list[Any], preserved_ids: Collection[int]) -> Any:
        """Apply `events`. Return the observation of the last one, or None if it has none."""
        restorable, classes, observation = self.restorable, self.states.env_classes, None
        for event in events:
            match event:
                case ("step", action):
                    observation = restorable.resim_step(thaw_value(action, classes))[0]
                case ("reset", seed, options):
                    observation = restorable.resim_reset(seed, thaw_value(options, classes))[0]
                case ("goal", goal):
                    observation = self.base.set_goal(thaw_value(goal))  # type: ignore[func-returns-value]
                case ("load", state, extras):
                    self.states.load(state, extras, LoadOptions(preserves_engines=True, preserved_ids=preserved_ids))
                    observation = None
                case _:
                    raise ValueError("an unknown event in an action log")
        return observation

    # Changes from outside.

    def begin_watch(self) -> None:
        """Pin the parameters that change from now until the next step, reset, save or restore."""
        if self._watched_state is None and (self.backend is not None or self._logger.log is not None):
            self._watched_state = None if self.in_rows else self.states.graph.save()
            self._update_interception()

    def _finish_watch(self) -> None:
        before, self._watched_state = self._watched_state, None
        if before is not None and (after := self.states.graph.save()) is not before:
            self._pins.pin_changes(self.states.graph, before, after)
            self._log_state()
        self._update_interception()

    def pin_attribute(self, name: str) -> None:
        """Pin the attribute that `set_wrapper_attr` has just set, even if its value is the same."""
        owners = [str(index) for index, adapter in enumerate(self.stateful) if name in vars(adapter.env)]
        if owners and not self.in_rows:
            self._pins.pin_path(self.states.graph, (("key", owners[-1]), ("attribute", name)))

    def apply(self, function: Callable[[Any], Any], pins_changes: bool) -> Any:
        """Return `function(env)`. With `pins_changes`, no restart reverts the parameters that it changes."""
        if pins_changes:
            self.begin_watch()
        return function(self.env)
