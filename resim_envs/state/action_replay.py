"""The action replay backend, for engines whose state cannot be read: a log of all that happened since a reset.

An event is ("load", graph, extras), ("reset", seed, options), ("step", action) or ("goal", goal). A log begins with the
readable state before its reset, and every later change from outside, such as a branch of the RNGs, is another "load".
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from resim_envs.state.adapter import Adapter
from resim_envs.state.errors import SnapshotError
from resim_envs.state.record import ActionLog, EventList

MAX_EVENTS = 100_000


class Backend(enum.Enum):
    """How a stack is restored, from the fastest to the slowest."""

    GRAPH = "object graph"
    REPLAY = "action replay"
    REBUILD = "action replay, with a new instance for every episode"
    HISTORY = "action replay of all episodes, on a new instance"


class ActionLogger:
    """The log of the running episode. `log` is None while that episode is not being logged."""

    def __init__(self) -> None:
        self.log: ActionLog | None = None
        self.max_events = MAX_EVENTS
        self._prefix_length = 0

    def begin_log(self, base: ActionLog | None = None, base_length: int = 0) -> None:
        """Begin an empty log, or one that branches from the first `base_length` events of `base`."""
        prefix = () if base is None else (*base.prefix, *[(base.events, base_length)] * (base_length > 0))
        self.log, self._prefix_length = ActionLog(prefix, EventList()), sum(length for _, length in prefix)

    def add_event(self, *event: Any) -> None:
        """Append an event, or stop logging if the log is full."""
        if self.log is not None:
            self.log.events.append(event)
            if self._prefix_length + len(self.log.events) > self.max_events:
                self.log = None

    def get_position(self, task_name: str) -> tuple[ActionLog, int]:
        """Return the log and its current length."""
        if self.log is None:
            raise SnapshotError(
                f"cannot save {task_name} before its next reset: it needs action replay, and its running episode was "
                f"not logged, raised an exception, or has more than {MAX_EVENTS:,} steps"
            )
        return self.log, len(self.log.events)


@contextlib.contextmanager
def bypass_recorders(adapters: list[Adapter]) -> Iterator[None]:
    """Unlink the layers that only record, so that no log or video shows a replay. `adapters` is innermost first."""
    links = [(outer.env, outer.env.env) for outer in adapters[1:]]
    active = [adapter.env for adapter in adapters if not adapter.is_recorder]
    try:
        for inner, outer in pairwise(active):
            outer.env = inner
        yield
    finally:
        for outer, inner in links:
            outer.env = inner
