"""Snapshots of Stable-Baselines3's `VecEnv`s. The library is never imported here: its classes are matched by name."""

from __future__ import annotations

import copy
import inspect
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector.utils import batch_space, iterate

from resim_envs.state.adapter_stack import RestoreOptions, call_stack_in_worker, get_stack
from resim_envs.state.autoreset import Info, Mask
from resim_envs.state.batching import batch_observations, get_info_row
from resim_envs.state.errors import SnapshotError
from resim_envs.state.snapshot import Records
from resim_envs.state.sub_env_backends import (
    Goals,
    Index,
    NativeGroup,
    Seeds,
    StackGroup,
    create_group,
    defer_interrupts,
)
from resim_envs.state.sub_env_protocols import Indices

_WORKER_METHOD = "resim_serve_once"


def is_vec_env(env: Any, class_name: str = "VecEnv") -> bool:
    """Return whether `env` is an instance of Stable-Baselines3's class `class_name`."""
    return any(_get_library_name(cls) == class_name for cls in type(env).__mro__)


def split_vec_env(env: Any) -> tuple[Any, list[Any]]:
    """Return the innermost `VecEnv`, or the Gymnasium environment in it, and the adapters above it, innermost first."""
    adapters = []
    while is_vec_env(env, "VecEnvWrapper"):
        if (adapter_class := _ADAPTER_CLASSES.get(_get_library_name(type(env)))) is None:
            raise SnapshotError(
                f"cannot save or restore the VecEnv wrapper {type(env).__name__}; pass its attribute `venv` instead"
            )
        adapters.append(adapter_class(env))
        env = env.venv
    return vars(env).get("vector_env", env), [_InfoList(env), *reversed(adapters)]


def create_vec_env_group(env: Any) -> NativeGroup | StackGroup:
    """Return the sub-environments of a `VecEnv`, or of the Gymnasium environment in it, without wrappers."""
    if not is_vec_env(env):
        return create_group(env)
    if is_vec_env(env, "DummyVecEnv"):
        return _DummyGroup(env, env.num_envs)
    if is_vec_env(env, "SubprocVecEnv"):
        return _SubprocGroup(env, env.num_envs)
    raise SnapshotError(f"cannot reach the sub-environments of {type(env).__name__}; use DummyVecEnv or SubprocVecEnv")


def _get_library_name(cls: type) -> str:
    return cls.__name__ if cls.__module__.startswith("stable_baselines3.") else ""


class _VecEnvGroup(StackGroup):
    """Sub-environments that are each saved like a single environment.

    No `Restorable` is added to them, because `VecEnv.set_attr` assigns to the outermost layer.
    """

    def load(
        self, indices: Index, records: Records, seeds: Seeds, goals: Goals, options: RestoreOptions
    ) -> tuple[Any, Info]:
        if len(indices) < self.count and not all(self._call("is_started", slice(None))):
            raise ResetNeeded("call reset() before restoring only some of the sub-environments")
        return super().load(indices, records, seeds, goals, options)


class _DummyGroup(_VecEnvGroup):
    """The sub-environments of a `DummyVecEnv`, which stores their current observations."""

    _undo: tuple[object, Any] = None, None

    def _call(self, method: str, indices: Indices, *columns: Any) -> list[Any]:
        rows = zip(self.all_indices[indices].tolist(), *columns, strict=True)
        return [getattr(get_stack(self._env.envs[index]), method)(*arguments) for index, *arguments in rows]

    def export(self, indices: Index, learned: bool) -> Records:
        observations = list(iterate(batch_space(self._env.observation_space, self.count), self._env._obs_from_buf()))
        selected = [observations[index] for index in indices]
        return self._batch_records(self._call("save", indices, [learned] * len(indices), selected))

    def load(
        self, indices: Index, records: Records, seeds: Seeds, goals: Goals, options: RestoreOptions
    ) -> tuple[Any, Info]:
        self._undo = options.transaction, copy.deepcopy(self._env.buf_obs)
        return super().load(indices, records, seeds, goals, options)

    def switch_goals(self, indices: Index, goals: Any, transaction: object) -> Any:
        self._undo = transaction, copy.deepcopy(self._env.buf_obs)
        return super().switch_goals(indices, goals, transaction)

    def roll_back(self, indices: Index, transaction: object) -> None:
        super().roll_back(indices, transaction)
        if self._undo[0] == transaction:
            self._env.buf_obs = self._undo[1]

    def _publish(self, indices: Index, observations: list[Any]) -> Any:
        for index, observation in zip(indices.tolist(), observations, strict=True):
            self._env._save_obs(index, observation)
        return self._env._obs_from_buf()


class _SubprocGroup(_VecEnvGroup):
    """The sub-environments of a `SubprocVecEnv`, which does not store their current observations."""

    def _call(self, method: str, indices: Indices, *columns: Any) -> list[Any]:
        replies = []
        with defer_interrupts():  # An interrupted exchange would leave replies in the pipes.
            for index, *arguments in zip(self.all_indices[indices].tolist(), *columns, strict=True):
                self._env.set_attr(_WORKER_METHOD, _serve_in_worker, index)
                replies += self._env.env_method(_WORKER_METHOD, method, arguments, indices=index)
        for _, error in replies:
            if error is not None:
                raise error
        return [result for result, _ in replies]

    def _publish(self, indices: Index, observations: list[Any]) -> Any:
        other_indices = np.setdiff1d(self.all_indices, indices)
        other_observations = self._call(
            "observe", other_indices, *[[value] * len(other_indices) for value in (None, True)]
        )
        by_index = dict(zip([*indices, *other_indices], [*observations, *other_observations], strict=True))
        return batch_observations(self._env.observation_space, [by_index[index] for index in range(self.count)])


