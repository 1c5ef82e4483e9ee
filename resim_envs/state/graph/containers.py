"""The handlers for the containers of `builtins` and `collections`, and their subclasses."""

from __future__ import annotations

import gc
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Sequence
from typing import Any

from resim_envs.state.graph.handler import Handler, LoadOptions
from resim_envs.state.graph.names import Resolver, name_class
from resim_envs.state.graph.set_layout import read_set_layout, write_set
from resim_envs.state.graph.topology import Node


class ListHandler(Handler):
    """`list`."""

    tag = "list"
    base: Any = list

    def get_views(self, value: Any) -> Sequence[Any]:
        return (value,)

    def get_items(self, value: Any) -> Sequence[Any]:
        return list(self.base.__iter__(value))

    def create(self, node: Node, resolver: Resolver) -> Any:
        return self.base.__new__(resolver.find(node.name))

    def fill(self, value: Any, items: list[Any], options: LoadOptions) -> None:
        self.base.clear(value)
        self.base.extend(value, items)


class DequeHandler(ListHandler):
    """`deque`."""

    tag = "deque"
    base = deque

    def describe(self, value: Any) -> tuple[str, Any]:
        return name_class(type(value)), value.maxlen

    def create(self, node: Node, resolver: Resolver) -> Any:
        queue = super().create(node, resolver)
        deque.__init__(queue, (), node.detail)
        return queue


class SetHandler(ListHandler):
    """`set`, whose payload is the layout of its hash table."""

    tag = "set"
    base = set
    has_payload = True
    fill_order = 1

    def read_payload(self, value: Any, previous: Any) -> Any:
        layout = read_set_layout(value)
        return previous if layout == previous else layout

    def fill(self, value: Any, items: list[Any], options: LoadOptions) -> None:
        write_set(value, items[:-1], items[-1])


class DictHandler(ListHandler):
    """`dict`. Its items are its keys and then its values."""

    tag = "dict"
    base: Any = dict
    fill_order = 1

    def get_views(self, value: Any) -> Sequence[Any]:
        return self.base.keys(value), self.base.values(value)

    def get_items(self, value: Any) -> Sequence[Any]:
        return [*self.base.keys(value), *self.base.values(value)]

    def fill(self, value: Any, items: list[Any], options: LoadOptions) -> None:
        self.base.clear(value)
        for key, item in zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True):
            self.base.__setitem__(value, key, item)


class AttributeDictHandler(DictHandler):
    """A subclass of `dict` after `self.__dict__ = self`, which makes its entries its attributes."""

    tag = "attribute_dict"
    has_attributes = False

    def create(self, node: Node, resolver: Resolver) -> Any:
        value = super().create(node, resolver)
        object.__setattr__(value, "__dict__", value)
        return value


class OrderedDictHandler(DictHandler):
    """`OrderedDict`, which keeps its order apart from its dict."""

    tag = "ordered_dict"
    base = OrderedDict


class DefaultDictHandler(DictHandler):
    """`defaultdict`, whose factory counts as an attribute."""

    tag = "defaultdict"
    base = defaultdict

    def get_attributes(self, value: Any) -> dict[str, Any]:
        return {**super().get_attributes(value), "default_factory": value.default_factory}

    def set_attributes(self, value: Any, attributes: dict[str, Any]) -> None:
        value.default_factory = attributes.pop("default_factory")
        super().set_attributes(value, attributes)


class TupleHandler(Handler):
    """A named tuple, or a tuple with an item that is not a leaf."""

    tag = "tuple"
    base: Any = tuple
    is_mutable = False

    def get_items(self, value: Any) -> Sequence[Any]:
        return list(self.base.__iter__(value))

    def build(self, node: Node, items: list[Any], resolver: Resolver) -> Any:
        return self.base.__new__(resolver.find(node.name), items)


class FrozenSetHandler(TupleHandler):
    """`frozenset`."""

    tag = "frozenset"
    base = frozenset


class ScalarSubclassHandler(Handler):
    """An instance of a subclass of `int`, `float` or `str`."""

    tag = "scalar_subclass"
    is_mutable = False

    def get_items(self, value: Any) -> Sequence[Any]:
        return next(base.__getnewargs__(value) for base in (int, float, str) if isinstance(value, base))  # type: ignore[arg-type]

    def build(self, node: Node, items: list[Any], resolver: Resolver) -> Any:
        base: Any = {int: int, float: float, str: str}[type(items[0])]
        return base.__new__(resolver.find(node.name), items[0])


class MappingProxyHandler(Handler):
    """`types.MappingProxyType`, whose item is its mapping."""

    tag = "mapping_proxy"
    is_mutable = has_attributes = False

    def get_items(self, value: Any) -> Sequence[Any]:
        return gc.get_referents(value)

    def build(self, node: Node, items: list[Any], resolver: Resolver) -> Any:
        return types.MappingProxyType(items[0])


class DictViewHandler(MappingProxyHandler):
    """The keys, values or items of a dict, which is its item."""

    tag = "dict_view"

    def build(self, node: Node, items: list[Any], resolver: Resolver) -> Any:
        base: Any = OrderedDict if isinstance(items[0], OrderedDict) else dict
        return {"keys": base.keys, "values": base.values, "items": base.items}[node.name.rpartition("_")[2]](items[0])
