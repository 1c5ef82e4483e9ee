"""Pairing the nodes of a saved graph with the live objects at the same attribute paths."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any

from resim_envs.state.graph.classification import get_handler
from resim_envs.state.graph.containers import DictHandler
from resim_envs.state.graph.identity import find_different_objects
from resim_envs.state.graph.topology import Topology, is_same_leaf

_MAX_CACHED_ALIGNMENTS = 128


def label_children(topology: Topology, values: list[Any], index: int) -> Iterator[tuple[Any, int]]:
    """Yield a label and the position of each child: ("attribute", name), ("key", key) or ("item", position)."""
    node = topology.nodes[index]
    handler, start = get_handler(node.tag), len(node.attributes)
    yield from ((("attribute", name), position) for position, name in enumerate(node.attributes))
    key_count = (node.value_count - start) // 2 if isinstance(handler, DictHandler) else 0
    for position in range(start, node.value_count - handler.has_payload):
        if key_count and position - start >= key_count and position - key_count not in topology.child_indices[index]:
            yield ("key", values[topology.offsets[index] + position - key_count]), position
        else:
            yield ("item", position - start), position


def _pair_children(
    saved: Topology, saved_values: list[Any], index: int, live: Topology, live_values: list[Any], live_index: int
) -> list[tuple[int, int, int | None]]:
    """Return the position and the node of each child of a saved node, and the live node that has the same label."""
    node, live_children = saved.nodes[index], live.child_indices[live_index]
    if node.attributes == live.nodes[live_index].attributes and not isinstance(get_handler(node.tag), DictHandler):
        return [(position, child, live_children.get(position)) for position, child in node.references]
    by_label = {label: live_children.get(position) for label, position in label_children(live, live_values, live_index)}
    children = saved.child_indices[index]
    labels = label_children(saved, saved_values, index)
    return [(position, children[position], by_label.get(label)) for label, position in labels if position in children]


def match_nodes(
    saved: Topology, saved_values: list[Any], live: Topology, live_values: list[Any]
) -> dict[int, int | None]:
    """Return the index of the live counterpart, or None, of each saved node below the roots that both graphs have.

    Counterparts have the same tag and class, and no live node is used twice.
    """
    matches: dict[int, int | None] = {0: 0}
    used = {0}
    pending = deque(pair[1:] for pair in _pair_children(saved, saved_values, 0, live, live_values, 0) if pair[2])
    # An attribute such as `current` may refer to any element of a list, so the list determines the pairing.
    deferred: deque[tuple[int, int | None]] = deque()
    unmatched: deque[tuple[int, int | None]] = deque()
    while queue := pending or deferred or unmatched:
        index, candidate = queue.popleft()
        if index in matches:
            continue
        node = saved.nodes[index]
        if candidate is None or candidate in used or live.nodes[candidate][:3] != node[:3]:
            if queue is not unmatched:
                unmatched.append((index, None))
                continue
            candidate = _find_unused(node, live, used) if get_handler(node.tag).is_pinned or node.detail else None
        matches[index] = candidate
        if candidate is None:
            unmatched.extend((child, None) for _, child in node.references)
            continue
        used.add(candidate)
        if node.references:
            for position, child, live_child in _pair_children(saved, saved_values, index, live, live_values, candidate):
                is_alias = position < len(node.attributes) and len(saved.parents[child]) > 1
                (deferred if is_alias else pending).append((child, live_child))
    return matches


def _find_unused(node: Any, live: Topology, used: set[int]) -> int | None:
    """Return a live node elsewhere in the graph, for an object that cannot be created or belongs to a module."""
    if node.tag != "instance" and not get_handler(node.tag).is_pinned:
        return None
    return next((index for index, other in enumerate(live.nodes) if other[:3] == node[:3] and index not in used), None)


class Alignment:
    """The counterparts of the nodes of `saved` in `live`, and what differs between them whatever their values."""

    def __init__(self, saved: Topology, saved_values: list[Any], live: Topology, live_values: list[Any]) -> None:
        self.handlers = [get_handler(node.tag) for node in saved.nodes]
        self.matches = matches = match_nodes(saved, saved_values, live, live_values)
        self._restructured: set[int] = set()
        self._node_indices: list[int] = []
        self._saved_positions: list[int] = []
        self._live_positions: list[int] = []
        for index, match in matches.items():
            node = saved.nodes[index]
            references = tuple([(position, matches.get(child)) for position, child in node.references])
            if match is None or node[3:5] != live.nodes[match][3:5] or references != live.nodes[match].references:
                self._restructured.add(index)
            else:
                self._node_indices += [index] * node.value_count
                self._saved_positions += range(saved.offsets[index], saved.offsets[index + 1])
                self._live_positions += range(live.offsets[match], live.offsets[match + 1])
        self._key_positions = _list_key_positions(saved), _list_key_positions(live)
        self._keys = self._read_keys(saved_values, live_values)

    def _read_keys(self, *values: list[Any]) -> list[Any]:
        return [
            side[position]
            for side, positions in zip(values, self._key_positions, strict=True)
            for position in positions
        ]

    def is_valid(self, saved_values: list[Any], live_values: list[Any]) -> bool:
        """Return whether the dicts, whose entries are matched by key, still have the same keys."""
        return self._read_keys(saved_values, live_values) == self._keys

    def find_changed_nodes(self, saved_values: list[Any], live_values: list[Any]) -> set[int]:
        """Return the saved nodes that have no counterpart, or differ from it."""
        saved = list(map(saved_values.__getitem__, self._saved_positions))
        live = list(map(live_values.__getitem__, self._live_positions))
        different = (
            index for index in find_different_objects(saved, live) if not is_same_leaf(saved[index], live[index])
        )
        return self._restructured.union(map(self._node_indices.__getitem__, different)) - {0}


def _list_key_positions(topology: Topology) -> list[int]:
    positions: list[int] = []
    for node, offset in zip(topology.nodes, topology.offsets, strict=False):
        if node.references and isinstance(get_handler(node.tag), DictHandler):
            start = offset + len(node.attributes)
            positions += range(start, start + (node.value_count - len(node.attributes)) // 2)
    return positions


_alignments: dict[tuple[Topology, Topology], Alignment] = {}


def get_alignment(saved: Topology, saved_values: list[Any], live: Topology, live_values: list[Any]) -> Alignment:
    """Return the alignment of two states. A search moves between few topologies, so recent ones are cached."""
    alignment = _alignments.pop((saved, live), None)
    if alignment is None or not alignment.is_valid(saved_values, live_values):
        alignment = Alignment(saved, saved_values, live, live_values)
    _alignments[saved, live] = alignment
    if len(_alignments) > _MAX_CACHED_ALIGNMENTS:
        del _alignments[next(iter(_alignments))]
    return alignment
