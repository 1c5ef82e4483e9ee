"""Putting a graph in a saved state: first everything is decoded and created, and then the live objects are written.

An object that differs from the saved one is written in place if it is known to belong to the environment: it cannot be
created, it was seen to change in place, or only a constructor assigns the attribute that refers to it. Any other object
may be a constant that is shared with other code, or an observation that the caller references, so it is replaced.
"""

from __future__ import annotations

import functools
from itertools import compress, count
from operator import is_not
from typing import Any

import numpy as np

from resim_envs.state.bytecode import get_assigned_names
from resim_envs.state.classes import cache_per_class, get_slot_descriptors
from resim_envs.state.graph.arrays import ArrayHandler
from resim_envs.state.graph.classification import classify
from resim_envs.state.graph.handler import HANDLERS, ExternalHandler, LoadOptions
from resim_envs.state.graph.matching import get_alignment
from resim_envs.state.graph.names import Resolver
from resim_envs.state.graph.scan import Scan
from resim_envs.state.graph.topology import CHUNK_SIZE, GraphState, Node, Topology, is_same_leaf

_ALWAYS_IN_PLACE = frozenset({"cell", "borrowed_array"})
_FIXED_REFERENCE_TAGS = frozenset({"cell", "view", "subclass_view", "method", "function", "partial_function", "tuple"})
_ATTRIBUTE_ONLY_TAGS = frozenset({"instance", "partial"})
_NAMED_TAGS = frozenset({"constant", "function", "method"})


@cache_per_class
def _get_reassigned_names(cls: type) -> frozenset[str]:
    return frozenset().union(*(get_assigned_names(base, include_constructor=False) for base in cls.__mro__[:-1]))


def is_permanent(scan: Scan, index: int) -> bool:
    """Return whether the first path to a live object consists of attributes that only constructors assign."""
    live, path = scan.topology, []
    while (result := scan.permanence.get(index)) is None:
        path.append(index)
        if live.nodes[index].tag in ("partial", "class_attributes", "cell"):
            result = True
            break
        index, position = live.parents[index][0]
        node = live.nodes[index]
        if position < len(node.attributes):
            result = node.attributes[position] not in _get_reassigned_names(type(scan.objects[index]))
        else:
            result = index == 0 or node.tag in _FIXED_REFERENCE_TAGS
        if not result or index == 0:
            break
    scan.permanence.update(dict.fromkeys(path, result))
    return result


def _get_module_object_name(node: Node) -> str | None:
    """Return the name of the module constant that `node` describes, or None."""
    if node.tag == "array":
        return None if node.name == "ndarray" else node.name
    return node.detail if node.tag in ("instance", "list", "dict") else None


def _is_written_in_place(scan: Scan, index: int) -> bool:
    handler = scan.handlers[index]
    if not handler.is_mutable:
        return False
    if (
        handler.is_pinned
        or handler.is_rng
        or id(scan.objects[index]) in scan.mutated_ids
        or handler.tag in _ALWAYS_IN_PLACE
    ):
        return True
    return _get_module_object_name(scan.topology.nodes[index]) is not None or is_permanent(scan, index)


def _find_changed_values(scan: Scan, state: GraphState) -> list[tuple[int, int, Any]]:
    """Return the node, position and saved value of each value that differs in `state`, which has the same topology."""
    changes, locations = [], scan.topology.value_locations
    for start, saved, live in zip(count(0, CHUNK_SIZE), state.chunks, scan.state.chunks):
        if saved is not live:
            for position in compress(count(), map(is_not, saved, live)):
                if not is_same_leaf(value := saved[position], live[position]):
                    changes.append((*locations[start + position], value))
    return changes


