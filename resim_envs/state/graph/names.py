"""Names for classes, functions and module-level objects, and the rule for which of them a file may refer to."""

from __future__ import annotations

import dataclasses
import enum
import functools
import sys
import types
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from resim_envs.state.bytecode import iterate_module_code
from resim_envs.state.classes import cache_per_class, find_global, get_module, get_package, is_user_module
from resim_envs.state.errors import MissingObjectError
from resim_envs.state.graph.topology import is_leaf

_DATA_NAMES = frozenset(
    {f"builtins:{name}" for name in ("object", "bool", "int", "float", "str", "list", "tuple", "dict", "set")}
    | {f"builtins:{name}" for name in ("frozenset", "abs", "len", "min", "max", "sum")}
    | {f"collections:{name}" for name in ("deque", "OrderedDict", "defaultdict", "Counter", "ChainMap", "UserDict")}
    | {"types:SimpleNamespace", "fractions:Fraction", "random:Random", "argparse:Namespace"}
    | {"queue:Queue", "queue:LifoQueue", "queue:PriorityQueue", "threading:Event", "_thread:_local", "uuid:UUID"}
    | {"numpy:ndarray", "numpy:matrix", "numpy.rec:recarray", "numpy.ma:MaskedArray", "collections:UserList"}
)
_DATA_MODULES = ("gymnasium.spaces.", "scipy.sparse._", "networkx.classes.")
"""The prefixes of the modules whose classes are containers."""
_SHARED_PACKAGES = frozenset({"gymnasium", "resim_envs", "numpy", "scipy", "torch", *sys.stdlib_module_names})
_MAX_INDEXED_ITEMS = 4096
_captured: dict[str, Any] = {}
"""What this process has named. Only snapshots that were never in a file resolve their names here."""


def name_global(value: Any) -> str | None:
    """Return `module:qualified.name` if that name resolves to `value`."""
    module = "numpy" if isinstance(value, np.ufunc) else getattr(value, "__module__", None)
    name = f"{module}:{getattr(value, '__qualname__', None) or getattr(value, '__name__', None)}"
    resolved = find_global(name)
    return name if resolved is value or (isinstance(resolved, staticmethod) and resolved.__func__ is value) else None


@cache_per_class
def name_class(cls: type) -> str:
    """Return the name of a class, and register the class for `Resolver`."""
    return register_name(f"{get_module(cls)}:{cls.__qualname__}", cls)


@functools.cache
def name_code(module: str, code: types.CodeType) -> str:
    """Return the name of a nested function's code. A checksum distinguishes the lambdas of one function."""
    name = f"{module}:{code.co_qualname}"
    if code.co_name != "<lambda>":
        return name
    constants = [constant for constant in code.co_consts if is_leaf(constant)]
    return f"{name}#{zlib.crc32(repr((code.co_code, code.co_names, code.co_freevars, constants)).encode()):08x}"


def register_name(name: str, value: Any) -> str:
    """Make `name` resolve to `value` for the snapshots of this process, and return it."""
    _captured[name] = value
    return name


@functools.cache
def index_module_objects(module_name: str) -> dict[int, tuple[str, Any]]:
    """Return, by id, the name of each object that is a constant of a module or of its classes, or is in one.

    Code compares such objects by identity (`cell is WALL`), so a restore must not replace them by copies.
    """
    if module_name not in sys.modules:
        return {}
    used_names = {name for code in iterate_module_code(module_name) for name in code.co_names}
    pending = [(name, value) for name, value in vars(sys.modules[module_name]).items() if name in used_names]
    index: dict[int, tuple[str, Any]] = {}
    for name, value in vars(sys.modules[module_name]).items():
        if isinstance(value, type) and value.__module__ == module_name:
            pending += [(f"{name}.{key}", item) for key, item in vars(value).items() if key in used_names]
    for name, value in pending:
        if type(value) in (dict, list, tuple) and len(pending) + len(value) < _MAX_INDEXED_ITEMS:
            items = value.values() if type(value) is dict else value
            pending += [(f"{name}[{position}]", item) for position, item in enumerate(items) if not is_leaf(item)]
        if type(value) is not tuple and not is_leaf(value):
            index.setdefault(id(value), (f"{module_name}:{name}", value))
    return index


