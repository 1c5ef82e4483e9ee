"""The handlers for objects that are written in C and describe themselves through the pickle protocol."""

from __future__ import annotations

import array
import io
import pickle
import sys
import types
import weakref
from collections.abc import Sequence
from typing import Any

from resim_envs.state.classes import find_global, get_module, get_package
from resim_envs.state.errors import MissingObjectError
from resim_envs.state.graph.handler import Handler, LoadOptions
from resim_envs.state.graph.names import Resolver, name_class
from resim_envs.state.graph.topology import Node

_CONSTRUCTORS = {
    "builtins": ("iter", "reversed", "enumerate", "zip", "map", "filter", "range", "slice"),
    "itertools": ("count", "cycle", "repeat", "chain", "islice", "accumulate"),
    "datetime": ("date", "time", "datetime", "timedelta", "timezone"),
    "pathlib": ("PosixPath", "PurePosixPath", "WindowsPath", "PureWindowsPath"),
    "decimal": ("Decimal",),
    "operator": ("itemgetter",),
    "re": ("_compile",),
    "pandas._libs.tslibs.timestamps": ("_unpickle_timestamp",),
    "pandas._libs.tslibs.timedeltas": ("_timedelta_unpickle",),
}
"""The only callables through which a file builds such objects. None of them consumes an iterator or does I/O."""


def _name_constructor(value: Any) -> str | None:
    try:
        constructor = value.__reduce_ex__(2)[0]
    except (TypeError, AttributeError, pickle.PicklingError):
        return None
    module = get_module(constructor) if get_module(constructor) in _CONSTRUCTORS else get_package(constructor)
    return f"{module}:{constructor.__name__}" if constructor.__name__ in _CONSTRUCTORS.get(module, ()) else None


def is_reducible(value: Any) -> bool:
    """Return whether `ReducedHandler` handles `value`."""
    is_standard = get_package(type(value)) in sys.stdlib_module_names
    return is_standard and _name_constructor(value) is not None


class ReducedHandler(Handler):
    """An iterator or a value such as a date. Its items are its state and its constructor's arguments."""

    tag = "reduced"
    is_mutable = has_attributes = has_fixed_items = False
    fill_order = 4  # An iterator limits its position to the length of its sequence, which must be filled first.

    def describe(self, value: Any) -> tuple[str, Any]:
        return str(_name_constructor(value)), None

    def get_items(self, value: Any) -> Sequence[Any]:
        _, arguments, *state = value.__reduce_ex__(2)
        return state[0] if state else None, *arguments

    def build(self, node: Node, items: list[Any], resolver: Resolver) -> Any:
        module, _, name = node.name.partition(":")
        if name not in _CONSTRUCTORS.get(module, ()):
            raise resolver.make_error(node.name)
        return find_global(node.name)(*items[1:])

    def fill(self, value: Any, items: list[Any], options: LoadOptions) -> None:
        if items[0] is not None:
            value.__setstate__(items[0])


class BufferHandler(Handler):
    """`bytearray` and `array.array`."""

    tag = "buffer"
    has_attributes = False
    has_payload = True

    def describe(self, value: Any) -> tuple[str, Any]:
        return name_class(type(value)), getattr(value, "typecode", None)

    def create(self, node: Node, resolver: Resolver) -> Any:
        return bytearray() if node.detail is None else array.array(node.detail)

    def read_payload(self, value: Any, previous: Any) -> Any:
        content = bytes(value)
        return previous if content == previous else content

    def fill(self, value: Any, items: list[Any], options: LoadOptions) -> None:
        value[:] = memoryview(items[0]) if type(value) is bytearray else array.array(value.typecode, items[0])


class WeakReferenceHandler(Handler):
    """`weakref.ref` and `weakref.proxy`, whose item is the referent."""

    tag = "weak_reference"
    is_mutable = has_attributes = False

    def get_items(self, value: Any) -> Sequence[Any]:
        if type(value) not in weakref.ProxyTypes:
            return (weakref.ref.__call__(value),)
        try:
            return (value.__sizeof__.__self__,)
        except ReferenceError:
            return (None,)

    def build(self, node: Node, items: list[Any], resolver: Resolver) -> Any:
        referent = set() if items[0] is None else items[0]
        return weakref.proxy(referent) if node.name.endswith("ProxyType") else weakref.ref(referent)


class WeakMethodHandler(WeakReferenceHandler):
    """`weakref.WeakMethod`, whose items are the function and the object of its method, if that is alive."""

    tag = "weak_method"

    def get_items(self, value: Any) -> Sequence[Any]:
        return () if (method := value()) is None else (method.__func__, method.__self__)

    def build(self, node: Node, items: list[Any], resolver: Resolver) -> Any:
        return weakref.WeakMethod(types.MethodType(*(items or (len, set()))))


def is_picklable(value: Any) -> bool:
    """Return whether `PickledHandler` handles `value`."""
    try:
        pickle.dumps(value)
    except Exception:
        return False
    return True


class _StatePickler(pickle.Pickler):
    """Clears the cached properties of pandas' arrays, so that reading a data frame does not change its pickle."""

    def reducer_override(self, value: Any) -> Any:
        if get_module(type(value)).startswith(("pandas.arrays", "pandas.core.arrays")):
            getattr(value, "__dict__", {}).pop("_cache", None)
        return NotImplemented


class PickledHandler(Handler):
    """Any other object that can be pickled, such as a data frame.

    A pickle that has been in a file is never loaded: it only matches an object that has the same pickle.
    """

    tag = "pickled"
    is_mutable = has_attributes = False
    has_payload = True

    def read_payload(self, value: Any, previous: Any) -> Any:
        _StatePickler(stream := io.BytesIO(), 5).dump(value)
        content = stream.getvalue()
        return previous if content == previous else content

    def build(self, node: Node, items: list[Any], resolver: Resolver) -> Any:
        if not resolver.trusted:
            raise MissingObjectError(
                f"the snapshot contains a {node.name:.100} that differs from the environment's, and a file cannot "
                "create one without running code; save its data with get_snapshot() and set_snapshot(data)"
            )
        return pickle.loads(items[0])
