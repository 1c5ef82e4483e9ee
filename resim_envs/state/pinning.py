"""Parameters that a restore leaves as they are: those that the trainer has set, or all of them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from resim_envs.state.bytecode import ANY_ARGUMENT, EnvironmentCode
from resim_envs.state.graph.callables import ClassAttributes
from resim_envs.state.graph.handler import HANDLERS
from resim_envs.state.graph.matching import label_children
from resim_envs.state.graph.object_graph import ObjectGraph, Path, find_changed_paths
from resim_envs.state.graph.scan import Scan
from resim_envs.state.graph.topology import RNG_TAGS, GraphState, is_leaf

_MISSING = object()
_DYNAMIC_TAGS = RNG_TAGS | {"mujoco_data", "engine_view"}
_DATA_TAGS = frozenset(
    {"array", "list", "tuple", "dict", "ordered_dict", "attribute_dict", "frozenset", "enum", "constant", "tensor"}
)


def _get_child(owner: Any, label: str, key: Any) -> Any:
    if label == "field":
        return np.copy(getattr(_get_field_owner(owner, key), key))[()]
    if label == "attribute":
        attributes = (
            owner.get_attributes() if type(owner) is ClassAttributes else HANDLERS["instance"].get_attributes(owner)
        )
        return attributes.get(key, _MISSING)
    return dict.get(owner, key, _MISSING) if isinstance(owner, dict) else _MISSING


def _set_child(owner: Any, label: str, key: Any, value: Any) -> None:
    if label == "field":
        setattr(_get_field_owner(owner, key), key, value)
    elif label == "key":
        owner[key] = value
    elif type(owner) is ClassAttributes:
        setattr(owner.cls, key, value)
    else:
        HANDLERS["instance"].set_attribute(owner, key, value)


def _get_field_owner(model: Any, name: str) -> Any:
    from resim_envs.state.graph.mujoco_structures import get_field_owner

    return get_field_owner(model, name)


def read_path(roots: dict[str, Any], path: Path) -> Any:
    """Return the live value at `path`, or a sentinel if there is none."""
    value: Any = roots
    for label, key in path:
        if (value := _get_child(value, label, key)) is _MISSING:
            break
    return value


@contextlib.contextmanager
def preserve_values(roots: dict[str, Any], paths: Iterable[Path]) -> Iterator[set[int]]:
    """Put the values at `paths` back after the block. Yield the ids of those that it must not modify in place."""
    values = {path: value for path in paths if (value := read_path(roots, path)) is not _MISSING}
    yield {id(value) for value in values.values() if not is_leaf(value)}
    for path, value in values.items():
        if (owner := read_path(roots, path[:-1])) is not _MISSING and owner is not None:
            _set_child(owner, *path[-1], value)


def _get_attribute_name(path: Path) -> str | None:
    return next((key for label, key in reversed(path) if label == "attribute"), None)


class PinnedParameters:
    """The values that `set_attr` or `call` have changed. A pin lasts until the task itself assigns another value."""

    def __init__(self, code: EnvironmentCode) -> None:
        self._code = code
        self._values: dict[Path, Any] = {}

    def pin_path(self, graph: ObjectGraph, path: Path) -> None:
        """Pin the value at `path`, unless it is dynamic state that `step` writes."""
        if _get_attribute_name(path) not in self._code.step_writes.written or path[-1][0] == "field":
            self._values[path] = read_path(graph.roots, path)

    def pin_changes(self, graph: ObjectGraph, before: GraphState, after: GraphState) -> None:
        """Pin the parameters that differ between two states of `graph`, of which `after` is the current one."""
        for path, tag, payloads in find_changed_paths(before, after):
            if tag == "mujoco_model" and payloads[0] is not None:
                from resim_envs.state.graph.mujoco_structures import find_changed_fields

                model = read_path(graph.roots, path)
                for name in find_changed_fields(model, *payloads) if type(model).__name__ == "MjModel" else ():
                    self.pin_path(graph, (*path, ("field", name)))
            elif len(path) > 1 and tag not in _DYNAMIC_TAGS:
                # What `reset` modifies in place keeps its identity, so its pin would never end.
                is_rewritten = _get_attribute_name(path) in self._code.episode_writes.written
                if tag == "leaf" or not is_rewritten:
                    self.pin_path(graph, path)

    def get_paths(self, graph: ObjectGraph) -> tuple[Path, ...]:
        """Return the paths that are still pinned."""
        for path, value in list(self._values.items()) if self._values else ():
            current = read_path(graph.roots, path) if path[-1][0] != "field" else value
            if current is not value and not (is_leaf(value) and type(current) is type(value) and current == value):
                del self._values[path]
        return tuple(self._values)

    def set_paths(self, graph: ObjectGraph, paths: Iterable[Path]) -> None:
        """Pin the current values at `paths`, and no others."""
        self._values = {path: read_path(graph.roots, path) for path in paths}


def find_parameter_paths(scan: Scan, code: EnvironmentCode) -> list[Path]:
    """Return the paths of the data that no episode writes, in the layers and in the objects that they never replace."""
    topology, values, writes = scan.topology, scan.state.get_values(), code.episode_writes

    def is_constant_data(index: int) -> bool:
        node = topology.nodes[index]
        is_unshared = len(topology.parents[index]) == 1 or node.tag in ("tuple", "enum", "constant")
        is_constant = node.tag in _DATA_TAGS and is_unshared and id(scan.objects[index]) not in scan.mutated_ids
        return is_constant and all(is_constant_data(child) for _, child in node.references)

    paths: list[Path] = []
    pending: list[tuple[int, Path]] = [(0, ())]
    visited = {0}
    for index, path in pending:
        for label, position in label_children(topology, values, index):
            child = topology.child_indices[index].get(position)
            if index and (label[0] != "attribute" or label[1] in writes.assigned):
                continue
            if child is not None and topology.nodes[child].tag in ("instance", "partial", "namespace"):
                pending += [(child, (*path, label))] * (child not in visited)
                visited.add(child)
            elif index and (
                child is None or (writes.written.isdisjoint((label[1], ANY_ARGUMENT)) and is_constant_data(child))
            ):
                paths.append((*path, label))
    return paths
