"""Vector environments whose sub-environments can be restored."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, _find_spec, load_env_creator
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from resim_envs.state.autoreset import Info
from resim_envs.state.batching import add_info
from resim_envs.state.parameters import describe_parameters, expand_value, is_task_parameter
from resim_envs.state.registry import is_native
from resim_envs.state.restorable import Restorable, make_restorable
from resim_envs.state.verification import Verifier

Factory = Callable[..., gym.Env[Any, Any]]
MAX_NUM_ENVS = {"sync": 65_536, "async": 1024}
_MAKE_OPTIONS = {"max_episode_steps", "disable_env_checker"}
_VECTOR_OPTIONS = {"num_envs", "vectorization_mode", "vector_kwargs", "wrappers", "autoreset_mode"}


def make_vec(
    id_or_factory: str | EnvSpec | Factory,
    num_envs: int = 1,
    *,
    autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    vectorization_mode: str | None = None,
    wrappers: Sequence[Callable[[gym.Env[Any, Any]], gym.Env[Any, Any]]] | None = None,
    vector_kwargs: dict[str, Any] | None = None,
    **kwargs: Any,
) -> VectorEnv:
    """Return a vector environment whose sub-environments can be saved and restored one by one.

    Each is `gym.make(id, **kwargs)` or `factory(**kwargs)`, inside `wrappers` and then `Restorable`.
    `vectorization_mode` is "sync" or "async" (a process for each), and `vector_kwargs` go to Gymnasium's class for it.
    By default it is "sync", but a native task without wrappers gives its own vector environment.
    Before the first snapshot, a few more instances are created to verify that the task replays exactly.
    """
    options = dict(vector_kwargs or {})
    mode = AutoresetMode(options.pop("autoreset_mode", autoreset_mode))
    if isinstance(num_envs, bool) or not hasattr(num_envs, "__index__") or num_envs < 1:
        raise ValueError(f"num_envs must be a positive integer, got {num_envs!r}")
    factory_arguments = None
    if isinstance(id_or_factory, str | EnvSpec):
        spec = _find_spec(id_or_factory) if isinstance(id_or_factory, str) else id_or_factory
        wrappers = [*spec.kwargs.get("wrappers", ()), *(wrappers or ())]
        kwargs = {key: spec.kwargs[key] for key in _MAKE_OPTIONS & spec.kwargs.keys()} | kwargs
        task_kwargs = {key: value for key, value in spec.kwargs.items() if key not in _VECTOR_OPTIONS | _MAKE_OPTIONS}
        spec = dataclasses.replace(spec, kwargs=task_kwargs)
        has_wrappers = wrappers or spec.additional_wrappers or spec.max_episode_steps is not None
        is_default = vectorization_mode is None and not (has_wrappers or options or _MAKE_OPTIONS & kwargs.keys())
        if is_default and _has_native_vector(spec):
            return gym.make_vec(spec, num_envs, autoreset_mode=mode, **kwargs)
        factory: Factory = partial(gym.make, spec, **kwargs)
    elif callable(id_or_factory):
        factory = partial(id_or_factory, **kwargs)
        if arguments := {name: expand_value(kwargs[name]) for name in filter(is_task_parameter, kwargs)}:
            factory_arguments = describe_parameters("factory", arguments)
    else:
        raise TypeError(f"make_vec takes an id or a function that makes an environment, got {id_or_factory!r:.80}")
    backend = getattr(vectorization_mode, "value", vectorization_mode) or "sync"
    if backend not in MAX_NUM_ENVS:
        raise ValueError(f"vectorization_mode must be 'sync' or 'async', got {vectorization_mode!r}")
    if num_envs > MAX_NUM_ENVS[backend]:
        raise ValueError(f"num_envs={num_envs} is above the limit of {MAX_NUM_ENVS[backend]} for mode {backend!r}")
    factories = [_SubEnvFactory(factory, wrappers or (), factory_arguments)] * num_envs
    return (_Sync if backend == "sync" else _Async)(factories, autoreset_mode=mode, **options)


def _has_native_vector(spec: EnvSpec) -> bool:
    entry = spec.vector_entry_point
    return is_native(load_env_creator(entry) if isinstance(entry, str) else entry)


class _SubEnvFactory:
    """Creates the sub-environments. Those of one process share a verifier."""

    def __init__(self, factory: Factory, wrappers: Sequence[Any], factory_arguments: str | None) -> None:
        self._factory, self._wrappers, self._factory_arguments = factory, wrappers, factory_arguments
        self._verifier: Verifier | None = None

    def __call__(self) -> Restorable:
        self._verifier = self._verifier or Verifier(self._create_env, Restorable, self._factory_arguments)
        return make_restorable(self._create_env(), self._verifier)

    def _create_env(self) -> gym.Env[Any, Any]:
        env = self._factory()
        if not isinstance(env, gym.Env):
            raise TypeError(f"the factory must return one Gymnasium environment, got a {type(env).__name__}")
        for wrapper in self._wrappers:
            env = wrapper(env)
        return env


class _VectorFixes(VectorEnv[Any, Any, Any]):
    """A masked reset leaves the caller's options as they are, and infos may differ between sub-environments."""

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Any, Info]:
        return super().reset(seed=seed, options=options and dict(options))

    def _add_info(self, vector_infos: Info, env_info: Info, env_num: int) -> Info:
        return add_info(vector_infos, env_info, env_num, self.num_envs) if env_info else vector_infos


class _Sync(_VectorFixes, SyncVectorEnv[Any, Any]):
    def __init__(self, factories: Any, **options: Any) -> None:
        super().__init__(factories, **options)
        if len({id(env.unwrapped) for env in self.envs}) < self.num_envs:
            raise ValueError("the factory returned the same environment twice; it must make a new one on every call")


class _Async(_VectorFixes, AsyncVectorEnv[Any, Any]):
    """A pending autoreset is stored by `Restorable`, where snapshots reach it, and not by the worker."""

    def __init__(self, factories: Any, autoreset_mode: AutoresetMode, **options: Any) -> None:
        next_step = autoreset_mode is AutoresetMode.NEXT_STEP
        super().__init__(factories, autoreset_mode=AutoresetMode.DISABLED if next_step else autoreset_mode, **options)
        self.autoreset_mode = autoreset_mode
        self.metadata = {**self.metadata, "autoreset_mode": autoreset_mode}
        self.set_attr("resim_autoresets", next_step)
