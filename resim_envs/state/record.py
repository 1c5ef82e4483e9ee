"""The saved state of one sub-environment, in format 2."""

from __future__ import annotations

import dataclasses
from itertools import compress, count
from operator import is_not
from typing import Any, NamedTuple

from resim_envs.state.graph.topology import Chunk, GraphState
from resim_envs.state.tree_nodes import is_same_tree, register_node_type


class Signature(NamedTuple):
    """What a record must have in common with an environment. Layers are described innermost first."""

    layers: tuple[str, ...]
    """The class and the parameters of each stateful layer."""
    factory_arguments: str | None
    """The keyword arguments of a factory. They are compared only if both sides know them."""
    view: tuple[str, ...]
    """The wrappers that change the observation. If they differ, the observation is computed again."""

    def matches(self, other: Signature, compare_parameters: bool = True) -> bool:
        """Return whether a record with this signature can be restored into an environment with `other`."""
        if not compare_parameters:
            return list(map(get_layer_name, self.layers)) == list(map(get_layer_name, other.layers))
        arguments = {self.factory_arguments, other.factory_arguments} - {None}
        return self.layers == other.layers and len(arguments) < 2

    def describe_layers(self) -> tuple[str, ...]:
        """Return `layers` for an error message, with the factory's arguments if there are any."""
        return self.layers if self.factory_arguments is None else (*self.layers, self.factory_arguments)


def get_layer_name(description: str) -> str:
    """Return the class name in the description of a layer."""
    return description.partition("(")[0]


class EventList(list[Any]):
    """Consecutive events of action replay. It is only appended to, so records share it."""

    __slots__ = ()


class ActionLog(NamedTuple):
    """The events that lead to a state: those of the branch that it started from, and then its own."""

    prefix: tuple[tuple[EventList, int], ...]
    """Lists of events, each with the length that counts."""
    events: EventList

    def get_events(self, length: int) -> list[Any]:
        """Return the prefix and the first `length` of `events`."""
        return [event for events, end in (*self.prefix, (self.events, length)) for event in events[:end]]


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class Record:
    """One state. It has either a `graph` or a `log`, and is never modified after it has been returned."""

    signature: Signature
    graph: GraphState | None = None
    extras: dict[Any, Any] | None = None
    """The state outside the graph: that of adapters, of `get_snapshot` and of the global RNGs."""
    log: ActionLog | None = None
    log_length: int = 0
    observation: Any = None
    """The frozen observation, or None if it can be computed again."""
    info: Any = None
    done: bool = False
    learned: tuple[GraphState | None, tuple[Any, ...]] | None = None
    """The learned attributes and the paths of the pinned parameters, in a snapshot of a complete environment."""

    def get_fields(self) -> tuple[Any, ...]:
        """Return the arguments of the constructor."""
        return (
            *(self.signature, self.graph, self.extras, self.log, self.log_length),
            *(self.observation, self.info, self.done, self.learned),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Record, self.get_fields()

    def __deepcopy__(self, memo: dict[int, Any]) -> Record:
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Record) and is_same_tree(self._get_content(), other._get_content())

    def _get_content(self) -> tuple[Any, ...]:
        fields = self.get_fields()
        return *fields[:3], self.log and self.log.get_events(self.log_length), *fields[5:]


def encode_delta(record: Record, base: Record | None) -> Any:
    """Return `record` without what it shares with `base`, so that a worker process sends each shared part once."""
    if base is None or base.signature is not record.signature:
        return record
    changes: Any = None
    if record.graph and base.graph and record.graph.topology is base.graph.topology:
        old, new = base.graph.chunks, record.graph.chunks
        changes = [
            (index, position, new[index][position])
            for index in compress(count(), map(is_not, old, new))
            for position in compress(count(), map(is_not, old[index], new[index]))
        ]
    elif record.log and record.log is base.log and record.log_length >= base.log_length:
        changes = record.log.events[base.log_length : record.log_length]
    return record if changes is None else (changes, record.extras, *record.get_fields()[4:])


def decode_delta(delta: Any, base: Record) -> Record:
    """The inverse of `encode_delta`. `base` is the receiver's copy of that record."""
    if type(delta) is not tuple:
        return delta
    changes, extras, *fields = delta
    if base.log is not None:
        base.log.events[base.log_length :] = changes
        return Record(base.signature, None, extras, base.log, *fields)
    assert base.graph is not None
    chunks = list(base.graph.chunks)
    for index, position, value in changes:
        chunks[index] = Chunk((*chunks[index][:position], value, *chunks[index][position + 1 :]))
    return Record(base.signature, GraphState(base.graph.topology, tuple(chunks)), extras, None, *fields)


def _join_signature(items: list[Any]) -> Signature:
    signature = Signature(*items)
    is_tuples = type(signature.layers) is type(signature.view) is tuple
    if not is_tuples or set(map(type, (*signature.layers, signature.factory_arguments or "", *signature.view))) - {str}:
        raise ValueError("a signature that is not text")
    return signature


def _join_record(items: list[Any]) -> Record:
    record = Record(*items)
    has_state = isinstance(record.graph, GraphState) != isinstance(record.log, ActionLog)
    if not (has_state and isinstance(record.signature, Signature) and isinstance(record.done, bool)):
        raise ValueError("a record without a state")
    return record


def _join_log(items: list[Any]) -> ActionLog:
    log = ActionLog(*items)
    lists = [log.events, *(events for events, _ in log.prefix)]
    if any(type(events) is not EventList for events in lists) or len(set(map(id, lists))) < len(lists):
        raise ValueError("an invalid action log")
    return log


register_node_type(Signature, "signature", iter, _join_signature, is_shared=True)
register_node_type(EventList, "events", iter, EventList, is_shared=True)
register_node_type(ActionLog, "log", iter, _join_log, is_shared=True)
register_node_type(Record, "record", Record.get_fields, _join_record, is_shared=True)
