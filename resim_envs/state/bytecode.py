"""What the bytecode of an environment's classes assigns and calls.

The results separate parameters from dynamic state, decide whether a restore writes into an object or replaces it, and
find the state outside the instance that the environment uses: class attributes, its own spaces and the global RNGs.
"""

from __future__ import annotations

import dis
import functools
import inspect
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from resim_envs.state.classes import cache_per_class, get_module, get_package, is_user_module

_MUTATING_METHODS = frozenset(
    {"append", "appendleft", "extend", "insert", "pop", "popleft", "popitem", "remove", "clear", "sort", "reverse"}
    | {"add", "discard", "update", "setdefault", "fill", "rotate", "put"}
)
ANY_ARGUMENT = "<argument>"
"""Among the written names if a function modifies an argument in place, which may be the value of any attribute."""
_ITEM_WRITES = frozenset({"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"})
_ATTRIBUTE_LOADS = frozenset({"LOAD_ATTR", "LOAD_METHOD"})
INFRASTRUCTURE = frozenset(
    {"gymnasium", "resim_envs", "numpy", "scipy", "torch", "pandas", "mujoco", *sys.stdlib_module_names}
)
"""Packages whose code uses no global RNG and samples no space on behalf of an environment."""


def iterate_functions(owner: Any) -> Iterator[tuple[str, types.FunctionType]]:
    """Yield the Python functions that a class or module defines, by name, including those inside decorators."""
    for name, value in list(vars(owner).items()):
        if isinstance(value, property):
            candidates = [value.fget, value.fset]
        elif isinstance(value, functools.cached_property):
            candidates = [value.func]
        else:
            candidates = [value.__func__ if isinstance(value, staticmethod | classmethod) else value]
        for function in candidates:
            if isinstance(function, types.FunctionType):
                yield name, function
                for inner in (inspect.unwrap(function), *_get_closure_values(function)):
                    if isinstance(inner, types.FunctionType) and inner is not function:
                        yield name, inner


def _get_closure_values(function: types.FunctionType) -> list[Any]:
    values: list[Any] = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:
            values.append(None)
    return values


def iterate_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield `code` and the code of the functions, lambdas and comprehensions nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from iterate_code(constant)


def iterate_module_code(module_name: str) -> Iterator[types.CodeType]:
    """Yield the code of the functions and classes of an imported module."""
    module = sys.modules[module_name]
    classes = [value for value in vars(module).values() if isinstance(value, type) and value.__module__ == module_name]
    for owner in (module, *classes):
        for _, function in iterate_functions(owner):
            if function.__module__ == module_name:
                yield from iterate_code(function.__code__)


@functools.cache
def _get_names(code: types.CodeType) -> frozenset[str]:
    return frozenset(name for inner in iterate_code(code) for name in inner.co_names)


