"""The object graph backend: the state of a stack of layers as a graph, plus what adapters add to it."""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import gymnasium as gym

from resim_envs.state.adapter import RESTORABLE_ADVICE, Adapter, is_library_class
from resim_envs.state.code_usage import CodeUsage
from resim_envs.state.errors import SnapshotError
from resim_envs.state.frozen import freeze_value, thaw_value
from resim_envs.state.global_rngs import GlobalRngs
from resim_envs.state.graph.handler import HANDLERS, LoadOptions
from resim_envs.state.graph.object_graph import ObjectGraph, Path, find_path, format_path
from resim_envs.state.graph.scan import Scan
from resim_envs.state.graph.topology import GraphState
from resim_envs.state.registry import create_adapter
from resim_envs.state.rng import make_generator

Extras = dict[Any, Any] | None
SUB_ENV_TASKS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""The innermost layers of the sub-environments of vector environments, by id. None is part of another's state."""
_GLOBAL_RNGS = "global RNGs"


def _number_names(names: Sequence[str]) -> list[str]:
    counts: Counter[str] = Counter()
    return [f"{name} {counts.update([name]) or counts[name]}" for name in names]


def _has_hidden_state(adapter: Adapter) -> bool:
    return adapter.saves_itself or type(adapter).save is not Adapter.save