def load_directly(scan: Scan, state: GraphState, options: LoadOptions) -> bool:
    """The shortcut for the most common restore, in which only attributes and payloads differ. Return if it applies."""
    topology, objects, handlers = scan.topology, scan.objects, scan.handlers
    if state.topology is not topology or options.preserved_ids or options.preserves_models or options.preserves_engines:
        return False
    assignments, payloads, new_arrays = [], {}, {}
    for index, position, value in _find_changed_values(scan, state):
        is_in_place = _is_written_in_place(scan, index)
        if is_in_place and handlers[index].has_payload and topology.nodes[index].value_count == 1:
            payloads[index] = value
            continue
        if (
            not is_in_place
            and handlers[index].tag == "array"
            and len(topology.parents[index]) == 1
            and objects[index].flags.writeable
        ):
            payloads[index] = value
            value = new_arrays[index] = np.empty_like(objects[index])
            index, position = topology.parents[index][0]
            is_in_place = _is_written_in_place(scan, index)
        if not (
            is_in_place
            and handlers[index].tag in _ATTRIBUTE_ONLY_TAGS
            and not get_slot_descriptors(type(objects[index]))
        ):
            return False
        assignments.append((index, position, value))
    for index in topology.rng_indices if options.brancher is not None else ():
        if topology.nodes[index].value_count != 1:
            return False
        payloads.setdefault(index, scan.children[index][0])
    for index, array in new_arrays.items():
        objects[index] = array
    for index, position, value in assignments:
        vars(objects[index])[topology.nodes[index].attributes[position]] = value
        scan.record_child(index, position, value)
    for index in sorted(payloads, key=lambda index: (handlers[index].fill_order, index)):
        scan.children[index] = [payloads[index]]
        handlers[index].fill(objects[index], scan.children[index], options)
    scan.state = state
    return True


def _find_engine_referrers(topology: Topology) -> set[int]:
    """Return the opaque nodes, and those from which one is reachable without passing an environment."""
    nodes, pending = topology.nodes, list(topology.opaque_indices)
    referrers = set(pending)
    for index in pending:
        for parent, _ in topology.parents[index]:
            if parent and parent not in referrers and nodes[parent].tag != "partial":
                referrers.add(parent)
                pending.append(parent)
    return referrers


class _LiveNames(dict[str, Any]):
    """The classes, constants and functions of a scan by name, collected on first use."""

    def __init__(self, scan: Scan) -> None:
        super().__init__()
        self._scan = scan

    def __contains__(self, name: object) -> bool:
        if not self:
            for node, value in zip(self._scan.topology.nodes, self._scan.objects, strict=True):
                if node.tag not in ("external", "opaque"):
                    self[node.name] = value if node.tag in _NAMED_TAGS else type(value)
        return super().__contains__(name)


