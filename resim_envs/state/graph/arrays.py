"""The handlers for arrays, their views, and tensors."""

from __future__ import annotations

import functools
import math
import sys
from array import array as TypedBuffer
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from resim_envs.state.graph.handler import Handler, LoadOptions
from resim_envs.state.graph.names import Resolver, name_class
from resim_envs.state.graph.topology import Node


def get_root_array(array: Any) -> Any:
    """Return the last array in the chain of `array.base`, or the `bytearray` or `array.array` at its end."""
    while True:
        base = array.base
        if type(base).__name__ == "DummyArray":  # `as_strided` and `sliding_window_view` insert one.
            base = base.base
        if type(buffer := base.obj if type(base) is memoryview else base) in (bytearray, TypedBuffer):
            return buffer
        if not isinstance(base, np.ndarray | np.void):
            return array
        array = base


def _get_ndarray_view(value: Any) -> NDArray[Any]:
    """Return an `ndarray` that shares the memory of an array of any class, a structured scalar or a buffer."""
    return np.frombuffer(value, np.uint8) if type(value) in (bytearray, TypedBuffer) else np.asarray(value)


def describe_dtype(dtype: np.dtype[Any]) -> Any:
    """Return `dtype` as a leaf."""
    if dtype.names is None:
        return dtype.str if dtype.subdtype is None else ("subarray", describe_dtype(dtype.base), dtype.shape)
    fields: Any = dtype.fields
    formats, offsets = zip(*((describe_dtype(fields[name][0]), fields[name][1]) for name in dtype.names), strict=True)
    return "struct", dtype.names, formats, offsets, dtype.itemsize


@functools.lru_cache(maxsize=256)
def make_dtype(description: Any) -> np.dtype[Any]:
    """The inverse of `describe_dtype`."""
    if isinstance(description, str):
        return np.dtype(description)
    if description[0] == "subarray":
        return np.dtype((make_dtype(description[1]), description[2]))
    _, names, formats, offsets, itemsize = description
    return np.dtype(
        {"names": names, "formats": list(map(make_dtype, formats)), "offsets": offsets, "itemsize": itemsize}
    )


def describe_view(view: NDArray[Any], base: NDArray[Any]) -> tuple[Any, ...]:
    """Return the arguments of `make_view` that follow `base`."""
    offset = view.__array_interface__["data"][0] - base.__array_interface__["data"][0]
    return describe_dtype(view.dtype), view.shape, offset, view.strides, view.flags.writeable


