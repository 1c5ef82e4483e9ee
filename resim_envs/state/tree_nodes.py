"""The container types that a tree can contain: how each splits into a tag and items, and how it is joined again."""

from __future__ import annotations

import dataclasses
import enum
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from resim_envs.state.classes import find_class, get_class_name
from resim_envs.state.rng import restore_generator

ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, np.bool_, np.str_, np.bytes_}
    | {np.dtype(code).type for code in np.typecodes["AllInteger"] + np.typecodes["AllFloat"]}
)
"""The immutable scalar types."""
SHARED_TYPES: set[type] = set()
"""The types of which a file stores each object once, however often its tree refers to it."""
_DEFAULT_FACTORIES = {cls.__name__: cls for cls in (int, float, bool, str, list, tuple, set, dict, deque, Counter)}
_splitters: dict[type, tuple[str, Callable[[Any], Iterable[Any]]]] = {}
_joiners: dict[str, Callable[[list[Any]], Any]] = {}


class UnresolvedObject:
    """Replaces a stored object whose class is not imported, so that the rest of the file remains readable."""

    def __init__(self, class_name: str) -> None:
        self._class_name = class_name

    def _raise(self, *arguments: Any) -> Any:
        raise ValueError(f"the file contains a {self._class_name:.100}; import its module before reading the file")

    __getattr__ = __getitem__ = __iter__ = __len__ = __eq__ = _raise
    __hash__ = object.__hash__


def register_node_type(
    cls: type,
    tag: str,
    split: Callable[[Any], Iterable[Any]],
    join: Callable[[list[Any]], Any],
    is_shared: bool = False,
) -> None:
    """Let trees contain instances of `cls`. `join` receives items from a file, and raises if they are invalid."""
    _splitters[cls], _joiners[tag] = (tag, split), join
    if is_shared:
        SHARED_TYPES.add(cls)


def split_node(value: Any) -> tuple[str, Iterable[Any]]:
    """Return the tag and the items of a container. Raises `TypeError` for an unsupported type."""
    cls = type(value)
    if cls not in _splitters:
        if isinstance(value, enum.Enum):
            return "enum", [get_class_name(cls), value.value]
        if isinstance(value, tuple) and hasattr(cls, "_fields"):
            return "named_tuple", [get_class_name(cls), *value]
        if dataclasses.is_dataclass(cls):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(cls)}
            return "dataclass", [get_class_name(cls), *_flatten_items(fields | getattr(value, "__dict__", {}))]
        cls = next((base for base in cls.__mro__ if base in _splitters), cls)
        if cls not in _splitters:
            raise TypeError(f"cannot store a {cls.__qualname__}; convert it to built-in containers or NumPy arrays")
    tag, split = _splitters[cls]
    return tag, split(value)


def join_node(tag: Any, items: list[Any]) -> Any:
    """The inverse of `split_node`."""
    if tag not in _joiners:
        raise ValueError(f"unknown tag {tag!r:.40}")
    return _joiners[tag](items)


def estimate_bytes(tree: Any, counted_ids: set[int] | None = None) -> int:
    """Return the approximate memory that `tree` retains: records, a `Snapshot`, or any tree of `write_tree`.

    An object is counted once. To measure what one more record adds to others, pass the same `counted_ids` for all of
    them, and keep them alive meanwhile: the parts that they share, such as a MuJoCo model, are then counted once.
    """
    counted_ids = set() if counted_ids is None else counted_ids
    byte_count, pending, temporaries = 0, [tree], []
    while pending:
        value = pending.pop()
        if id(value) in counted_ids:
            continue
        counted_ids.add(id(value))
        if isinstance(value, np.ndarray) and value.dtype != object:
            byte_count += max(sys.getsizeof(value), value.nbytes)
            continue
        byte_count += sys.getsizeof(value)
        if isinstance(value, np.ndarray):
            pending += value.flat
        elif type(value) in _splitters:
            temporaries.append(items := list(_splitters[type(value)][1](value)))
            pending += items
    counted_ids.discard(id(tree))  # A batch of records is usually a temporary, whose id is reused.
    return byte_count


