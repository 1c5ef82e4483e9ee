"""The saved form of an object graph: a topology that many states share, and the values of its leaves."""

from __future__ import annotations

import functools
import weakref
from itertools import accumulate, chain
from typing import Any, NamedTuple

from resim_envs.state.tree_nodes import ATOMS, register_node_type

CHUNK_SIZE = 16
"""Values are stored in tuples of this length, so that successive states share the tuples that did not change."""
_MAX_INLINE_ITEMS, _MAX_INLINE_DEPTH = 32, 4
RNG_TAGS = frozenset({"generator", "random_state", "random", "torch_generator"})


class Chunk(tuple[Any, ...]):
    """`CHUNK_SIZE` values of a state. A file stores each chunk once."""

    __slots__ = ()


class Node(NamedTuple):
    """One object. Its children are its attributes and then its items; each is a leaf, or a reference to a node."""

    tag: str
    name: str
    """The name of its class, or of the object itself if it is a function, a constant or a module's array."""
    detail: Any
    """What else is needed to create it, such as an array's shape."""
    attributes: tuple[str, ...]
    value_count: int
    """The number of children, plus one if it has a payload: state that is not a Python object."""
    references: tuple[tuple[int, int], ...]
    """Pairs of a child's position and its node index."""


def is_leaf(value: Any) -> bool:
    """Return whether `value` is immutable data: a scalar, a string, bytes, or a tuple of those."""
    cls = type(value)
    return cls in ATOMS or (cls is tuple and (ATOMS.issuperset(map(type, value)) or all(map(is_leaf, value))))


def is_inline(value: Any, depth: int = 0) -> bool:
    """Return whether `value` is a leaf that is small enough to be stored in a chunk. Other tuples are nodes."""
    if type(value) is not tuple:
        return type(value) in ATOMS
    if len(value) > _MAX_INLINE_ITEMS or depth == _MAX_INLINE_DEPTH:
        return False
    return ATOMS.issuperset(map(type, value)) or (len(value) <= 4 and all(is_inline(item, depth + 1) for item in value))


def is_same_leaf(first: Any, second: Any) -> bool:
    """Return whether `first`, a leaf, and `second` are indistinguishable."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(is_same_leaf, first, second))
    return bool(first == second) if first and first == first else repr(first) == repr(second)  # -0.0 and NaN


@functools.lru_cache(maxsize=1 << 14)
def _list_sources(index: int, value_count: int) -> list[tuple[int, int]]:
    return [(index, position) for position in range(value_count)]


class Topology:
    """The nodes of a graph in breadth-first order. Node 0 is the dict of the roots. Create it by `intern_topology`."""

    def __init__(self, nodes: tuple[Node, ...], trusted: bool) -> None:
        self.nodes = nodes
        self.trusted = trusted
        """False if it was read from a file, whose names then resolve only within the environment's packages."""
        self._trusted_copy: Topology | None = None
        self.offsets = [0, *accumulate(node.value_count for node in nodes)]

    def __reduce__(self) -> tuple[Any, ...]:
        return intern_topology, (self.nodes, self.trusted)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Topology) and self.trusted_copy is other.trusted_copy)

    __hash__ = object.__hash__

    @property
    def trusted_copy(self) -> Topology:
        """The equal topology of live objects."""
        if not self.trusted and self._trusted_copy is None:
            self._trusted_copy = intern_topology(self.nodes)
        return self._trusted_copy or self

    @functools.cached_property
    def rng_indices(self) -> list[int]:
        """The nodes that are RNGs."""
        return [index for index, node in enumerate(self.nodes) if node.tag in RNG_TAGS]

    @functools.cached_property
    def opaque_indices(self) -> list[int]:
        """The nodes whose state cannot be read."""
        return [index for index, node in enumerate(self.nodes) if node.tag == "opaque"]

    @functools.cached_property
    def parents(self) -> list[list[tuple[int, int]]]:
        """For each node, the index of every node that refers to it, with the position of that child."""
        parents: list[list[tuple[int, int]]] = [[] for _ in self.nodes]
        for index, node in enumerate(self.nodes):
            for position, child in node.references:
                parents[child].append((index, position))
        return parents

    @functools.cached_property
    def child_indices(self) -> list[dict[int, int]]:
        """For each node, the node index of each child that is not a leaf, by position."""
        return [dict(node.references) for node in self.nodes]

    @functools.cached_property
    def sources(self) -> list[list[tuple[int, int]]]:
        """For each node, a pair of its index and a position for each of its values."""
        return [_list_sources(index, node.value_count) for index, node in enumerate(self.nodes)]

    @functools.cached_property
    def value_locations(self) -> list[tuple[int, int]]:
        """The node and the position of every value."""
        return list(chain.from_iterable(self.sources))


