"""Classes by name. A name from a file resolves only to a class that is already imported, and calls nothing."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])
_named_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


def cache_per_class(function: _Function) -> _Function:
    """Cache a function of classes. Unlike `functools.lru_cache`, which it uses, it keeps the function's signature."""
    return cast(_Function, functools.lru_cache(maxsize=4096)(function))


def get_class_name(cls: type) -> str:
    """Return the name under which `find_class` finds `cls`. A local class is found in this process only."""
    name = f"{cls.__module__}:{cls.__qualname__}"
    _named_classes[name] = cls
    return name


def find_global(name: str) -> Any:
    """Return the object called `module:qualified.name`, or None if it does not exist or `module` is not imported."""
    module, _, path = name.partition(":")
    value: Any = sys.modules.get(module)
    for part in path.split("."):
        value = getattr(value, "__dict__", {}).get(part)
    return value


def find_class(name: str) -> type | None:
    """Return the class that `get_class_name` calls `name`, or None."""
    cls = _named_classes.get(name) or find_global(name)
    return cls if isinstance(cls, type) else None


@cache_per_class
def get_slot_descriptors(cls: type) -> dict[str, Any]:
    """Return the descriptors of the `__slots__` of `cls` and its bases, by mangled attribute name."""
    return {
        name: descriptor
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base)
        for name, descriptor in vars(base).items()
        if type(descriptor).__name__ == "member_descriptor"
    }


def get_module(value: Any) -> str:
    """Return the module that defines a class or a function. It is empty for some classes that are written in C."""
    module = getattr(value, "__module__", None)
    return module if isinstance(module, str) else ""


def get_package(value: Any) -> str:
    """Return the top-level package that defines a class or a function."""
    return get_module(value).partition(".")[0]


@functools.cache
def is_user_module(name: str) -> bool:
    """Return whether a module is the user's source code: not installed, the standard library or this package."""
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names or package in ("resim_envs", ""):
        return package == "__main__"
    path = getattr(sys.modules.get(name), "__file__", None) or ""
    return "site-packages" not in path and "dist-packages" not in path
