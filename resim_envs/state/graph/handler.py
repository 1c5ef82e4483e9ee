"""The interface through which the graph reads, creates and writes one family of objects."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

from resim_envs.state.classes import get_slot_descriptors
from resim_envs.state.errors import MissingObjectError
from resim_envs.state.graph.names import Resolver, name_class
from resim_envs.state.graph.topology import Node
from resim_envs.state.rng import Brancher

HANDLERS: dict[str, Handler] = {}
"""Every handler by its tag, which files store."""
NO_NAMES: frozenset[str] = frozenset()


@dataclasses.dataclass(slots=True)
class LoadOptions:
    """How a state is loaded."""

    brancher: Brancher | None = None
    """Seeds every RNG anew, instead of replaying its saved state."""
    preserves_models: bool = False
    """Whether the physical parameters of MuJoCo models are preserved."""
    preserves_engines: bool = False
    """Whether the arrays in an engine's memory are preserved, because action replay follows."""
    preserved_ids: Collection[int] = ()
    """The ids of live objects that are preserved, with all that they contain."""
    env_classes: Sequence[type] = ()
    """The classes of the environment, whose packages a file may refer to."""
    trusted: bool = True


class Handler:
    """Reads, creates and writes one family of objects. This base class handles instances by their attributes."""

    tag = "instance"
    is_mutable = True
    """Whether an object is created empty and then filled. Otherwise `build` makes it from its items."""
    is_pinned = False
    """Whether an object cannot be created, so that a restore needs its counterpart in the current graph."""
    has_attributes = True
    has_payload = False
    is_rng = False
    fill_order = 0
    """Objects are filled in this order: hash tables after their keys, a simulator's data after its model."""
    get_views: Callable[[Any], Sequence[Any]] | None = None
    """Returns sized iterables that always show the current items. Without it, `get_items` is called to find changes."""
    has_fixed_items = True

    def __init_subclass__(cls) -> None:
        HANDLERS[cls.tag] = cls()

    def describe(self, value: Any) -> tuple[str, Any]:
        """Return `Node.name` and `Node.detail`."""
        return name_class(type(value)), None

    def get_items(self, value: Any) -> Sequence[Any]:
        """Return the children that are not attributes."""
        return ()

    def get_attributes(self, value: Any) -> dict[str, Any]:
        """Return the attributes, which the caller does not modify."""
        attributes = vars(value) if type(value).__dictoffset__ else {}
        if descriptors := get_slot_descriptors(type(value)):
            attributes = dict(attributes)
            for name, descriptor in descriptors.items():
                try:
                    attributes[name] = descriptor.__get__(value)
                except AttributeError:
                    continue
        return attributes

    def set_attributes(self, value: Any, attributes: dict[str, Any]) -> None:
        """Make `attributes` the only ones, without calling `__setattr__` or a property."""
        for name, descriptor in get_slot_descriptors(type(value)).items():
            if name in attributes:
                descriptor.__set__(value, attributes.pop(name))
            elif name in self.get_attributes(value):
                descriptor.__delete__(value)
        if attributes or type(value).__dictoffset__:
            current = vars(value)
            if current is not value and list(current) != list(attributes):
                current.clear()
            dict.update(current, attributes)

    def set_attribute(self, value: Any, name: str, child: Any) -> None:
        """Set one attribute, without calling `__setattr__` or a property."""
        if descriptor := get_slot_descriptors(type(value)).get(name):
            descriptor.__set__(value, child)
        else:
            vars(value)[name] = child

    def create(self, node: Node, resolver: Resolver) -> Any:
        """Return an empty object of a mutable type, without calling its constructor."""
        if self.is_pinned:
            raise MissingObjectError(f"the snapshot contains a {node.name:.100} that the environment does not have")
        return object.__new__(resolver.find(node.name))

    def build(self, node: Node, items: list[Any], resolver: Resolver) -> Any:
        """Return an object of an immutable type."""
        raise NotImplementedError

    def read_payload(self, value: Any, previous: Any) -> Any:
        """Return the payload as a leaf: `previous` itself if it is unchanged."""
        raise NotImplementedError

    def fill(self, value: Any, items: list[Any], options: LoadOptions) -> None:
        """Set the items of a mutable object, or complete a built one. A payload follows them in `items`."""


HANDLERS[Handler.tag] = Handler()


class PartialHandler(Handler):
    """An instance of which some attributes are not saved, such as an environment."""

    tag = "partial"
    is_pinned = True

    def set_attributes(self, value: Any, attributes: dict[str, Any]) -> None:
        """Never clear the `__dict__`: an interrupt would lose the attributes that are not saved."""
        for name in self.get_attributes(value).keys() - attributes.keys():
            object.__delattr__(value, name) if name not in vars(value) else vars(value).pop(name)
        for name in get_slot_descriptors(type(value)).keys() & attributes.keys():
            self.set_attribute(value, name, attributes.pop(name))
        vars(value).update(attributes)


class ExternalHandler(Handler):
    """An object that is not state, such as a window, a lock or a file. A restore reuses the one at its path."""

    tag = "external"
    is_mutable = has_attributes = False

    def build(self, node: Node, items: list[Any], resolver: Resolver) -> Any:
        return None


class OpaqueHandler(ExternalHandler):
    """An object whose state cannot be read, such as a Box2D world."""

    tag = "opaque"