_topologies: weakref.WeakValueDictionary[Any, Topology] = weakref.WeakValueDictionary()


def intern_topology(nodes: tuple[Node, ...], trusted: bool = True) -> Topology:
    """Return the topology of `nodes`. Equal ones are one object, also for different environments."""
    if (topology := _topologies.get((nodes, trusted))) is None:
        nodes = tuple(map(_intern_node, nodes))
        topology = _topologies[nodes, trusted] = Topology(nodes, trusted)
    return topology


@functools.lru_cache(maxsize=1 << 14)
def _intern_node(node: Node) -> Node:
    return node


class GraphState:
    """An immutable state of a graph. A value is None where the topology has a reference."""

    __slots__ = ("chunks", "topology")

    def __init__(self, topology: Topology, chunks: tuple[Chunk, ...]) -> None:
        self.topology, self.chunks = topology, chunks

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphState, (self.topology, self.chunks)

    def __deepcopy__(self, memo: dict[int, Any]) -> GraphState:
        return self

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, GraphState):
            return False
        return self.topology == other.topology and is_same_leaf(self.chunks, other.chunks)

    def get_values(self) -> list[Any]:
        """Return the values of all nodes, in order."""
        return list(chain.from_iterable(self.chunks))


def _split_topology(topology: Topology) -> list[Any]:
    return [(*node[:5], tuple(chain.from_iterable(node.references))) for node in topology.nodes]


def _join_topology(items: list[Any]) -> Topology:
    nodes = []
    if not all(map(is_leaf, items)):
        raise ValueError("a node of an object graph is not immutable data")
    for tag, name, detail, attributes, value_count, numbers in items:
        references = tuple(zip(numbers[::2], numbers[1::2], strict=True))
        if not (
            all(type(text) is str for text in (tag, name, *attributes))
            and all(type(number) is int for number in (value_count, *numbers))
            and len(attributes) <= value_count
            and all(0 <= position < value_count and 0 < child < len(items) for position, child in references)
        ):
            raise ValueError("an invalid node in an object graph")
        nodes.append(Node(tag, name, detail, tuple(attributes), value_count, references))
    return intern_topology(tuple(nodes), trusted=False)


def _join_state(items: list[Any]) -> GraphState:
    topology, chunks = items
    if not isinstance(topology, Topology) or type(chunks) is not tuple or set(map(type, chunks)) - {Chunk}:
        raise ValueError("an invalid object graph")
    lengths = list(map(len, chunks))
    if sum(lengths) != topology.offsets[-1] or set(lengths[:-1]) - {CHUNK_SIZE}:
        raise ValueError("an object graph with the wrong number of values")
    return GraphState(topology, chunks)


def _join_chunk(items: list[Any]) -> Chunk:
    if not all(map(is_leaf, items)):
        raise ValueError("a value of an object graph is not immutable data")
    return Chunk(items)


register_node_type(Chunk, "chunk", iter, _join_chunk, is_shared=True)
register_node_type(Topology, "topology", _split_topology, _join_topology, is_shared=True)
register_node_type(GraphState, "graph", lambda state: (state.topology, state.chunks), _join_state)
