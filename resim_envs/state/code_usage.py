"""The state outside its instances that the code of an environment uses: global RNGs, spaces and class attributes."""

from __future__ import annotations

import functools
import itertools
import types
from typing import Any

import gymnasium as gym

from resim_envs.state.adapter import NON_STATE_NAMES, is_library_class
from resim_envs.state.bytecode import INFRASTRUCTURE, EnvironmentCode, iterate_functions
from resim_envs.state.classes import get_module, get_package, is_user_module
from resim_envs.state.global_rngs import identify_global_rng
from resim_envs.state.graph.callables import CACHED_FUNCTION_TYPE, ClassAttributes
from resim_envs.state.graph.classification import classify, get_class_exclusions
from resim_envs.state.graph.topology import is_leaf
from resim_envs.state.tree_nodes import ATOMS

_MAX_INSPECTED_OBJECTS = 300
_MAX_INSPECTED_ITEMS = 16
_usages: dict[Any, CodeUsage] = {}


def _is_inspected(value: Any) -> bool:
    """Return whether `value` may contain user-defined code."""
    cls = type(value)
    if cls in (list, tuple, dict, functools.partial, types.MethodType, types.BuiltinFunctionType, types.ModuleType):
        return True
    if cls is types.FunctionType:
        return not is_library_class(value)
    if issubclass(cls, gym.Env) or identify_global_rng(value):
        return True
    return not (is_library_class(cls) or get_package(cls) in INFRASTRUCTURE) and classify(value).has_attributes


def _list_referenced_objects(layers: list[Any]) -> list[Any]:
    """Return the layers and the nearest of the objects that they reference, far more cheaply than the object graph."""
    objects, visited = list(layers), set(map(id, layers))
    for value in objects:
        if isinstance(value, list | tuple | dict):
            children: Any = itertools.islice(value.values() if isinstance(value, dict) else value, _MAX_INSPECTED_ITEMS)
        elif isinstance(value, functools.partial | types.MethodType):
            children = [value.func] if isinstance(value, functools.partial) else [value.__func__, value.__self__]
        elif isinstance(value, type | types.ModuleType) or not type(value).__dictoffset__:
            continue
        else:
            excluded_names = NON_STATE_NAMES | get_class_exclusions(type(value))
            children = [child for name, child in vars(value).items() if name not in excluded_names]
        for child in children:
            if type(child) not in ATOMS and id(child) not in visited and _is_inspected(child):
                visited.add(id(child))
                objects.append(child)
        if len(objects) > _MAX_INSPECTED_OBJECTS:
            break
    return objects


def get_code_usage(layers: list[Any]) -> CodeUsage:
    """Return the analysis for `layers`. It is made once for all stacks with the same classes and functions."""
    objects = _list_referenced_objects(layers)
    codes = frozenset(value.__code__ for value in objects if type(value) is types.FunctionType)
    if (key := (tuple(map(type, layers)), codes, frozenset(map(identify_global_rng, objects)))) not in _usages:
        _usages[key] = CodeUsage(objects)
    return _usages[key]


class CodeUsage:
    """The analysis of one combination of layers. `objects` are the layers and some objects that they reference."""

    def __init__(self, objects: list[Any]) -> None:
        functions = [value for value in objects if isinstance(value, types.FunctionType)]
        classes = [cls for cls in map(type, objects) if get_package(cls) not in ("builtins", "functools")]
        self.is_stock = not functions and all(map(is_library_class, classes))
        """Whether no user-defined code is involved."""
        self.code = EnvironmentCode(classes, functions)
        self._referenced_rng_names = set(map(identify_global_rng, objects))

    @functools.cached_property
    def global_rng_names(self) -> frozenset[str]:
        """The global RNGs that episodes sample from."""
        names = set(self._referenced_rng_names)
        if not self.is_stock:
            names.update(map(identify_global_rng, self.code.iterate_used_values(identify_global_rng)))
            names.update(["numpy"] * ("rvs" in self.code.used_names))  # SciPy's distributions
        return frozenset(filter(None, names))

    @functools.cached_property
    def unsampled_space_names(self) -> frozenset[str]:
        """The attributes for the spaces that episodes do not sample from.

        Their RNGs belong to the caller, whose `action_space.sample()` must not repeat itself after a restore.
        """
        used_names = self.code.used_names if not self.is_stock else frozenset()
        spaces = [f"{prefix}{name}_space" for prefix in ("", "single_") for name in ("action", "observation")]
        unsampled = [name for name in spaces if not {name, "sample"} <= used_names]
        return frozenset(prefix + name for name in unsampled for prefix in ("", "_"))

    @functools.cached_property
    def state_caches(self) -> list[Any]:
        """The `lru_cache` methods and functions, if episodes call `cache_clear`: their results depend on the state."""
        if self.is_stock or "cache_clear" not in self.code.used_names:
            return []
        values = [value for cls in self.code.classes for value in vars(cls).values()]
        values += self.code.iterate_used_values(lambda value: isinstance(value, CACHED_FUNCTION_TYPE))
        return list({value for value in values if isinstance(value, CACHED_FUNCTION_TYPE)})

    def _find_class_writes(self, cls: type) -> frozenset[str]:
        """Return the attributes of `cls` that episodes may write on the class itself, and not on an instance."""
        writes = self.code.episode_writes
        names_class = not self.code.used_names.isdisjoint((cls.__name__, "__class__"))
        return writes.written if names_class else writes.written - writes.assigned

    @functools.cached_property
    def class_roots(self) -> dict[str, Any]:
        """The class attributes and mutable default arguments of the environment's classes, as roots of a graph."""
        roots: dict[str, Any] = {}
        for cls in () if self.is_stock else self.code.classes:
            is_user_class = is_user_module(get_module(cls))
            if is_library_class(cls) or type(cls).__name__ in ("EnumType", "EnumMeta"):
                continue
            excluded_names = NON_STATE_NAMES | self.unsampled_space_names | {"_fields", "_field_defaults"}
            if not is_user_class:  # An installed package has many class constants, and tables that it fills on import.
                excluded_names |= vars(cls).keys() - self._find_class_writes(cls)
            if (root := ClassAttributes(cls, excluded_names)).get_attributes():
                roots[f"class {cls.__qualname__}"] = root
            for name, function in iterate_functions(cls) if is_user_class else ():
                for index, value in enumerate(
                    (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
                ):
                    if name != "__init__" and not is_leaf(value) and not callable(value):
                        roots[f"default {index} of {cls.__qualname__}.{name}"] = value
        return roots
