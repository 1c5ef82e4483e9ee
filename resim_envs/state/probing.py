"""What a user-defined `step` or `reset` does to the observation, for environments in which nothing recorded it.

The method runs on a shallow copy of its layer. The layer below, and the library's class that it extends, are replaced
by stubs that return the current observation.
"""

from __future__ import annotations

from collections import defaultdict
from copy import deepcopy
from typing import Any

import gymnasium as gym

from resim_envs.state.adapter import RESTORABLE_ADVICE, Adapter, is_library_class
from resim_envs.state.bytecode import has_branches
from resim_envs.state.classes import cache_per_class
from resim_envs.state.errors import SnapshotError
from resim_envs.state.graph.handler import HANDLERS
from resim_envs.state.tree_nodes import is_same_tree

_MAX_STUB_CALLS = 1000
_pass_through_methods: set[tuple[type, str]] = set()


def list_overrides(cls: type, method: str) -> list[Any]:
    """Return the user-defined implementations of `method` in `cls` and its bases."""
    return [vars(base)[method] for base in cls.__mro__ if method in vars(base) and not is_library_class(base)]


class _Stub:
    """A `step` and a `reset` that return one observation."""

    _stub: tuple[Any, float, list[Any]]

    def step(self, action: Any) -> Any:
        observation, info = self.reset()
        return observation, self._stub[1], False, False, info

    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        observation, _, returned = self._stub
        if len(returned) > _MAX_STUB_CALLS:
            raise RuntimeError("it steps until a condition is true")
        returned.append(deepcopy(observation))
        return returned[-1], defaultdict(float)


class _StubWrapper(_Stub, gym.Wrapper[Any, Any, Any, Any]):
    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["env"], name)


@cache_per_class
def _make_probe_class(cls: type) -> type:
    library_class = next(base for base in cls.__mro__ if is_library_class(base) and issubclass(base, gym.Env))
    return type(cls.__name__, (cls, type("Stub", (library_class,), {"step": _Stub.step, "reset": _reset_stub})), {})


def _reset_stub(self: Any, *arguments: Any, **keywords: Any) -> Any:
    return _Stub.reset(self)


def _run_method(adapter: Adapter, method: str, inner: Any, known: Any, variant: int) -> tuple[Any, bool, bool]:
    """Return the method's observation, whether it is a stub's own object, and whether the layer's copy was changed."""
    attributes = dict(HANDLERS["instance"].get_attributes(adapter.env))
    returned: list[Any] = []
    attributes["_stub"] = known, float(variant), returned
    if isinstance(adapter.env, gym.Wrapper):
        attributes["env"] = _StubWrapper(adapter.env.env)
        attributes["env"]._stub = inner, float(variant), returned
    probe: Any = object.__new__(_make_probe_class(type(adapter.env)))
    HANDLERS["instance"].set_attributes(probe, dict(attributes))
    space = deepcopy(adapter.env.action_space)
    space.seed(variant)
    observation = (probe.step(space.sample()) if method == "step" else probe.reset())[0]
    current = HANDLERS["instance"].get_attributes(probe)
    is_changed = current.keys() != attributes.keys() or any(current[name] is not attributes[name] for name in current)
    return observation, any(observation is item for item in returned), is_changed


def probe_observation(adapter: Adapter, inner: Any, known: Any) -> tuple[Any, bool]:
    """Return the layer's observation, and whether it is `known`, the one that the library's class would return.

    Raises `SnapshotError` if it depends on more than `inner` and the current state. The caller undoes side effects.
    """
    cls, elapsed_steps = type(adapter.env), adapter.get_elapsed_steps()
    methods = ("step", "reset") if elapsed_steps is None else ("step",) if elapsed_steps else ("reset",)
    candidates, is_pure = [], True
    for method in methods:
        if not (overrides := list_overrides(cls, method)) or (cls, method) in _pass_through_methods:
            candidates.append(known)
            continue
        for variant in range(3 if method == "step" else 1):
            try:
                observation, is_stub, is_changed = _run_method(adapter, method, inner, known, variant)
            except Exception as error:
                raise make_observation_error(adapter, f"its {method}() needs the real task ({error!r:.80})") from error
            candidates.append(observation)
            is_pure &= not is_changed
            if is_stub and is_same_tree(observation, known):
                if not any(has_branches(getattr(item, "__code__", _Stub.reset.__code__)) for item in overrides):
                    _pass_through_methods.add((cls, method))
                break
    is_known = all(is_same_tree(candidate, known) for candidate in candidates)
    if not is_known and not (is_pure and all(is_same_tree(candidate, candidates[0]) for candidate in candidates)):
        raise make_observation_error(adapter, "its step() or reset() changes it in a way that cannot be repeated")
    return candidates[0], is_known


def is_pass_through(adapter: Adapter) -> bool:
    """Return whether earlier probes have shown that the layer's class never changes the observation."""
    cls = type(adapter.env)
    return all(
        (cls, method) in _pass_through_methods or not list_overrides(cls, method) for method in ("step", "reset")
    )


def make_observation_error(adapter: Adapter, cause: str) -> SnapshotError:
    """Return the error for a layer whose observation cannot be computed again."""
    return SnapshotError(
        f"cannot tell the current observation of {adapter.name}, because {cause}. Alternatively, {RESTORABLE_ADVICE}"
    )
