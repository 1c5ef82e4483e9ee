"""The selection of each object's handler."""

from __future__ import annotations

import array
import enum
import functools
import importlib
import io
import logging
import random
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from typing import Any

import gymnasium as gym
import numpy as np

from resim_envs.state.classes import cache_per_class, get_module, get_package, get_slot_descriptors, is_user_module
from resim_envs.state.graph import containers, synchronization  # noqa: F401 - importing a handler registers it
from resim_envs.state.graph.arrays import get_root_array
from resim_envs.state.graph.callables import CACHED_FUNCTION_TYPE, ClassAttributes, is_resolvable_by_name
from resim_envs.state.graph.handler import HANDLERS, NO_NAMES, Handler
from resim_envs.state.graph.names import name_global
from resim_envs.state.graph.reducible import is_picklable, is_reducible
from resim_envs.state.graph.rngs import GLOBAL_RNGS

_HEAP_TYPE = 1 << 9
_MAX_SAVED_BOUNDS = 256
_BOX_BOUNDS = frozenset({"low", "high", "bounded_below", "bounded_above", "low_repr", "high_repr"})
_TAGS_BY_BASE: dict[type, str] = {
    list: "list",
    deque: "deque",
    set: "set",
    tuple: "tuple",
    frozenset: "frozenset",
    types.CellType: "cell",
    dict: "dict",
    OrderedDict: "ordered_dict",
    defaultdict: "defaultdict",
    types.SimpleNamespace: "namespace",
    type: "constant",
    types.ModuleType: "constant",
    enum.Enum: "enum",
    np.dtype: "dtype",
    np.random.Generator: "generator",
    np.random.BitGenerator: "generator",
    np.datetime64: "time_scalar",
    np.timedelta64: "time_scalar",
    **dict.fromkeys(map(type, ({}.keys(), {}.values(), {}.items())), "dict_view"),
    random.SystemRandom: "opaque",
    functools.partial: "partial_function",
    bytearray: "buffer",
    array.array: "buffer",
    weakref.ref: "weak_reference",
    weakref.WeakMethod: "weak_method",
    types.MappingProxyType: "mapping_proxy",
    **dict.fromkeys((type(threading.Lock()), type(threading.RLock()), threading.Condition), "lock"),
    **dict.fromkeys((threading.Event, threading.Semaphore, threading.BoundedSemaphore), "instance"),
    threading.local: "thread_local",
    ClassAttributes: "class_attributes",
    **dict.fromkeys(weakref.ProxyTypes, "weak_reference"),
    logging.Filterer: "external",
    logging.LoggerAdapter: "external",
}
_TAGS_BY_NAME = {
    ("torch", "Tensor"): "tensor",
    ("torch", "Generator"): "torch_generator",
    ("mujoco", "MjModel"): "mujoco_model",
    ("mujoco", "MjData"): "mujoco_data",
    ("gymnasium", "EnvSpec"): "external",
    ("gymnasium", "MujocoRenderer"): "external",
    ("gymnasium", "BaseRender"): "external",
    **{("pygame", name): "external" for name in ("Surface", "Clock", "Font", "Window")},
    ("highway_env", "EnvViewer"): "external",
    **{("pandas", name): "reduced" for name in ("Timestamp", "Timedelta")},
    ("ale_py", "ALEInterface"): "external",  # saved by the adapter of its environment
    ("resim_envs", "TrackedALE"): "external",
}
_TAGS_BY_PACKAGE = {
    **dict.fromkeys(("Box2D", "pybullet", "pybullet_utils", "pymunk", "ctypes", "_ctypes", "_cffi_backend"), "opaque"),
    **dict.fromkeys(("subprocess", "multiprocessing"), "opaque"),
    **dict.fromkeys(("_thread", "threading", "socket", "_socket", "_csv", "csv", "tempfile", "tqdm"), "external"),
    **dict.fromkeys(("matplotlib", "pyglet", "tkinter", "glfw", "OpenGL", "tensorboard", "wandb"), "external"),
    "pandas": "pickled",
}
_EXCLUDED_BY_NAME = {
    ("dm_control", "Physics"): frozenset(
        {"_named", "_contexts", "_contexts_lock", "_warnings", "_warnings_before", "_new_warnings"}
    ),
}


class NamespaceHandler(Handler):
    """`types.SimpleNamespace`."""

    tag = "namespace"

    def create(self, node: Any, resolver: Any) -> Any:
        return types.SimpleNamespace.__new__(resolver.find(node.name))


def get_handler(tag: str) -> Handler:
    """Return the handler of a tag. MuJoCo's handlers are imported on first use."""
    if tag not in HANDLERS and tag.startswith("mujoco_"):
        importlib.import_module("resim_envs.state.graph.mujoco_structures")
    return HANDLERS[tag]


def _is_pure_python(cls: type) -> bool:
    """Return whether instances of `cls` contain nothing but their `__dict__` and their slots."""
    for base in cls.__mro__[:-1]:
        if not base.__flags__ & _HEAP_TYPE or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType):
            return False
    pointer_count = len(get_slot_descriptors(cls)) + (cls.__weakrefoffset__ > 0) + (cls.__dictoffset__ > 0)
    return cls.__basicsize__ <= object.__basicsize__ + 8 * pointer_count