class Loader:
    """One restore of `scan`, which is up to date, to `state`. The constructor changes no live object."""

    def __init__(self, scan: Scan, state: GraphState, options: LoadOptions) -> None:
        self._scan, self._state, self._options = scan, state, options
        self._topology = topology = state.topology
        self._nodes = topology.nodes
        options.trusted = topology.trusted
        self._values = state.get_values()
        self._new_objects: dict[int, Any] = {}
        self._children: dict[int, list[Any]] = {}
        self._is_aligned = topology == scan.topology
        self._is_exact = True
        """Whether the live graph will have the saved topology and values."""
        self._matches: Any
        if self._is_aligned:
            self._handlers, self._matches = scan.handlers, range(len(self._nodes))
            changed = {index for index, _, _ in _find_changed_values(scan, state)}
        else:
            live_values = scan.state.get_values()
            alignment = get_alignment(topology, self._values, scan.topology, live_values)
            self._handlers, self._matches = alignment.handlers, alignment.matches
            self._is_exact &= len(self._matches) == len(self._nodes) and self._nodes[0] == scan.topology.nodes[0]
            changed = alignment.find_changed_nodes(self._values, live_values)
        self._is_exact &= not options.preserves_models
        if options.brancher is not None:
            changed.update(index for index in topology.rng_indices if index in self._matches)
        self._plan_writes(changed)

    @functools.cached_property
    def _resolver(self) -> Resolver:
        classes = [*self._options.env_classes, *(type(self._scan.objects[index]) for index in self._scan.env_indices)]
        return Resolver(_LiveNames(self._scan), classes, self._topology.trusted)

    def _plan_writes(self, changed: set[int]) -> None:
        """Decide which changed nodes are replaced, create those, and collect the children of all that are written."""
        self._preserved = self._find_preserved_nodes(changed)
        self._is_exact &= self._preserved.isdisjoint(changed)
        changed -= self._preserved
        replaced, pending = [], list(changed)
        for index in pending:
            if (match := self._matches[index]) is None or not _is_written_in_place(self._scan, match):
                replaced.append(index)
                for parent, _ in self._topology.parents[index]:
                    if parent and parent not in changed and parent in self._matches and parent not in self._preserved:
                        changed.add(parent)
                        pending.append(parent)
        self._unbuilt = {index for index in replaced if not self._handlers[index].is_mutable}
        for index in replaced:
            if index not in self._unbuilt:
                self._new_objects[index] = self._create(index)
        for index in sorted(changed, reverse=True):  # Children first, so that nested tuples need no deep recursion.
            self._get_children(index)
            self._get_object(index)

    def _find_preserved_nodes(self, changed: set[int]) -> set[int]:
        """Return the saved nodes that are not restored."""
        options, preserved = self._options, set()
        if options.preserved_ids:
            matches = ((index, self._matches[index]) for index in self._matches)
            objects = self._scan.objects
            pending = [index for index, match in matches if match and id(objects[match]) in options.preserved_ids]
            preserved.update(pending)
            for index in pending:
                for _, child in self._nodes[index].references:
                    if child not in preserved and self._matches[child] and self._nodes[child].tag != "partial":
                        preserved.add(child)
                        pending.append(child)
        if options.preserves_engines:
            preserved.update(index for index in changed if self._nodes[index].tag == "borrowed_array")
        if not self._is_aligned:
            preserved.update(index for index in changed if isinstance(self._handlers[index], ExternalHandler))
        if not self._is_aligned and (self._topology.opaque_indices or self._scan.topology.opaque_indices):
            referrers = sorted(_find_engine_referrers(self._topology) & self._matches.keys(), reverse=True)
            for index in referrers:
                if not self._has_same_engine_objects(index, preserved):
                    preserved.add(index)
            # The live container may refer to an engine's objects although the saved one does not.
            for index in changed:
                if self._matches[index] in self._live_engine_referrers and not self._has_same_engine_objects(
                    index, preserved
                ):
                    preserved.add(index)
        return preserved

    def _has_same_engine_objects(self, index: int, preserved: set[int]) -> bool:
        """Return whether a node can be written without adding or removing a reference to an engine's object."""
        if (match := self._matches[index]) is None:
            return False
        start = len(self._nodes[index].attributes)
        saved = {self._matches[child] for position, child in self._nodes[index].references if position >= start}
        live_node = self._scan.topology.nodes[match]
        live = {child for position, child in live_node.references if position >= len(live_node.attributes)}
        is_missing = any(
            position >= start and child in preserved and self._matches[child] is None
            for position, child in self._nodes[index].references
        )
        return not is_missing and (live & self._live_engine_referrers) <= saved

    def _create(self, index: int) -> Any:
        node, handler = self._nodes[index], self._handlers[index]
        if isinstance(handler, ArrayHandler):
            handler.check_payload(node, self._values[self._topology.offsets[index + 1] - 1])
        if (name := _get_module_object_name(node)) is not None:
            module_object = self._resolver.find_module_object(name)
            if module_object is not None and classify(module_object) is handler:
                return module_object
            self._is_exact = False
        value = handler.create(node, self._resolver)
        if handler.tag == "buffer":  # It cannot be resized once a view of it is built.
            handler.fill(value, self._get_children(index), self._options)
        return value

    def _write_hashed_attributes(self, index: int) -> None:
        """Write the attributes of the new objects on which the hash of a node may depend."""
        pending, visited = [index], {index}
        for parent in pending:
            for _, child in self._nodes[parent].references:
                is_hashed_by_value = type(self._new_objects.get(child, object())).__hash__ is not object.__hash__
                if is_hashed_by_value and child not in visited and self._handlers[child].has_attributes:
                    self._write_attributes(child)
                    visited.add(child)
                    pending.append(child)

    def _get_object(self, index: int) -> Any:
        """Return the object that a saved node will be after the restore."""
        if index in self._unbuilt:
            self._unbuilt.remove(index)
            node, handler = self._nodes[index], self._handlers[index]
            items = self._get_children(index)[len(node.attributes) :]
            if handler.tag == "frozenset":
                self._write_hashed_attributes(index)
            self._new_objects[index] = handler.build(node, items, self._resolver)
        if index in self._new_objects:
            return self._new_objects[index]
        match = self._matches[index]
        return None if match is None else self._scan.objects[match]

    def _get_children(self, index: int) -> list[Any]:
        if (children := self._children.get(index)) is None:
            children = self._values[self._topology.offsets[index] : self._topology.offsets[index + 1]]
            for position, child in self._nodes[index].references:
                children[position] = self._get_object(child)
            self._children[index] = children
        return children

    def write(self) -> Scan | None:
        """Write the live objects. Return the scan that describes them, or None if they must be walked again."""
        for index in self._children:
            if self._handlers[index].has_attributes:
                self._write_attributes(index)
        for index in sorted(self._children, key=lambda index: (self._handlers[index].fill_order, index)):
            items = self._children[index][len(self._nodes[index].attributes) :]
            self._handlers[index].fill(self._get_object(index), items, self._options)
        return self._update_scan() if self._is_exact else None

    def _write_attributes(self, index: int) -> None:
        value, handler, node = self._get_object(index), self._handlers[index], self._nodes[index]
        attributes = dict(zip(node.attributes, self._get_children(index), strict=False))
        match = self._matches[index]
        if match is not None and not self._is_aligned:
            self._preserve_external_attributes(index, match, attributes)
        if handler.tag == "partial":
            live_names = self._scan.topology.nodes[match].attributes
            if live_names == node.attributes == tuple(attributes) and not get_slot_descriptors(type(value)):
                vars(value).update(attributes)
                return
            current = handler.get_attributes(value)
            excluded = current.keys() - live_names
            self._is_exact &= excluded.isdisjoint(attributes)
            attributes |= {name: current[name] for name in excluded}
        handler.set_attributes(value, attributes)

    def _preserve_external_attributes(self, index: int, match: int, attributes: dict[str, Any]) -> None:
        """Preserve the attributes that refer to a window or an engine's object in only one of the two graphs."""
        node, live = self._nodes[index], self._scan.topology
        current = dict(zip(live.nodes[match].attributes, self._scan.children[match], strict=False))
        names = [
            node.attributes[position]
            for position, child in node.references
            if position < len(node.attributes) and child in self._preserved and self._matches[child] is None
        ]
        for position, child in live.nodes[match].references:
            if position < len(current):
                name = live.nodes[match].attributes[position]
                if live.nodes[child].tag == "external" or child in self._live_engine_referrers:
                    names += [name] * (attributes.get(name) is None)
        for name in names:
            self._is_exact = False
            if name in current:
                attributes[name] = current[name]
            else:
                attributes.pop(name, None)

    @functools.cached_property
    def _live_engine_referrers(self) -> set[int]:
        return _find_engine_referrers(self._scan.topology)

    def _update_scan(self) -> Scan:
        scan, state = self._scan, GraphState(self._topology.trusted_copy, self._state.chunks)
        if not self._is_aligned:
            objects = [self._get_object(index) for index in range(len(self._nodes))]
            children = [
                self._children[index] if index in self._children else scan.children[self._matches[index]]
                for index in range(len(self._nodes))
            ]
            return Scan(objects, self._handlers, children, state, scan.mutated_ids & set(map(id, objects)))
        for index, value in self._new_objects.items():
            scan.mutated_ids.discard(id(scan.objects[index]))
            scan.objects[index] = value
        if any(self._handlers[index] is not HANDLERS["array"] for index in self._new_objects):
            children = [self._children.get(index, current) for index, current in enumerate(scan.children)]
            return Scan(scan.objects, scan.handlers, children, state, scan.mutated_ids)
        for index, values in self._children.items():
            for position, value in enumerate(values):
                scan.record_child(index, position, value)
        scan.state = state
        return scan