def _serve_in_worker(method: str, arguments: list[Any]) -> tuple[Any, Exception | None]:
    """Return the result of `call_stack_in_worker` for the worker's environment.

    A worker runs only attributes of its environment, and does not pass the environment to them. So this function is
    assigned as an attribute for one call, and takes the environment from the worker's frame.
    """
    env = inspect.currentframe().f_back.f_locals["env"]  # type: ignore[union-attr]
    delattr(env, _WORKER_METHOD)
    return call_stack_in_worker(env, method, arguments)


class _WrapperAdapter:
    """A `VecEnvWrapper` that changes nothing. The methods are those of `VectorWrapperAdapter`."""

    stateful = False

    def __init__(self, env: Any) -> None:
        self.env, self.name = env, type(env).__name__

    def check_partial_restore(self) -> None:
        pass

    def notify_restored(self, indices: Index, done: Mask) -> None:
        pass

    def observe(self, inner: Any) -> Any:
        return inner

    def pass_info(self, info: Any) -> Any:
        return info


class _InfoList(_WrapperAdapter):
    """Converts a vector info to a `VecEnv`'s list of infos."""

    def pass_info(self, info: Any) -> Any:
        return [get_info_row(info, index) for index in range(self.env.num_envs)]


class _Monitor(_WrapperAdapter):
    """`VecMonitor` only records, so it is not saved: a restored episode counts from where it resumed."""

    def notify_restored(self, indices: Index, done: Mask) -> None:
        self.env.episode_returns[indices] = self.env.episode_lengths[indices] = 0


class _Transpose(_WrapperAdapter):
    def observe(self, inner: Any) -> Any:
        return self.env.transpose_observations(inner)


class _ExtractKey(_WrapperAdapter):
    def observe(self, inner: Any) -> Any:
        return inner[self.env.key]


class _Normalize(_WrapperAdapter):
    """`VecNormalize`. A restore does not update its statistics."""

    stateful = True

    def save_all(self) -> tuple[Any, ...]:
        moments = [(item.mean, item.var, item.count) for item in self._list_statistics()]
        return self.name, copy.deepcopy((moments, self.env.returns, self.env.old_reward))

    def load_all(self, saved: tuple[Any, ...], brancher: Any) -> None:
        moments, returns, old_reward = copy.deepcopy(saved[1])
        statistics = self._list_statistics()
        if [np.shape(mean) for mean, _, _ in moments] != [np.shape(item.mean) for item in statistics]:
            raise SnapshotError("the snapshot's VecNormalize has other norm_obs or norm_obs_keys; pass learned=False")
        for item, values in zip(statistics, moments, strict=True):
            item.mean, item.var, item.count = values
        self.env.returns, self.env.old_reward = np.resize(returns, self.env.num_envs), old_reward

    def notify_restored(self, indices: Index, done: Mask) -> None:
        self.env.returns[indices] = 0

    def observe(self, inner: Any) -> Any:
        self.env.old_obs = inner
        return self.env.normalize_obs(inner)

    def _list_statistics(self) -> list[Any]:
        statistics = vars(self.env).get("obs_rms", {})
        return [self.env.ret_rms, *(statistics.values() if isinstance(statistics, dict) else [statistics])]


class _FrameStack(_WrapperAdapter):
    """`VecFrameStack`, which has one stack for a `Box` and one for each key of a `Dict`."""

    stateful = True

    def save_all(self) -> tuple[Any, ...]:
        return self.name, [stack.stacked_obs.copy() for stack in self._get_stacks().values()]

    def load_all(self, saved: tuple[Any, ...], brancher: Any) -> None:
        for stack, frames in zip(self._get_stacks().values(), saved[1], strict=True):
            if frames.shape[1:] != stack.stacked_shape:
                raise SnapshotError(
                    f"the snapshot's frame stack has shape {frames.shape[1:]}, not {stack.stacked_shape}"
                )
            stack.stacked_obs = np.broadcast_to(frames, stack.stacked_obs.shape).copy()

    def check_partial_restore(self) -> None:
        raise SnapshotError(
            "the earlier frames of a VecFrameStack are restored only from a snapshot of the full VecEnv, without "
            "indices= or learned=False; or stack frames in each sub-environment, with Gymnasium's FrameStackObservation"
        )

    def observe(self, inner: Any) -> Any:
        observations = {}
        for key, stack in self._get_stacks().items():
            frame, axis = inner if key is None else inner[key], stack.stack_dimension
            earlier_frames = np.split(stack.stacked_obs, [-frame.shape[axis]], axis)[0]
            observations[key] = stack.stacked_obs = np.concatenate([earlier_frames, frame], axis)
        return observations.get(None, observations)

    def _get_stacks(self) -> dict[str | None, Any]:
        return getattr(self.env.stacked_obs, "sub_stacked_observations", {None: self.env.stacked_obs})


_ADAPTER_CLASSES: dict[str, type[_WrapperAdapter]] = {
    "VecCheckNan": _WrapperAdapter,
    "VecVideoRecorder": _WrapperAdapter,
    "VecMonitor": _Monitor,
    "VecTransposeImage": _Transpose,
    "VecExtractDictObs": _ExtractKey,
    "VecNormalize": _Normalize,
    "VecFrameStack": _FrameStack,
}