class LayerStates:
    """Saves and loads the layers of `adapters`, innermost first, and the environments nested in their attributes.

    The root of a stateful layer is its position among those. Other roots are named, and are loaded where they exist.
    """

    def __init__(self, adapters: Sequence[Adapter], usage: CodeUsage, global_rngs: GlobalRngs | None = None) -> None:
        self._adapters = {id(adapter.env): adapter for adapter in adapters}
        self._base, self._usage, self.global_rngs = adapters[0], usage, global_rngs
        self.env_classes = [type(adapter.env) for adapter in adapters]
        self.stateful = [adapter for adapter in adapters if adapter.stateful]
        roots = {str(index): adapter.env for index, adapter in enumerate(self.stateful)}
        self.graph = ObjectGraph({**roots, **_get_function_roots(adapters), **usage.class_roots}, self._get_exclusions)
        learners = [adapter for adapter in adapters if adapter.learned]
        self._learners = dict(zip(_number_names([adapter.name for adapter in learners]), learners, strict=True))
        roots = {key: adapter.env for key, adapter in self._learners.items()}
        self._learned_graph = ObjectGraph(roots, self._get_unlearned_names)
        self._indexed_scan: Scan | None = None
        self._hidden: dict[Path, Adapter] = {}
        self._nested: dict[int, Adapter] = {}
        self._last_extras: dict[Any, Any] = {}

    def _get_adapter(self, env: Any) -> Adapter:
        if (adapter := self._adapters.get(id(env)) or self._nested.get(id(env))) is None:
            adapter = self._nested[id(env)] = create_adapter(env)
        return adapter

    def _get_exclusions(self, env: Any) -> frozenset[str] | None:
        is_nested = id(env) not in self._adapters
        if is_nested and type(task := env.unwrapped) is type(self._base.env) and id(task) in SUB_ENV_TASKS:
            return None
        adapter = self._get_adapter(env)
        if isinstance(env, gym.Env) and not isinstance(env, gym.Wrapper):
            env.np_random  # noqa: B018 - an RNG that is first created after the snapshot could not be replayed
        names = adapter.excluded_names | self._usage.unsampled_space_names
        if is_nested:
            return names
        is_wrapper = adapter is not self._base or isinstance(env, gym.vector.VectorWrapper)
        return names.union(adapter.learned, ["env"] * is_wrapper) if adapter.stateful else None

    def _get_unlearned_names(self, env: Any) -> frozenset[str] | None:
        adapter = self._adapters.get(id(env))
        return frozenset(vars(env)) - adapter.learned if adapter else None

    def _index_envs(self, scan: Scan) -> None:
        """Update `_hidden` and `_nested` for the environments in `scan`."""
        if scan is self._indexed_scan:  # Another environment is another topology, and so another scan.
            return
        envs = [scan.objects[index] for index in scan.env_indices]
        pairs = zip(scan.env_indices, envs, strict=True)
        adapters = {
            index: self._get_adapter(env) for index, env in pairs if isinstance(env, gym.Env | gym.vector.VectorEnv)
        }
        for adapter in adapters.values():
            adapter.check_savable()
        self._hidden = {
            find_path(scan.state, index): item for index, item in adapters.items() if _has_hidden_state(item)
        }
        self._nested = {id(item.env): item for item in adapters.values() if id(item.env) not in self._adapters}
        self._indexed_scan = scan

    def get_nested_adapters(self) -> list[Adapter]:
        """Return the adapters of the nested environments, as of the last scan."""
        self._index_envs(self.graph.get_last_scan())
        return list(self._nested.values())

    def save_graph(self) -> GraphState:
        """Return the state of the graph, also before the first reset. It omits opaque objects."""
        scan = self.graph.scan()
        self._index_envs(scan)
        return scan.state

    def save(self) -> tuple[GraphState, Extras]:
        """Return the episode state: the graph, and what lies outside it."""
        state = self.save_graph()
        if not self._hidden and self.global_rngs is None:
            return state, None
        extras: dict[Any, Any] = {path: self._save_hidden(path, adapter) for path, adapter in self._hidden.items()}
        if self.global_rngs is not None:
            extras[_GLOBAL_RNGS] = self.global_rngs.save()
        self._last_extras = extras
        return state, extras

    def _save_hidden(self, path: Path, adapter: Adapter) -> tuple[Any, Any]:
        if not adapter.saves_itself:
            return adapter.save(), None
        previous = self._last_extras.get(path, (None, None))[1]
        return adapter.save(), freeze_value(adapter.env.get_snapshot(), previous, f"{adapter.name}.get_snapshot()")

    def load(self, state: GraphState, extras: Extras, options: LoadOptions, is_scanned: bool = False) -> None:
        """Restore what `save` returned. `is_scanned` promises that nothing has changed since the last `save`."""
        options.env_classes = self.env_classes
        self.graph.load(state, options, self.graph.get_last_scan() if is_scanned else None)
        for function in self._usage.state_caches:
            function.cache_clear()
        if extras or self._nested or self._indexed_scan is None:
            self._index_envs(self.graph.get_last_scan())
        extras, brancher = extras or {}, options.brancher
        for path, adapter in self._hidden.items():
            if path not in extras:
                raise SnapshotError(f"the snapshot lacks the part of {adapter.name} that attributes do not show")
            hidden, custom = extras[path]
            if type(adapter).load is not Adapter.load:
                adapter.load(hidden, make_generator(brancher))
            if adapter.saves_itself:
                adapter.env.set_snapshot(thaw_value(custom, self.env_classes, brancher))
        if self.global_rngs is not None:
            self.global_rngs.load(extras.get(_GLOBAL_RNGS, {}), brancher)
        for adapter in self._nested.values():
            if not adapter.stateful:
                adapter.finish_restore(getattr(adapter.env, "last_observation", None), False)

    def save_learned(self) -> GraphState | None:
        """Return the learned attributes."""
        return self._learned_graph.save() if self._learners else None

    def load_learned(self, state: GraphState | None) -> None:
        """Restore what `save_learned` returned. The layers that `state` lacks, all if it is None, `resume`."""
        saved_keys: Any = ()
        if state is not None and self._learners:
            self._learned_graph.load(state, LoadOptions(env_classes=self.env_classes))
            saved_keys = set(state.get_values()[: state.topology.offsets[1]])
        for key, adapter in self._learners.items():
            if key not in saved_keys:
                adapter.resume()

    def find_opaque_object(self, state: GraphState) -> tuple[Path, str] | None:
        """Return the path and the class of an object in `state` that cannot be read and that no layer saves itself."""
        for index in state.topology.opaque_indices:
            path = find_path(state, index)
            owners = (owner for owner, adapter in self._hidden.items() if path[: len(owner)] == owner)
            if not any(self._hidden[owner].saves_itself for owner in owners):
                return path, state.topology.nodes[index].name.replace(":", ".")
        return None

    def describe_path(self, path: Path) -> tuple[str, str]:
        """Return the name of the layer or other root at which `path` begins, and the rest of it as text."""
        key = path[0][1]
        return self.stateful[int(key)].name if key.isdecimal() else key, format_path(path)

    def check_readable(self, state: GraphState) -> None:
        """Raise `SnapshotError` if `state` omits an opaque object."""
        if state.topology.opaque_indices and (opaque := self.find_opaque_object(state)):
            layer, attribute = self.describe_path(opaque[0])
            raise SnapshotError(
                f"cannot save {layer}: its attribute `{attribute}` is a {opaque[1]}, whose state cannot be read. "
                f"Give it the methods get_snapshot() and set_snapshot(data) for that part; or, for action replay, "
                f"{RESTORABLE_ADVICE}"
            )


def _get_function_roots(adapters: Sequence[Adapter]) -> dict[str, Any]:
    """Return the user-defined callables of stateless wrappers, such as `TransformReward`, which may have state."""
    functions = [
        (adapter.name, value)
        for adapter in adapters
        if not adapter.stateful and not adapter.is_recorder
        for value in HANDLERS["instance"].get_attributes(adapter.env).values()
        if callable(value) and not isinstance(value, type) and not is_library_class(_get_definition(value))
    ]
    names = [f"{_get_definition(value).__qualname__} in {layer}" for layer, value in functions]
    return {key: value for key, (_, value) in zip(_number_names(names), functions, strict=True)}


def _get_definition(function: Any) -> Any:
    function = function.func if isinstance(function, functools.partial) else function
    return function if hasattr(function, "__qualname__") and hasattr(function, "__module__") else type(function)
