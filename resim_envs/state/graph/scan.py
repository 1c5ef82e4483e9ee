"""The live objects of a graph: collected by one walk, and then updated by comparing identities in bulk."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from itertools import chain, count
from operator import is_
from typing import Any

import numpy as np

from resim_envs.state.classes import cache_per_class, get_module, get_slot_descriptors, is_user_module
from resim_envs.state.graph.arrays import EngineHandler, describe_view
from resim_envs.state.graph.classification import classify, get_excluded_names
from resim_envs.state.graph.handler import HANDLERS, NO_NAMES, Handler
from resim_envs.state.graph.identity import find_different_objects
from resim_envs.state.graph.names import index_module_objects, name_class
from resim_envs.state.graph.topology import CHUNK_SIZE, Chunk, GraphState, Node, Topology, intern_topology, is_inline
from resim_envs.state.tree_nodes import ATOMS

EnvPolicy = Callable[[Any], frozenset[str] | None]
"""Returns the attributes of an environment that are not saved, or None if none of them is saved."""
_INSTANCE, _PARTIAL, _ARRAY, _BORROWED = (HANDLERS[tag] for tag in ("instance", "partial", "array", "borrowed_array"))
_GENERATOR, _LINKED_GENERATOR = HANDLERS["generator"], HANDLERS["linked_generator"]
_flatten = chain.from_iterable
_new_node = tuple.__new__


def _concatenate(iterables: Iterable[Any]) -> list[Any]:
    return list(_flatten(iterables))


@cache_per_class
def _get_attribute_access(cls: type, handler: Handler) -> str | None:
    """Return how the attributes of an object are read: from its "dict", by its "handler", or None if it has none."""
    if type(handler).get_attributes is not Handler.get_attributes or get_slot_descriptors(cls):
        return "handler"
    return "dict" if cls.__dictoffset__ else None


class Scan:
    """The objects that are reachable from `objects[0]`, with the state in which they were last seen.

    `children[i]` has the attributes and items of `objects[i]`, and then its payload if it has one.
    """

    def __init__(
        self,
        objects: list[Any],
        handlers: list[Handler],
        children: list[list[Any]],
        state: GraphState,
        mutated_ids: set[int],
    ) -> None:
        self.objects, self.handlers, self.children, self.state = objects, handlers, children, state
        self.mutated_ids = mutated_ids
        """The ids of the objects that were seen to change in place."""
        self.topology: Topology = state.topology
        self.permanence: dict[int, bool] = {}
        """The results of `is_permanent`, by node index."""
        self.payload_indices = [index for index, handler in enumerate(handlers) if handler.has_payload]
        self.env_indices = [index for index, handler in enumerate(handlers) if handler is _PARTIAL]
        self._array_indices = [index for index in self.payload_indices if handlers[index] is _ARRAY]
        self._prepare_readers()

    def _prepare_readers(self) -> None:
        """Prepare `_read_children`, and `_sources`: the node and position of each value that it returns."""
        self._instances: list[Any] = []
        self._views: list[Any] = []
        self._readers: list[tuple[Any, Any]] = []
        attribute_sources: list[Any] = []
        view_sources: list[Any] = []
        reader_sources: list[Any] = []
        for value, handler, node, sources in zip(
            self.objects, self.handlers, self.topology.nodes, self.topology.sources, strict=True
        ):
            start = len(node.attributes)
            if handler.has_attributes and (access := _get_attribute_access(type(value), handler)):
                attributes = vars(value) if access == "dict" else handler.get_attributes(value)
                if handler is _PARTIAL:
                    located: list[Any] = list(map(dict(zip(node.attributes, sources, strict=False)).get, attributes))
                else:
                    located = sources[:start]
                if access == "dict":
                    self._instances.append(value)
                    attribute_sources += located
                else:
                    self._readers.append((handler.get_attributes, value))
                    reader_sources += located
            if handler.get_views is not None:
                self._views += handler.get_views(value)
                view_sources += sources[start : node.value_count - handler.has_payload]
            elif not handler.has_fixed_items:
                self._readers.append((handler.get_items, value))
                reader_sources += sources[start:]
        self._sources = attribute_sources + view_sources + reader_sources
        self._source_indices: dict[Any, int] = {}
        self._shape, self._seen = self._read_children()
        if len(self._seen) != len(self._sources):  # a container whose class overrides __iter__
            self._shape = None

    def _read_children(self) -> tuple[Any, list[Any]]:
        """Return the classes, attribute names and lengths of the objects, and all their children in one list."""
        dicts: list[Any] = list(map(vars, self._instances))
        views: list[Any] = [*map(dict.values, dicts), *self._views]
        names = _concatenate(dicts)
        for read, value in self._readers:
            if type(children := read(value)) is dict:
                names += children
                children = children.values()
            views.append(children)
        return (list(map(type, self._instances)), names, list(map(len, views))), _concatenate(views)

    def update(self) -> bool:
        """Bring `state` up to date. Return False if the topology has changed, so that another walk is needed."""
        shape, current = self._read_children()
        if shape != self._shape:
            return False
        changes, new_arrays = [], []
        child_indices, objects = self.topology.child_indices, self.objects
        for source_index in find_different_objects(current, self._seen):
            if (source := self._sources[source_index]) is None:
                continue
            (index, position), value = source, current[source_index]
            child = child_indices[index].get(position)
            if child is None and (type(value) in ATOMS or is_inline(value)):
                changes.append((index, position, value))
            elif child is not None and self._can_replace_array(child, value):
                new_arrays.append((index, position, child, value))
            else:
                return False
        if new_arrays and not self._replace_arrays(new_arrays):
            return False
        self._seen = current
        for index in self.payload_indices:
            handler, children = self.handlers[index], self.children[index]
            if (payload := handler.read_payload(objects[index], children[-1])) is not children[-1]:
                changes.append((index, len(children) - 1, payload))
        if changes:
            self._apply_changes(changes)
            self.mutated_ids.difference_update(id(change[3]) for change in new_arrays)
        return True

    @functools.cached_property
    def _root_modules(self) -> list[str]:
        return _get_user_modules(self.objects[0])

    def _can_replace_array(self, index: int, value: Any) -> bool:
        """Return whether `value` can take over the node of an array to which there is only one reference."""
        old = self.objects[index]
        return (
            self.handlers[index] is _ARRAY
            and type(value) is np.ndarray
            and (value.base is None or classify(value) is _ARRAY)
            and (value.shape, value.dtype, value.flags.fnc) == (old.shape, old.dtype, old.flags.fnc)
            and value.flags.writeable == old.flags.writeable
            and len(self.topology.parents[index]) == 1
            and self.topology.nodes[index].name == "ndarray"
            and not (self._root_modules and _name_module_object(value, self._root_modules))
        )

    def _replace_arrays(self, new_arrays: list[Any]) -> bool:
        replacements = {child: value for _, _, child, value in new_arrays}
        ids = {id(replacements.get(index, self.objects[index])) for index in self._array_indices}
        if len(ids) < len(self._array_indices):
            return False
        for index, position, child, value in new_arrays:
            self.mutated_ids.discard(id(self.objects[child]))
            self.mutated_ids.add(id(self.objects[index]))
            self.objects[child] = self.children[index][position] = value
        return True

    def _apply_changes(self, changes: list[tuple[int, int, Any]]) -> None:
        chunks: list[Any] = list(self.state.chunks)
        offsets, edited = self.topology.offsets, []
        for index, position, value in changes:
            self.children[index][position] = value
            self.mutated_ids.add(id(self.objects[index]))
            chunk_index, chunk_position = divmod(offsets[index] + position, CHUNK_SIZE)
            if type(chunks[chunk_index]) is Chunk:
                chunks[chunk_index] = list(chunks[chunk_index])
                edited.append(chunk_index)
            chunks[chunk_index][chunk_position] = value
        for chunk_index in edited:
            chunks[chunk_index] = Chunk(chunks[chunk_index])
        self.state = GraphState(self.topology, tuple(chunks))

    def record_child(self, index: int, position: int, value: Any) -> None:
        """Record that a restore has set a child of a node to `value`."""
        self.children[index][position] = value
        if self._shape is not None:
            self._source_indices = self._source_indices or dict(zip(self._sources, count()))
            if (source_index := self._source_indices.get((index, position))) is not None:
                self._seen[source_index] = value


def walk(roots: dict[str, Any], env_policy: EnvPolicy, previous: Scan | None, detects_mutations: bool) -> Scan:
    """Find all that is reachable from `roots`. What is unchanged since `previous` is shared with its state."""
    objects: list[Any] = [roots]
    indices = {id(roots): 0}
    handlers: list[Handler] = []
    nodes: list[Any] = []
    all_children: list[list[Any]] = []
    all_values: list[list[Any]] = []
    old_children = dict(zip(map(id, previous.objects), previous.children, strict=True)) if previous else {}
    mutated_ids: set[int] = set()
    generator_indices: list[int] = []
    root_modules = _get_user_modules(roots)
    leaf_nodes = _index_leaf_instances(previous)
    for value in objects:
        if (node := leaf_nodes.get(id(value))) is not None:  # the many walls of a grid, say
            old: Any = old_children[id(value)]
            attributes = vars(value)
            if (
                tuple(attributes) == node.attributes
                and all(map(is_, old, attributes.values()))
                and name_class(type(value)) is node.name
            ):
                nodes.append(node)
                handlers.append(_INSTANCE)
                all_children.append(old.copy())
                all_values.append(old)
                continue
        handler, excluded, detail = classify(value), NO_NAMES, None
        if handler is _PARTIAL:
            if (policy := env_policy(value)) is None:
                handler = HANDLERS["external"]
            excluded = policy or NO_NAMES
        elif handler is _INSTANCE:
            if excluded := get_excluded_names(value):
                handler = _PARTIAL
            else:
                detail = _name_module_object(value, root_modules)
        attributes = handler.get_attributes(value) if handler.has_attributes else {}
        if handler is _PARTIAL:
            attributes = {name: attributes[name] for name in sorted(attributes.keys() - excluded)}
        children = [*attributes.values(), *handler.get_items(value)]
        values, references = children.copy(), []
        for position, child in enumerate(children):
            if type(child) not in ATOMS and not (type(child) is tuple and is_inline(child)):
                if (child_index := indices.setdefault(id(child), len(objects))) == len(objects):
                    objects.append(child)
                references.append((position, child_index))
                values[position] = None
        old = old_children.get(id(value))
        if handler is _GENERATOR and isinstance(value, np.random.Generator):
            generator_indices.append(len(nodes))
            old = None if old and old[-1] is value.bit_generator else old  # It was linked, and had no payload.
        if handler.has_payload:
            children.append(handler.read_payload(value, old[-1] if old else None))
            values.append(children[-1])
        if detects_mutations and old is not None and (len(old) != len(children) or not all(map(is_, old, children))):
            mutated_ids.add(id(value))
        name, handler_detail = handler.describe(value)
        if root_modules and handler is _ARRAY:
            name = _name_module_object(value, root_modules) or name
        elif root_modules and type(value) in (list, dict):
            detail = _name_module_object(value, root_modules)
        fields = handler.tag, name, detail or handler_detail, tuple(attributes), len(values), tuple(references)
        nodes.append(_new_node(Node, fields))
        handlers.append(handler)
        all_children.append(children)
        all_values.append(values)
    mutated_ids |= previous.mutated_ids & indices.keys() if previous else set()
    for index in generator_indices:
        if (target := indices.get(id(objects[index].bit_generator))) is not None:
            handlers[index], all_children[index], all_values[index] = _LINKED_GENERATOR, [objects[target]], [None]
            nodes[index] = Node(_LINKED_GENERATOR.tag, "Generator", None, (), 1, ((0, target),))
    if _BORROWED in handlers:
        _link_engine_views(objects, handlers, nodes, all_children, all_values)
    state = GraphState(intern_topology(tuple(nodes)), _make_chunks(_concatenate(all_values), previous))
    return Scan(objects, handlers, all_children, state, mutated_ids)


def _index_leaf_instances(scan: Scan | None) -> dict[int, Node]:
    """Return, by id, the nodes of the instances that have only leaves, all in their `__dict__`."""
    pairs = zip(scan.objects, scan.topology.nodes, strict=True) if scan else ()
    return {
        id(value): node
        for value, node in pairs
        if node.tag == "instance" and not node.references and _get_attribute_access(type(value), _INSTANCE) == "dict"
    }


def _get_user_modules(roots: dict[str, Any]) -> list[str]:
    modules = {get_module(base) for root in roots.values() for base in type(root).__mro__}
    return sorted(filter(is_user_module, modules))


def _name_module_object(value: Any, root_modules: list[str]) -> str | None:
    module = get_module(type(value))
    for name in (module, *root_modules) if is_user_module(module) else root_modules:
        if (entry := index_module_objects(name).get(id(value))) is not None:
            return entry[0]
    return None


def _link_engine_views(
    objects: list[Any], handlers: list[Handler], nodes: list[Any], children: list[list[Any]], values: list[list[Any]]
) -> None:
    """Describe each array that lies in the memory of an engine by that engine and its field."""
    engines = [(index, handler) for index, handler in enumerate(handlers) if isinstance(handler, EngineHandler)]
    for index in [index for index, handler in enumerate(handlers) if handler is _BORROWED]:
        view = objects[index]
        for engine_index, handler in engines:
            engine = objects[engine_index]
            if field := handler.find_field(engine, view.__array_interface__["data"][0]):
                detail = field, *describe_view(view, getattr(engine, field))
                handlers[index], children[index], values[index] = HANDLERS["engine_view"], [engine], [None]
                nodes[index] = Node("engine_view", "ndarray", detail, (), 1, ((0, engine_index),))


def _make_chunks(values: list[Any], previous: Scan | None) -> tuple[Chunk, ...]:
    chunks = [Chunk(values[start : start + CHUNK_SIZE]) for start in range(0, len(values), CHUNK_SIZE)]
    for index, (new, old) in enumerate(zip(chunks, previous.state.chunks if previous else (), strict=False)):
        if len(new) == len(old) and all(map(is_, new, old)):
            chunks[index] = old
    return tuple(chunks)