@cache_per_class
def _classify_type(cls: type) -> Handler | None:
    """Return the handler of all instances of `cls`, or None if it depends on the instance."""
    if issubclass(cls, enum.Enum):
        return HANDLERS["enum"]
    for base in cls.__mro__:
        package = get_package(base)
        tag = _TAGS_BY_BASE.get(base) or _TAGS_BY_NAME.get((package, base.__name__)) or _TAGS_BY_PACKAGE.get(package)
        if tag == "dict" and cls.__dictoffset__:
            return None
        if tag is not None:
            return get_handler(tag)
        if package == "mujoco":  # Accessors and viewers refer to a model or its data; enums are values.
            return HANDLERS["pickled" if hasattr(cls, "__members__") else "external"]
    if issubclass(cls, io.IOBase):
        return HANDLERS["pickled" if issubclass(cls, io.StringIO | io.BytesIO) else "external"]
    if issubclass(cls, int | float | str):
        return HANDLERS["scalar_subclass"]
    if not _is_pure_python(cls) or get_package(cls) in ("pathlib", "numba"):
        return None
    if issubclass(cls, gym.Env | gym.vector.VectorEnv):
        return HANDLERS["partial"]
    # A library's class with a finalizer owns a resource, of which the attributes contain only a handle.
    return HANDLERS["opaque" if hasattr(cls, "__del__") and not is_user_module(get_module(cls)) else "instance"]


def _classify_array(array: Any) -> str:
    if array.dtype.hasobject or array.dtype.kind == "T":
        if array.dtype != object:
            return "pickled"
        root = get_root_array(array)
        is_view = root is not array and type(root) is np.ndarray and root.dtype == object and root.flags.forc
        return "view" if is_view and array.size else "object_array"
    if array.base is None:
        return "array"
    root = get_root_array(array)
    if not isinstance(root, np.ndarray):
        return "view" if array.size else "array"
    if root.base is None or type(root.base) is bytes:
        if root is array.base and sys.getrefcount(root) <= 3 and array.flags.c_contiguous:
            return "array"  # Nothing else refers to its memory: the references are `base`, `root` and the argument.
        is_view = root is not array and root.flags.forc and array.size and not root.dtype.hasobject
        return "view" if is_view else "array"
    return "external" if isinstance(root, np.memmap) and not root.flags.writeable else "borrowed_array"


def _classify_array_subclass(array: Any) -> str | None:
    """Return the tag for a subclass of `ndarray` or a structured scalar, or None if only `pickle` can read it."""
    if array.dtype.hasobject or array.dtype.kind == "T" or type(array).__name__ == "MaskedConstant":
        return None
    root = get_root_array(array)
    if root is not array and array.size and _classify_array(np.asarray(array)) == "view":
        return "subclass_view"
    return "array_subclass" if isinstance(array, np.ndarray) and root is array and array.base is None else None


def _classify_instance(value: Any) -> str:
    if isinstance(value, dict):
        return "attribute_dict" if vars(value) is value else "dict"
    if type(value) in (np.ndarray, np.memmap):
        return _classify_array(value)
    if isinstance(value, np.ndarray | np.void) and (tag := _classify_array_subclass(value)):
        return tag
    if isinstance(value, np.random.RandomState | random.Random):
        if any(value is rng for rng in GLOBAL_RNGS.values()):
            return "global_rng"
        return "random" if isinstance(value, random.Random) else "random_state"
    if callable(value):
        if name_global(value):
            return "constant"
        if isinstance(value, types.FunctionType):
            return "function"
        if isinstance(value, CACHED_FUNCTION_TYPE):
            return "cached_function"
        if is_resolvable_by_name(value):
            return "method"
        if isinstance(value, types.MethodType):
            return "bound_function"
        if get_package(type(value)) in ("numba", "jaxlib"):
            return "external"
    if is_reducible(value):
        return "reduced"
    return "pickled" if is_picklable(value) else "opaque"


def classify(value: Any) -> Handler:
    """Return the handler of `value`."""
    return _classify_type(type(value)) or HANDLERS[_classify_instance(value)]


@cache_per_class
def get_class_exclusions(cls: type) -> frozenset[str]:
    """Return the attributes of a library's class that are caches or resources."""
    exclusions = (_EXCLUDED_BY_NAME.get((get_package(base), base.__name__)) for base in cls.__mro__)
    return next(filter(None, exclusions), NO_NAMES)


def get_excluded_names(value: Any) -> frozenset[str]:
    """Return the attributes of an instance, other than an environment, that are not state."""
    if isinstance(value, gym.spaces.Space):
        value.np_random  # noqa: B018 - an RNG that is first created after the snapshot could not be replayed
        return _BOX_BOUNDS if isinstance(value, gym.spaces.Box) and value.low.size > _MAX_SAVED_BOUNDS else NO_NAMES
    return get_class_exclusions(type(value))