def is_same_tree(first: Any, second: Any) -> bool:
    """Return whether two trees contain the same bits. NaN equals NaN."""
    if first is second:
        return True
    if isinstance(first, np.ndarray | np.generic | float) and isinstance(second, np.ndarray | np.generic | float):
        first, second = np.asarray(first), np.asarray(second)
        if (first.dtype, first.shape) != (second.dtype, second.shape):
            return False
        if first.dtype == object:
            return is_same_tree(list(first.flat), list(second.flat))
        return first.tobytes() == second.tobytes()
    if type(first) is not type(second):
        return False
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(is_same_tree(value, second[key]) for key, value in first.items())
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(is_same_tree, first, second))
    if isinstance(first, np.random.Generator):
        return is_same_tree(first.bit_generator.state, second.bit_generator.state)
    return bool(first == second)


def _flatten_items(mapping: Any) -> list[Any]:
    return [part for pair in mapping.items() for part in pair]


def _pair_items(items: list[Any]) -> dict[Any, Any]:
    return dict(zip(items[::2], items[1::2], strict=True))


def _split_defaultdict(mapping: Any) -> list[Any]:
    name = getattr(mapping.default_factory, "__name__", None)
    if _DEFAULT_FACTORIES.get(name or "") is not mapping.default_factory:
        raise TypeError(
            f"cannot store a defaultdict with default_factory={mapping.default_factory!r:.80}; "
            f"use one of {', '.join(_DEFAULT_FACTORIES)}, or a dict"
        )
    return [name, *_flatten_items(mapping)]


def _join_defaultdict(items: list[Any]) -> Any:
    return defaultdict(None if items[0] is None else _DEFAULT_FACTORIES[items[0]], _pair_items(items[1:]))


def _join_dataclass(cls: Any, items: list[Any]) -> Any:
    instance = object.__new__(cls)
    for name, value in _pair_items(items).items():
        if type(getattr(cls, name, None)).__name__ == "member_descriptor":
            getattr(cls, name).__set__(instance, value)
        else:
            vars(instance)[name] = value
    return instance


def _register_user_type(tag: str, accepts: Callable[[Any], bool], join: Callable[[Any, list[Any]], Any]) -> None:
    """Register a family of user-defined classes, whose instances are built without calling their constructors."""

    def join_instance(items: list[Any]) -> Any:
        if not isinstance(items[0], str):
            raise ValueError(f"the class name of a {tag} is not a string")
        if (cls := find_class(items[0])) is None:
            return UnresolvedObject(items[0])
        if not accepts(cls):
            raise ValueError(f"{items[0]} is not a {tag}")
        return join(cls, items[1:])

    _joiners[tag] = join_instance


for _cls in (list, tuple, set, frozenset):
    register_node_type(_cls, _cls.__name__, iter, _cls)
register_node_type(dict, "dict", _flatten_items, _pair_items)
register_node_type(OrderedDict, "OrderedDict", _flatten_items, lambda items: OrderedDict(_pair_items(items)))
register_node_type(Counter, "Counter", _flatten_items, lambda items: Counter(_pair_items(items)))
register_node_type(defaultdict, "defaultdict", _split_defaultdict, _join_defaultdict)
register_node_type(deque, "deque", lambda queue: [queue.maxlen, *queue], lambda items: deque(items[1:], items[0]))
register_node_type(complex, "complex", lambda number: [number.real, number.imag], lambda items: complex(*items))
register_node_type(
    np.ndarray,
    "objects",
    lambda array: [array.shape, *array.flat],
    lambda items: np.fromiter(items[1:], object, len(items) - 1).reshape(items[0]),
)
register_node_type(
    np.random.Generator, "generator", lambda rng: [rng.bit_generator.state], lambda items: restore_generator(*items)
)
_register_user_type("enum", lambda cls: issubclass(cls, enum.Enum), lambda cls, items: enum.Enum.__new__(cls, *items))
_register_user_type("named_tuple", lambda cls: issubclass(cls, tuple) and hasattr(cls, "_fields"), tuple.__new__)
_register_user_type(
    "dataclass", lambda cls: dataclasses.is_dataclass(cls) and not hasattr(cls, "__del__"), _join_dataclass
)
