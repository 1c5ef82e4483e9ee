"""The handlers for classes, functions, closures, bound methods and constants."""

from __future__ import annotations

import contextlib
import enum
import functools
import gc
import random
import types
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from resim_envs.state.graph.arrays import describe_dtype, make_dtype
from resim_envs.state.graph.handler import Handler, LoadOptions
from resim_envs.state.graph.names import Resolver, name_class, name_code, name_global, register_name
from resim_envs.state.graph.rngs import GLOBAL_RNGS
from resim_envs.state.graph.topology import Node

CACHED_FUNCTION_TYPE: Any = type(functools.cache(abs))
_DATA_TYPES = (list, dict, set, deque, np.random.Generator, np.random.RandomState, random.Random)


class ConstantHandler(Handler):
    """A class, a module, or a function that is resolved by its name."""

    tag = "constant"
    is_mutable = has_attributes = False

    def describe(self, value: Any) -> tuple[str, Any]:
        if isinstance(value, type):
            return name_class(value), None
        return register_name(name_global(value) or f"module {value.__name__}", value), None

    def build(self, node: Node, items: list[Any], resolver: Resolver) -> Any:
        return resolver.find_constant(node.name)


class GlobalRngHandler(ConstantHandler):
    """The RNG behind the functions of `np.random` or of `random`, whose state `GlobalRngs` saves."""

    tag = "global_rng"

    def describe(self, value: Any) -> tuple[str, Any]:
        return next(name for name, rng in GLOBAL_RNGS.items() if rng is value), None

    def build(self, node: Node, items: list[Any], resolver: Resolver) -> Any:
        return GLOBAL_RNGS[node.name]


class DtypeHandler(ConstantHandler):
    """`np.dtype`."""

    tag = "dtype"

    def describe(self, value: Any) -> tuple[str, Any]:
        return "dtype", describe_dtype(value)

    def build(self, node: Node, items: list[Any], resolver: Resolver) -> Any:
        return make_dtype(node.detail)


class EnumHandler(ConstantHandler):
    """A member of an enum, whose item is its name, or for a flag its value."""

    tag = "enum"

    def describe(self, value: Any) -> tuple[str, Any]:
        return name_class(type(value)), None

    def get_items(self, value: Any) -> Sequence[Any]:
        return (value.value if isinstance(value, enum.Flag) else value.name,)

    def build(self, node: Node, items: list[Any], resolver: Resolver) -> Any:
        cls = resolver.find(node.name)
        return enum.Enum.__new__(cls, items[0]) if issubclass(cls, enum.Flag) else cls.__members__[items[0]]


class FunctionHandler(Handler):
    """A lambda or a nested function. Its items are its defaults and its cells."""

    tag = "function"
    is_mutable = False

    def describe(self, value: Any) -> tuple[str, Any]:
        name = name_code(value.__globals__.get("__name__", ""), value.__code__)
        return register_name(name, (value.__code__, value.__globals__)), None

    def get_items(self, value: Any) -> Sequence[Any]:
        return value.__defaults__, value.__kwdefaults__, *(value.__closure__ or ())

    def build(self, node: Node, items: list[Any], resolver: Resolver) -> Any:
        code, namespace = resolver.find_code(node.name)
        function = types.FunctionType(code, namespace, None, items[0], tuple(items[2:]) or None)
        function.__kwdefaults__ = items[1]
        return function


class CellHandler(Handler):
    """A variable of a closure."""

    tag = "cell"
    has_attributes = has_fixed_items = False

    def get_items(self, value: Any) -> Sequence[Any]:
        try:
            return (value.cell_contents,)
        except ValueError:
            return ()

    def create(self, node: Node, resolver: Resolver) -> Any:
        return types.CellType()

    def fill(self, value: Any, items: list[Any], options: LoadOptions) -> None:
        if items:
            value.cell_contents = items[0]
        else:
            del value.cell_contents


def _bind_method(owner: Any, name: str) -> Any:
    return getattr(type(owner), name).__get__(owner)


def is_resolvable_by_name(method: Any) -> bool:
    """Return whether a bound method is the one of that name in the class of its object."""
    with contextlib.suppress(AttributeError, TypeError):
        return bool(_bind_method(method.__self__, method.__name__) == method)
    return False