@functools.cache
def _find_writes(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Return the attribute names that `code` assigns, and those whose values it appears to modify in place."""
    assigned: set[str] = set()
    modified: set[str] = set()
    arguments = set(code.co_varnames[: code.co_argcount]) - {"self", "cls", "action", "info", "options"}
    aliases = {name: [ANY_ARGUMENT] for name in arguments}
    loaded: list[str] = []
    line, previous = None, ""
    for instruction in (instruction for inner in iterate_code(code) for instruction in dis.get_instructions(inner)):
        operation, name = instruction.opname, instruction.argval
        if instruction.positions and instruction.positions.lineno != line:
            line, loaded = instruction.positions.lineno, []
        if operation in ("STORE_ATTR", "DELETE_ATTR"):
            assigned.add(name)
        elif operation in _ITEM_WRITES or (operation in _ATTRIBUTE_LOADS and name in _MUTATING_METHODS):
            modified.update(loaded[-2:] if operation in _ATTRIBUTE_LOADS else loaded)
        elif operation in _ATTRIBUTE_LOADS:
            loaded.append(name)
        elif operation.startswith("LOAD_FAST"):
            loaded += aliases.get(name, ())
        elif operation == "BINARY_OP" and instruction.argrepr.endswith("="):
            modified.update(loaded[:1])
        elif operation == "STORE_FAST" and previous in ("LOAD_ATTR", "BINARY_SUBSCR"):
            aliases[name] = loaded[-1:]
        previous = operation
    return frozenset(assigned), frozenset(modified)


@cache_per_class
def get_assigned_names(cls: type, include_constructor: bool = True) -> frozenset[str]:
    """Return the attribute names that the methods defined in `cls` itself assign."""
    functions = [function for name, function in iterate_functions(cls) if include_constructor or name != "__init__"]
    return frozenset().union(*(_find_writes(function.__code__)[0] for function in functions))


@functools.cache
def has_branches(code: types.CodeType) -> bool:
    """Return whether `code` contains a jump."""
    return any(instruction.opcode in (*dis.hasjrel, *dis.hasjabs) for instruction in dis.get_instructions(code))


def _iterate_used_globals(function: types.FunctionType) -> Iterator[Any]:
    """Yield the globals and closure variables that `function` uses, and for a module the attributes that it uses."""
    names = _get_names(function.__code__)
    values = [*(function.__globals__[name] for name in names & function.__globals__.keys())]
    for value in [*values, *_get_closure_values(function)]:
        yield value
        if isinstance(value, types.ModuleType):
            yield from (vars(value)[name] for name in names & vars(value).keys())


def _iterate_global_expressions(function: types.FunctionType) -> Iterator[Any]:
    """Yield the value of each expression `name.attribute...` in `function` that begins with a global or an import."""
    local_modules = dict(zip(function.__code__.co_freevars, _get_closure_values(function), strict=False))
    for code in iterate_code(function.__code__):
        value: Any = None
        for instruction in dis.get_instructions(code):
            operation, name = instruction.opname, instruction.argval
            if operation in (*_ATTRIBUTE_LOADS, "IMPORT_FROM") and isinstance(value, types.ModuleType):
                value = vars(value).get(name)
            elif operation == "STORE_FAST" and isinstance(value, types.ModuleType):
                local_modules[name], value = value, None
            else:
                yield value
                if operation == "IMPORT_NAME":
                    value = sys.modules.get(name)
                elif operation == "LOAD_GLOBAL":
                    value = function.__globals__.get(name)
                else:
                    value = local_modules.get(name) if operation.startswith(("LOAD_FAST", "LOAD_DEREF")) else None


class EnvironmentCode:
    """The code that the `step` and `reset` of an environment can reach. Methods are matched by name alone.

    `classes` are those of its layers and of some objects that they reference; `functions` are those they reference.
    """

    def __init__(self, classes: Iterable[type], functions: Iterable[types.FunctionType]) -> None:
        self._functions = list(functions)
        self.classes = list(dict.fromkeys(base for cls in classes for base in cls.__mro__[:-1]))
        self._packages = set(map(get_package, self.classes)) - INFRASTRUCTURE
        self._methods: dict[str, list[types.FunctionType]] = {}
        self._collect_methods()

    def _is_followed(self, value: Any) -> bool:
        if not isinstance(value, type | types.FunctionType):
            return False
        return get_package(value) in self._packages or is_user_module(get_module(value))

    def _collect_methods(self) -> None:
        pending: list[Any] = [*self.classes, *self._functions]
        visited = set(pending)
        for value in pending:
            methods = list(iterate_functions(value)) if isinstance(value, type) else [("__init__", value)]
            used = list(value.__mro__[1:-1]) if isinstance(value, type) else []
            for name, function in methods:
                if name != "__init__":
                    self._methods.setdefault(name, []).append(function)
                if self._is_followed(function):
                    used += _iterate_used_globals(function)
            new = [item for item in dict.fromkeys(filter(self._is_followed, used)) if item not in visited]
            visited.update(new)
            pending += new
        self.classes = [value for value in pending if isinstance(value, type)]

    def _find_reachable(self, *entry_names: str) -> set[types.FunctionType]:
        special_methods = [name for name in self._methods if name in ("__call__", "__next__", "__iter__")]
        pending = [function for name in (*entry_names, *special_methods) for function in self._methods.get(name, ())]
        pending += self._functions
        reachable = set()
        while pending:
            if (function := pending.pop()) in reachable:
                continue
            reachable.add(function)
            pending += [method for name in _get_names(function.__code__) for method in self._methods.get(name, ())]
            for value in filter(
                self._is_followed, _iterate_used_globals(function) if self._is_followed(function) else ()
            ):
                if not isinstance(value, type):
                    pending.append(value)
                elif not hasattr(value, "observation_space") and not hasattr(value, "unwrapped"):
                    constructors = (
                        vars(base).get(name) for base in value.__mro__ for name in ("__init__", "__post_init__")
                    )
                    pending += [item for item in constructors if isinstance(item, types.FunctionType)]
        return reachable

    @functools.cached_property
    def _episode_functions(self) -> set[types.FunctionType]:
        return self._find_reachable("step", "reset", "set_goal")

    @functools.cached_property
    def episode_writes(self) -> Writes:
        """The attributes that `step`, `reset` or `set_goal` write."""
        writes = _collect_writes(self._episode_functions)
        followed_writes = _collect_writes(filter(self._is_followed, self._episode_functions))
        return Writes(writes.assigned, (writes.written - {ANY_ARGUMENT}) | followed_writes.written)

    @functools.cached_property
    def step_writes(self) -> Writes:
        """The attributes that `step` writes."""
        return _collect_writes(self._find_reachable("step"))

    @functools.cached_property
    def used_names(self) -> frozenset[str]:
        """The attributes and globals that an episode uses in the environment's packages."""
        functions = filter(self._is_followed, self._episode_functions)
        return frozenset().union(*(_get_names(function.__code__) for function in functions))

    def iterate_used_values(self, is_relevant: Any) -> Iterator[Any]:
        """Yield the global values that an episode uses, at least those for which `is_relevant` holds."""
        for function in filter(self._is_followed, self._episode_functions):
            if "random" in _get_names(function.__code__) or any(map(is_relevant, _iterate_used_globals(function))):
                yield from _iterate_global_expressions(function)


class Writes(NamedTuple):
    """Names of attributes that some code writes."""

    assigned: frozenset[str]
    written: frozenset[str]
    """Those that are assigned, and those whose values are modified in place."""


def _collect_writes(functions: Iterable[types.FunctionType]) -> Writes:
    writes = [_find_writes(function.__code__) for function in functions]
    assigned = frozenset().union(*(names for names, _ in writes))
    return Writes(assigned, assigned.union(*(names for _, names in writes)))