class Resolver:
    """Finds what a saved graph names. `live` has the classes, constants and functions of the current graph, by name.

    A name from a file resolves only to something in `live`, to a data type, or to an attribute of the environment's
    packages that is already imported.
    """

    def __init__(self, live: dict[str, Any], root_classes: Iterable[type], trusted: bool) -> None:
        self._live, self._root_classes, self.trusted = live, root_classes, trusted

    @functools.cached_property
    def _env_modules(self) -> set[str]:
        return {base.__module__ for cls in self._root_classes for base in cls.__mro__}

    @functools.cached_property
    def _env_packages(self) -> set[str]:
        return {module.partition(".")[0] for module in self._env_modules} - (_SHARED_PACKAGES - {"__main__"})

    def is_env_module(self, module: Any) -> bool:
        """Return whether `module` is the name of a module of the environment's packages."""
        if not isinstance(module, str):
            return False
        is_task_module = module in self._env_modules and module.startswith(("gymnasium.envs.", "resim_envs."))
        return is_task_module or module.partition(".")[0] in self._env_packages

    def is_live(self, name: str) -> bool:
        """Return whether the current graph contains something called `name`."""
        return name in self._live

    def find(self, name: str) -> Any:
        """Return the class or the constant called `name`."""
        if name in self._live:
            return self._live[name]
        value = find_global(name)
        value = _captured.get(name) if value is None else getattr(value, "__func__", value)
        if value is None or not (self.trusted or self._is_allowed(name, value)):
            raise self.make_error(name)
        return value

    def find_constant(self, name: str) -> Any:
        """Like `find`, for a value that the environment may call: a class of another package is not mere data then."""
        value = self.find(name)
        if self.trusted or not isinstance(value, type) or name in self._live or name in _DATA_NAMES:
            return value
        module = get_module(value)
        if issubclass(value, np.generic) or self.is_env_module(module) or self._is_imported_by_env_code(module):
            return value
        raise self.make_error(name)

    def _is_imported_by_env_code(self, module: str) -> bool:
        """Return whether `module` is the user's, and the environment's modules import it or something from it."""
        pending = list(filter(self.is_env_module, self._env_modules))
        for importer in pending:
            for value in list(getattr(sys.modules.get(importer), "__dict__", {}).values()):
                if isinstance(value, types.ModuleType | type | types.FunctionType):
                    imported = value.__name__ if isinstance(value, types.ModuleType) else get_module(value)
                    if imported not in pending and is_user_module(imported):
                        pending.append(imported)
        return module in pending

    def find_code(self, name: str) -> tuple[types.CodeType, dict[str, Any]]:
        """Return the code and the globals of the nested function called `name`."""
        module = name.partition(":")[0]
        if isinstance(function := self._live.get(name), types.FunctionType):
            return function.__code__, function.__globals__
        if self.trusted or self.is_env_module(module):
            if type(_captured.get(name)) is tuple:
                return _captured[name]
            for code in iterate_module_code(module) if module in sys.modules else ():
                if name_code(module, code) == name:
                    return code, vars(sys.modules[module])
        raise self.make_error(name)

    def find_module_object(self, name: str) -> Any:
        """Return the object that `index_module_objects` calls `name`, or None."""
        module = name.partition(":")[0]
        if not (self.trusted or self.is_env_module(module) or is_user_module(module)):
            return None
        return dict(index_module_objects(module).values()).get(name)

    def make_error(self, name: str) -> MissingObjectError:
        """Return the error for a name that does not resolve."""
        return MissingObjectError(
            f"the snapshot refers to {name:.100}, which is not imported or is outside the environment's packages"
        )

    def _is_allowed(self, name: str, value: Any) -> bool:
        if name in _DATA_NAMES or isinstance(value, np.ufunc) or self.is_env_module(getattr(value, "__module__", None)):
            return True
        if not isinstance(value, type):
            return isinstance(value, types.BuiltinFunctionType) and value.__module__ == "math"
        if issubclass(value, enum.Enum | np.generic) or value.__module__.startswith(_DATA_MODULES):
            return True
        if any(method in vars(base) for base in value.__mro__ for method in ("__call__", "__del__")):
            return False
        live_packages = {get_package(cls) for cls in self._live.values() if isinstance(cls, type)} - _SHARED_PACKAGES
        is_data = dataclasses.is_dataclass(value) or hasattr(value, "_fields") or name.endswith(":RunningMeanStd")
        return is_data or get_package(value) in live_packages or is_user_module(value.__module__)
