"""Saving and restoring all that is reachable from a dict of root objects."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from resim_envs.state.graph.classification import get_handler
from resim_envs.state.graph.handler import NO_NAMES, LoadOptions
from resim_envs.state.graph.loading import Loader, load_directly
from resim_envs.state.graph.matching import label_children
from resim_envs.state.graph.scan import EnvPolicy, Scan, walk
from resim_envs.state.graph.topology import GraphState, is_same_leaf

Path = tuple[tuple[str, Any], ...]
"""The labels of `label_children` that lead from the dict of the roots to a value."""


class ObjectGraph:
    """The objects that are reachable from `roots`. Its states can be loaded into any graph with equivalent roots."""

    def __init__(self, roots: dict[str, Any], env_policy: EnvPolicy = lambda env: NO_NAMES) -> None:
        self.roots, self._env_policy = roots, env_policy
        self._scan: Scan | None = None
        self._is_stale = False

    def scan(self) -> Scan:
        """Return the live objects and their current state."""
        scan, is_stale, self._is_stale = self._scan, self._is_stale, True
        if scan is None or is_stale or not scan.update():
            # After an inexact load, the differences from the last scan are not evidence of mutation.
            scan = self._scan = walk(self.roots, self._env_policy, scan, detects_mutations=not is_stale)
        self._is_stale = False
        return scan

    def save(self) -> GraphState:
        """Return the current state."""
        return self.scan().state

    def load(self, state: GraphState, options: LoadOptions, scan: Scan | None = None) -> None:
        """Put the objects in `state`. `scan` is the result of `scan()`, if nothing has changed since."""
        scan, self._is_stale = scan or self.scan(), True
        if (
            updated := scan if load_directly(scan, state, options) else Loader(scan, state, options).write()
        ) is not None:
            self._scan, self._is_stale = updated, False

    def get_last_scan(self) -> Scan:
        """Return the scan of the last `save` or `load`, of which only the topology and the objects are current."""
        return self.scan() if self._is_stale or self._scan is None else self._scan


def find_path(state: GraphState, index: int) -> Path:
    """Return the shortest path to a node."""
    topology, values, labels = state.topology, state.get_values(), []
    while index:
        index, position = topology.parents[index][0]
        labels.append(next(label for label, other in label_children(topology, values, index) if other == position))
    return tuple(reversed(labels))


def format_path(path: Path) -> str:
    """Return a path below a root as Python would write it."""
    return "".join(f".{key}" if label == "attribute" else f"[{key!r}]" for label, key in path[1:]).removeprefix(".")


def find_changed_paths(before: GraphState, after: GraphState) -> Iterator[tuple[Path, str, tuple[Any, Any]]]:
    """Yield the path, tag and payloads of each attribute or dict entry that differs; a list counts as one."""
    states = before, after
    values = before.get_values(), after.get_values()
    visited = set()

    def get_children(side: int, index: int) -> dict[Any, tuple[int | None, Any]]:
        topology = states[side].topology
        return {
            label: (topology.child_indices[index].get(position), values[side][topology.offsets[index] + position])
            for label, position in label_children(topology, values[side], index)
        }

    def get_payload(side: int, index: int) -> Any:
        topology = states[side].topology
        return (
            values[side][topology.offsets[index + 1] - 1]
            if get_handler(topology.nodes[index].tag).has_payload
            else None
        )

    pending: list[tuple[int, int, Path]] = [(0, 0, ())]
    for old, new, path in pending:
        old_children, new_children = get_children(0, old), get_children(1, new)
        node = after.topology.nodes[new]
        is_resized = node.tag != "partial" and old_children.keys() != new_children.keys()
        payloads = get_payload(0, old), get_payload(1, new)
        if is_resized or before.topology.nodes[old][:3] != node[:3] or not is_same_leaf(*payloads):
            yield _truncate_path(path), node.tag, payloads
            continue
        for label, (child, value) in new_children.items():
            old_child, old_value = old_children.get(label, (None, object()))
            if child is not None and old_child is not None:
                if child not in visited:
                    visited.add(child)
                    pending.append((old_child, child, (*path, label)))
            elif child != old_child or not is_same_leaf(value, old_value):
                tag = "leaf" if child is None else after.topology.nodes[child].tag
                yield _truncate_path((*path, label)), tag, (None, None)


def _truncate_path(path: Path) -> Path:
    return path[: next((length for length, (label, _) in enumerate(path) if label == "item"), len(path))]