class MethodHandler(Handler):
    """A method of a class, bound to its item."""

    tag = "method"
    is_mutable = has_attributes = False

    def describe(self, value: Any) -> tuple[str, Any]:
        return f"{name_class(type(value.__self__))}.{value.__name__}", None

    def get_items(self, value: Any) -> Sequence[Any]:
        return (value.__self__,)

    def build(self, node: Node, items: list[Any], resolver: Resolver) -> Any:
        owner, name = items[0], node.name.rpartition(".")[2]
        is_data_method = type(owner) in _DATA_TYPES and not name.startswith("_")
        if not (resolver.trusted or is_data_method or resolver.is_live(f"{name_class(type(owner))}.{name}")):
            function = getattr(type(owner), name)
            if not isinstance(function, types.FunctionType) or not resolver.is_env_module(function.__module__):
                raise resolver.make_error(node.name)
        return _bind_method(owner, name)


class BoundFunctionHandler(Handler):
    """Any other function that is bound to an object."""

    tag = "bound_function"
    is_mutable = has_attributes = False

    def get_items(self, value: Any) -> Sequence[Any]:
        return value.__func__, value.__self__

    def build(self, node: Node, items: list[Any], resolver: Resolver) -> Any:
        return types.MethodType(*items)


class PartialFunctionHandler(Handler):
    """`functools.partial`."""

    tag = "partial_function"
    is_mutable = False

    def get_items(self, value: Any) -> Sequence[Any]:
        return value.func, value.args, value.keywords

    def build(self, node: Node, items: list[Any], resolver: Resolver) -> Any:
        function: Any = functools.partial(items[0])
        function.__setstate__((*items, None))  # Unlike the constructor, it keeps the dict of keywords itself.
        return function


def _get_cache_entries(function: Any) -> dict[Any, Any]:
    """Return the dict in which `functools.lru_cache` stores results. Only the garbage collector exposes it."""
    referents = reversed(gc.get_referents(function))
    return next(item for item in referents if type(item) is dict and item is not vars(function))


class CachedFunctionHandler(Handler):
    """A result of `functools.lru_cache`. Its items are the function, the cache's parameters, its keys and its results.

    The entries of a cache with a `maxsize` cannot be written, so a restore that changes them leaves it empty.
    """

    tag = "cached_function"
    is_mutable = has_attributes = has_fixed_items = False
    fill_order = 1

    def get_items(self, value: Any) -> Sequence[Any]:
        parameters, entries = value.cache_parameters(), _get_cache_entries(value)
        results = entries.values()
        if parameters["maxsize"] is not None:  # The referents begin with each key, result and class of a list node.
            results = gc.get_referents(value)[2 : 1 + 3 * len(entries) : 3]  # type: ignore[assignment]
        return value.__wrapped__, parameters["maxsize"], parameters["typed"], *entries, *results

    def build(self, node: Node, items: list[Any], resolver: Resolver) -> Any:
        return functools.lru_cache(items[1], items[2])(items[0])

    def fill(self, value: Any, items: list[Any], options: LoadOptions) -> None:
        if value.cache_parameters()["maxsize"] is None:
            end = 3 + (len(items) - 3) // 2
            _get_cache_entries(value).update(zip(items[3:end], items[end:], strict=True))


class ClassAttributes:
    """A root that stands for the data attributes of a class."""

    def __init__(self, cls: type, excluded_names: frozenset[str]) -> None:
        self.cls, self._excluded_names = cls, excluded_names
        self._namespace_size = -1
        self._names: list[str] = []

    def get_attributes(self) -> dict[str, Any]:
        """Return the attributes of the class itself, without methods and other descriptors."""
        namespace = vars(self.cls)
        if len(namespace) != self._namespace_size:
            self._namespace_size, self._names = len(namespace), list(filter(self._is_data, namespace))
        return {name: namespace[name] for name in self._names if name in namespace}

    def _is_data(self, name: str) -> bool:
        cls = type(vars(self.cls)[name])
        is_internal = name.startswith(("__", "_abc_", "_is_protocol")) or name in self._excluded_names
        return not (is_internal or hasattr(cls, "__get__") or issubclass(cls, type | types.ModuleType))


class ClassAttributesHandler(Handler):
    """`ClassAttributes`."""

    tag = "class_attributes"
    is_pinned = True

    def get_attributes(self, value: Any) -> dict[str, Any]:
        return value.get_attributes()

    def set_attributes(self, value: Any, attributes: dict[str, Any]) -> None:
        current = self.get_attributes(value)
        for name in current.keys() - attributes.keys():
            delattr(value.cls, name)
        for name, item in attributes.items():
            if name in current or not (hasattr(value.cls, name) or name.startswith("__")):
                setattr(value.cls, name, item)
