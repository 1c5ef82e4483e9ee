"""The parameters of a task, which a snapshot must match, and their description as text."""

from __future__ import annotations

import dataclasses
import enum
import inspect
import re
import types
import zlib
from collections.abc import Collection
from pathlib import PurePath
from typing import Any

import numpy as np

from resim_envs.state.bytecode import ANY_ARGUMENT
from resim_envs.state.classes import cache_per_class
from resim_envs.state.graph.handler import HANDLERS
from resim_envs.state.tree_nodes import ATOMS

_DISPLAY_PARAMETER = re.compile(
    r"_?(render(er)?(_\w+)?|screen_(width|height|size|dim)|window_size|camera_(id|name)|default_camera_config|fps|verbose)"
)
_INSTANCE_PARAMETER = re.compile(r"(\w+_)?(seed|rng|random|random_state)|rank|(env|worker)_(index|idx|id)|env")
_MAX_LISTED_ELEMENTS = 64
_MAX_DEPTH = 8


def describe_parameters(name: str, parameters: dict[str, Any]) -> str:
    """Return a short text that is equal for equal parameters, in any process. Files store it."""
    items = (f"{key}={_shorten_text(format_value(parameters[key]))}" for key in sorted(parameters))
    return f"{name}({', '.join(items)})"


def _shorten_text(text: str) -> str:
    return text if len(text) <= 60 else f"{text[:20]}...#{zlib.crc32(text.encode()):08x}"


def format_value(value: Any) -> str:
    """Return data as text, and any other object by its name or that of its class."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return "{" + ", ".join(sorted(f"{format_value(key)}: {format_value(value[key])}" for key in value)) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(format_value, value))}]"
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return repr(value) if type(value) in ATOMS else getattr(value, "__name__", type(value).__name__)


def expand_value(value: Any, depth: int = 0) -> Any:
    """Prepare `value` for `format_value`: show the fields of configuration objects, and hash large arrays."""
    if isinstance(value, np.ndarray) and value.dtype != object and value.size > _MAX_LISTED_ELEMENTS:
        return f"array{value.shape}#{zlib.crc32(value.tobytes()):08x}"
    if isinstance(value, enum.Enum | PurePath | range):
        return str(value)
    if depth == _MAX_DEPTH:
        return None
    if isinstance(value, types.SimpleNamespace) or dataclasses.is_dataclass(type(value)):
        value = HANDLERS["instance"].get_attributes(value)
    if isinstance(value, dict):
        return {key: expand_value(item, depth + 1) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(format_value, value))
    return [expand_value(item, depth + 1) for item in value] if isinstance(value, list | tuple) else value


def is_display_parameter(name: str) -> bool:
    """Return whether a constructor's parameter decides only how the task is rendered or logged."""
    return _DISPLAY_PARAMETER.fullmatch(name) is not None


def is_task_parameter(name: str) -> bool:
    """Return whether a constructor's parameter defines the task, and not its display or its random numbers."""
    return not is_display_parameter(name) and _INSTANCE_PARAMETER.fullmatch(name) is None


@cache_per_class
def get_constructor_defaults(cls: type) -> dict[str, Any]:
    """Return the default of each parameter of a constructor, and of those that it passes `**kwargs` on to."""
    defaults: dict[str, Any] = {}
    for base in cls.__mro__:
        if isinstance(constructor := vars(base).get("__init__"), types.FunctionType):
            parameters = list(inspect.signature(constructor).parameters.values())[1:]
            named = [item for item in parameters if item.kind not in (item.VAR_KEYWORD, item.VAR_POSITIONAL)]
            defaults = {item.name: item.default for item in named} | defaults
            if len(named) == len(parameters):
                break
    return defaults


def read_parameter_attributes(instance: Any, dynamic_names: Collection[str]) -> dict[str, Any]:
    """Return the attributes that are named as the constructor's parameters, apart from `dynamic_names`."""
    attributes, parameters = HANDLERS["instance"].get_attributes(instance), {}
    for name in filter(is_task_parameter, get_constructor_defaults(type(instance))):
        attribute = name if name in attributes else f"_{name}"
        may_change = ANY_ARGUMENT in dynamic_names and isinstance(
            attributes.get(attribute), np.ndarray | list | dict | set
        )
        if attribute in attributes and attribute not in dynamic_names and not may_change:
            parameters[name] = attributes[attribute]
    return parameters


def drop_defaults(cls: type, parameters: dict[str, Any]) -> dict[str, Any]:
    """Return the `parameters` that differ from the defaults of the constructor of `cls`, expanded."""
    defaults = get_constructor_defaults(cls)
    return {
        name: value
        for name, value in zip(parameters, map(expand_value, parameters.values()), strict=True)
        if name not in defaults or format_value(value) != format_value(expand_value(defaults[name]))
    }
