"""An environment's sub-environments together with the vector wrappers above them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from resim_envs.state.adapters.vector_wrappers import VectorWrapperAdapter
from resim_envs.state.autoreset import Info, Mask
from resim_envs.state.errors import SnapshotError
from resim_envs.state.registry import create_adapter
from resim_envs.state.sb3_access import create_vec_env_group, is_vec_env, split_vec_env
from resim_envs.state.sub_env_backends import Goals, Index, NativeGroup, Seeds, StackGroup, create_group
from resim_envs.state.sub_env_protocols import Records, SubEnvAccess

_CACHE_ATTRIBUTE = "_resim_group"


class _Cached:
    """Stores an environment's group, or a vector wrapper's adapter, on it, and stays out of copies and pickles."""

    def __init__(self, env: Any, value: Any) -> None:
        self.env, self.value = env, value

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def _get_cached(env: Any, create: Callable[[Any], Any]) -> Any:
    cached = vars(env).get(_CACHE_ATTRIBUTE)
    if cached is None or cached.env is not env:
        cached = vars(env)[_CACHE_ATTRIBUTE] = _Cached(env, create(env))
    return cached.value


class Access:
    """`group` has the sub-environments of `env`, and `wrappers` its vector wrappers' adapters, innermost first."""

    group: NativeGroup | StackGroup

    def __init__(self, env: Any) -> None:
        self.wrappers: list[VectorWrapperAdapter] = []
        self.is_vector, create = not isinstance(env, gym.Env), create_group
        if self.is_vector and not isinstance(env, VectorEnv):
            if not is_vec_env(env):
                raise TypeError(f"expected a Gymnasium environment or vector environment, got a {type(env).__name__}")
            (env, self.wrappers), create = split_vec_env(env), create_vec_env_group
        while self.is_vector and isinstance(env, VectorWrapper):
            self.wrappers.insert(0, _get_cached(env, create_adapter))
            env = env.env
        self.stateful = [wrapper for wrapper in self.wrappers if wrapper.stateful]
        self.group = _get_cached(env, create)

    def check_partial_restore(self) -> None:
        """Raise if a wrapper would retain state of the sub-environments' former episodes."""
        for wrapper in self.wrappers:
            wrapper.check_partial_restore()

    def notify_restored(self, indices: Index, done: Mask, has_wrapper_states: bool = False) -> None:
        """Tell the wrappers that sub-environments were restored, except those whose own state was restored too."""
        for wrapper in self.wrappers:
            if not (has_wrapper_states and wrapper.stateful):
                wrapper.notify_restored(indices, done)

    def apply_wrappers(self, observations: Any, info: Any) -> tuple[Any, Any]:
        """Pass the sub-environments' observations and info out through the wrappers, without changing those."""
        for wrapper in self.wrappers:
            observations, info = wrapper.observe(observations), wrapper.pass_info(info)
        return observations, info


class _WrappedSubEnvAccess:
    """`SubEnvAccess` below vector wrappers, through which only observations have to pass."""

    def __init__(self, access: Access) -> None:
        self._access = access

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = vars(self)[name] = getattr(self._access.group, name)
        return value

    @property
    def replayed_steps(self) -> int:
        return self._access.group.replayed_steps

    def get_observations(self) -> Any:
        return self._access.apply_wrappers(self._access.group.get_observations(), {})[0]

    def reset_elapsed_steps(self, indices: Index) -> Any:
        return self._access.apply_wrappers(self._access.group.reset_elapsed_steps(indices), {})[0]

    def restore(
        self, indices: Index, records: Records, seeds: Seeds, goals: Goals, reset_elapsed_steps: bool = False
    ) -> tuple[Any, Info]:
        result = self._access.group.restore(indices, records, seeds, goals, reset_elapsed_steps)
        self._access.notify_restored(indices, np.zeros(len(indices), np.bool_))
        return self._access.apply_wrappers(*result)


def members_of(envs: VectorEnv, for_resimulation: bool = False) -> SubEnvAccess:
    """Return batched access to the sub-environments of `envs`, also before its first reset.

    Raises `SnapshotError`, naming the layer, if they cannot be reached. With `for_resimulation` it also verifies their
    snapshots now, and raises for normalizers anywhere in `envs` and for sub-environments that differ in task or
    stateful wrappers.
    """
    if not isinstance(envs, VectorEnv):
        raise TypeError(
            f"expected a vector environment, got a {type(envs).__name__}; make one with resim_envs.make_vec"
        )
    access = Access(envs)
    normalizers = [*access.group.normalizers, *(wrapper.name for wrapper in access.wrappers if wrapper.normalizes)]
    if for_resimulation and normalizers:
        raise SnapshotError(
            f"{normalizers[0]} lies below ResimulationVectorEnv. Normalizers belong above it, shared by all "
            "sub-environments: roles are fixed, so one for each would scale the same reward differently for each role. "
            f"Use gymnasium.wrappers.vector.{normalizers[0]}(ResimulationVectorEnv(envs, ...))"
        )
    access.check_partial_restore()
    access.group.prepare_for_curricula(for_resimulation)
    return cast(SubEnvAccess, _WrappedSubEnvAccess(access) if access.wrappers else access.group)