def make_view(base: NDArray[Any], dtype: Any, shape: Any, offset: int, strides: Any, writeable: bool) -> NDArray[Any]:
    """Return a view of `base`. NumPy checks that it lies within `base`."""
    if type(base) is np.ndarray and base.dtype.kind == make_dtype(dtype).kind == "O":
        if any(byte_count % base.itemsize for byte_count in (offset, *strides)):
            raise ValueError("the offset and strides of a view of objects must be multiples of the item size")
        np.ndarray(shape, np.intp, np.empty(base.size, np.intp), offset, strides)  # `as_strided` checks no bounds.
        start = base.ravel("K")[offset // base.itemsize :]
        return np.lib.stride_tricks.as_strided(start, shape, strides, writeable=bool(writeable))
    if type(base) is not np.ndarray or base.dtype.hasobject or make_dtype(dtype).hasobject:
        raise ValueError("a view must be of an array of numbers")
    view = np.ndarray(shape, make_dtype(dtype), base.ravel("K").view(np.uint8), offset, strides)
    view.flags.writeable = bool(writeable) and view.flags.writeable
    return view


class ArrayHandler(Handler):
    """An array that owns its memory."""

    tag = "array"
    has_attributes = False
    has_payload = True

    def describe(self, value: Any) -> tuple[str, Any]:
        flags = value.flags
        return "ndarray", (describe_dtype(value.dtype), value.shape, flags.fnc, flags.writeable)

    def check_payload(self, node: Node, payload: bytes) -> None:
        """Raise unless `payload` fills the array, so that a file cannot allocate more memory than it has bytes."""
        if math.prod(node.detail[1]) * make_dtype(node.detail[0]).itemsize != len(payload):
            raise ValueError(f"an array of shape {node.detail[1]} has {len(payload)} bytes")

    def create(self, node: Node, resolver: Resolver) -> Any:
        description, shape, is_fortran, writeable = node.detail
        if (dtype := make_dtype(description)).hasobject:
            raise ValueError("an array of objects cannot be made from bytes")
        array = np.empty(shape, dtype, "F" if is_fortran else "C")
        array.flags.writeable = bool(writeable)
        return array

    def read_payload(self, value: Any, previous: Any) -> Any:
        if value.nbytes > 4096 and previous and len(previous) == value.nbytes and value.flags.c_contiguous:
            return previous if previous.startswith(value.reshape(-1).view(np.uint8)) else value.tobytes()
        content = value.tobytes()
        return previous if content == previous else content

    def fill(self, value: Any, items: list[Any], options: LoadOptions) -> None:
        if is_read_only := not value.flags.writeable:
            value.flags.writeable = True
        value[...] = np.frombuffer(items[0], value.dtype).reshape(value.shape)
        if is_read_only:
            value.flags.writeable = False


class ArraySubclassHandler(ArrayHandler):
    """An instance of a subclass of `ndarray`, such as a masked array, that owns its memory."""

    tag = "array_subclass"
    has_attributes = True

    def describe(self, value: Any) -> tuple[str, Any]:
        return name_class(type(value)), super().describe(np.asarray(value))[1]

    def create(self, node: Node, resolver: Resolver) -> Any:
        template = super().create(node, resolver)
        cls, order = resolver.find(node.name), "F" if template.flags.fnc else "C"
        array = np.ndarray.__new__(cls, template.shape, template.dtype, order=order)  # type: ignore[arg-type]
        array.flags.writeable = template.flags.writeable
        return array

    def read_payload(self, value: Any, previous: Any) -> Any:
        return super().read_payload(np.asarray(value), previous)

    def fill(self, value: Any, items: list[Any], options: LoadOptions) -> None:
        is_writeable, value.flags.writeable = value.flags.writeable, True
        super().fill(np.asarray(value), items, options)
        value.flags.writeable = is_writeable


class TimeScalarHandler(Handler):
    """`np.datetime64` and `np.timedelta64`, whose item is their count of units."""

    tag = "time_scalar"
    is_mutable = has_attributes = False

    def describe(self, value: Any) -> tuple[str, Any]:
        return type(value).__name__, value.dtype.str

    def get_items(self, value: Any) -> Sequence[Any]:
        return (int(value.view(np.int64)),)

    def build(self, node: Node, items: list[Any], resolver: Resolver) -> Any:
        return np.int64(items[0]).view(make_dtype(node.detail))


class BorrowedArrayHandler(ArrayHandler):
    """An array in memory that something else owns. A restore writes into the one at the same path."""

    tag = "borrowed_array"


class ViewHandler(Handler):
    """A view of a contiguous array or of a buffer, which is its item."""

    tag = "view"
    is_mutable = has_attributes = False

    def describe(self, value: Any) -> tuple[str, Any]:
        return "ndarray", describe_view(np.asarray(value), _get_ndarray_view(get_root_array(value)))

    def get_items(self, value: Any) -> Sequence[Any]:
        return (get_root_array(value),)

    def build(self, node: Node, items: list[Any], resolver: Resolver) -> Any:
        if not isinstance(items[0], np.ndarray | bytearray | TypedBuffer):
            raise ValueError("a view must be of an array or a buffer")
        return make_view(_get_ndarray_view(items[0]), *node.detail)


class SubclassViewHandler(ViewHandler):
    """A view that is an instance of a subclass of `ndarray`, or one element of a structured array."""

    tag = "subclass_view"
    has_attributes = True

    def describe(self, value: Any) -> tuple[str, Any]:
        return name_class(type(value)), super().describe(value)[1]

    def build(self, node: Node, items: list[Any], resolver: Resolver) -> Any:
        view, cls = super().build(node, items, resolver), resolver.find(node.name)
        return view.view((cls, view.dtype))[()] if issubclass(cls, np.void) else view.view(type=cls)


class EngineHandler(Handler):
    """A simulator's native structure, whose fields are arrays of which other objects may have views."""

    tag = "engine"
    has_attributes = False
    is_pinned = has_payload = True

    def find_field(self, engine: Any, address: int) -> str | None:
        """Return the name of the field of `engine` that contains `address`, or None."""
        return None


class EngineViewHandler(Handler):
    """A view of a field of an engine, which is its item. The walk describes it, since it knows the engines."""

    tag = "engine_view"
    is_mutable = has_attributes = False

    def build(self, node: Node, items: list[Any], resolver: Resolver) -> Any:
        field, *view = node.detail
        if not type(items[0]).__module__.startswith("mujoco."):
            raise ValueError("a view of an engine must be of MuJoCo's structures")
        return make_view(getattr(items[0], field), *view)


class ObjectArrayHandler(Handler):
    """An array of Python objects."""

    tag = "object_array"
    has_attributes = has_fixed_items = False

    def describe(self, value: Any) -> tuple[str, Any]:
        return "ndarray", value.shape

    def get_items(self, value: Any) -> Sequence[Any]:
        return list(value.flat)

    def create(self, node: Node, resolver: Resolver) -> Any:
        if math.prod(node.detail) != node.value_count:
            raise ValueError("an array of objects has the wrong number of items")
        return np.empty(node.detail, object)

    def fill(self, value: Any, items: list[Any], options: LoadOptions) -> None:
        value[...] = np.fromiter(items, object, len(items)).reshape(value.shape)


class TensorHandler(Handler):
    """A tensor or a parameter of torch, which the environment has imported. Its gradient is not saved."""

    tag = "tensor"
    has_attributes = False
    has_payload = True

    def describe(self, value: Any) -> tuple[str, Any]:
        return name_class(type(value)), (str(value.dtype), tuple(value.shape), str(value.device), value.requires_grad)

    def create(self, node: Node, resolver: Resolver) -> Any:
        torch, (dtype, shape, device, requires_grad) = sys.modules["torch"], node.detail
        tensor = torch.empty(shape, dtype=vars(torch)[dtype.removeprefix("torch.")], device=device)
        if node.name.endswith(":Parameter"):
            return torch.nn.Parameter(tensor, requires_grad)
        return tensor.requires_grad_(requires_grad)

    def read_payload(self, value: Any, previous: Any) -> Any:
        content = value.detach().cpu().contiguous().reshape(-1).view(sys.modules["torch"].uint8).numpy().tobytes()
        return previous if content == previous else content

    def fill(self, value: Any, items: list[Any], options: LoadOptions) -> None:
        if value.numel():
            content = sys.modules["torch"].frombuffer(bytearray(items[0]), dtype=value.dtype)
            value.detach().copy_(content.reshape(value.shape))
