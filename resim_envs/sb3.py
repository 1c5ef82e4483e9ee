"""Resimulation for Stable-Baselines3: a `VecEnv` over a curriculum, and the callback that passes it advantages."""

from __future__ import annotations

import contextlib
import inspect
import time
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.wrappers import RecordEpisodeStatistics
from gymnasium.wrappers.vector import DictInfoToList
from numpy.typing import NDArray

from resim_envs.curriculum import find_curriculum
from resim_envs.state.vector_access import Access

try:
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import is_wrapped, unwrap_wrapper
    from stable_baselines3.common.monitor import Monitor
    from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
    from stable_baselines3.common.vec_env import VecEnv
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"resim_envs.sb3 needs Stable-Baselines3: pip install 'resim-envs[sb3]' ({error})"
    ) from None

__all__ = ["ResimulationCallback", "ResimulationVecEnv"]

# The curriculum's entries of a step's info, which describe the episode that the step belongs to.
_CURRICULUM_KEYS = ("role", "is_transition", "from_task_reset", "resim_episode")
_EVALUATION_MODULES = ("stable_baselines3.common.evaluation", "sb3_contrib.common.maskable.evaluation")


class ResimulationVecEnv(VecEnv):
    """Presents a `ResimulationVectorEnv` in SAME_STEP mode, with or without vector wrappers, as a `VecEnv`.

    Only primary episodes report `info["episode"]` and a final `info["is_success"]`, also under `Monitor` and
    `VecMonitor`, so `rollout/ep_rew_mean` and `rollout/success_rate` measure the unaltered task. Every episode reports
    `info["resim_episode"]`. While `evaluate_policy` runs, every sub-environment runs and reports the unaltered task.
    """

    def __init__(self, envs: VectorEnv) -> None:
        self.curriculum = find_curriculum(envs)
        """The `ResimulationVectorEnv` inside `vector_env`."""
        if (mode := AutoresetMode(envs.metadata["autoreset_mode"])) is not AutoresetMode.SAME_STEP:
            raise ValueError(
                f"Stable-Baselines3 resets in the same step, but the environment is in mode {mode.value}; "
                "make it with resim_envs.make_vec(..., autoreset_mode='SameStep')"
            )
        self.vector_env = envs
        """The Gymnasium vector environment."""
        self._list_info_envs: Any = DictInfoToList(envs)
        self._sub_envs = Access(envs.unwrapped).group
        self._actions: Any = None
        self._is_evaluating = False
        self._start_time = time.time()
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)
        self._has_recorder = np.logical_or(self.env_is_wrapped(Monitor), self.env_is_wrapped(RecordEpisodeStatistics))
        self._apply(np.flatnonzero(~self.curriculum.primary), _close_monitor_file)

    def reset(self) -> Any:
        """Restart every sub-environment at its assigned start. After `seed()`, this also clears the curriculum."""
        self._is_evaluating = _is_inside_evaluate_policy()
        seed, options = self._seeds[0], self._options
        if len(options) != self.num_envs:
            raise ValueError(f"set_options needs one dict or a list of {self.num_envs}, got a list of {len(options)}")
        # A vector environment takes one dict of options, so different ones need a masked reset each.
        shares_options = all(env_options is options[0] for env_options in options)
        with self._suspend_for_evaluation():
            full_options = options[0] if shares_options else None
            observations, self.reset_infos = self._list_info_envs.reset(seed=seed, options=full_options or None)
            for index in range(0 if shares_options else self.num_envs):
                if options[index]:
                    masked_options = {**options[index], "reset_mask": np.arange(self.num_envs) == index}
                    observations, infos = self._list_info_envs.reset(seed=seed, options=masked_options)
                    self.reset_infos[index] = infos[index]
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: NDArray[Any]) -> None:
        """Store the actions for `step_wait`."""
        self._actions = actions

    def step_wait(self) -> Any:
        """Step every sub-environment, and return observations, rewards, dones and infos."""
        self._is_evaluating = self._is_evaluating and _is_inside_evaluate_policy()
        with self._suspend_for_evaluation():
            observations, rewards, terminated, truncated, infos = self._list_info_envs.step(self._actions)
            dones = terminated | truncated
            for index in dones.nonzero()[0]:
                infos[index] = self._make_final_info(index, infos[index])
        for info, is_timeout in zip(infos, (truncated & ~terminated).tolist(), strict=True):
            info["TimeLimit.truncated"] = is_timeout
        return observations, rewards.astype(np.float32), dones, infos

    def update(self, advantages: NDArray[Any]) -> None:
        """Pass the advantages of the latest steps to the curriculum. Those of an interrupted rollout count as zero."""
        row_count = self.curriculum.steps_since_update
        padded = np.pad(advantages, ((max(row_count - len(advantages), 0), 0), (0, 0)))
        self.curriculum.update(padded[len(padded) - row_count :])

    def close(self) -> None:
        """Close the environment."""
        self.vector_env.close()

    def get_images(self) -> Any:
        """Return every sub-environment's image."""
        return self.vector_env.render()

    def has_attr(self, attr_name: str) -> bool:
        """Return whether every sub-environment has an attribute. Its value stays in the sub-environment's process."""
        return all(self._apply(None, partial(_has_attribute, attr_name)))

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        """Return an attribute of each sub-environment. A native vector environment answers for all of them."""
        return self._apply(indices, partial(_get_attribute, attr_name))

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        """Set an attribute of each sub-environment. A restart from an older state does not revert it."""
        self._apply(indices, partial(_set_attribute, attr_name, value), pins_changes=True)

    def env_method(self, method_name: str, *method_args: Any, indices: Any = None, **method_kwargs: Any) -> list[Any]:
        """Call a method of each sub-environment. A restart from an older state does not revert what it changes."""
        return self._apply(indices, partial(_call_method, method_name, method_args, method_kwargs), pins_changes=True)

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        """Return whether each sub-environment has a wrapper of that class."""
        return self._apply(indices, partial(is_wrapped, wrapper_class=wrapper_class))

    def _apply(self, indices: Any, function: Any, pins_changes: bool = False) -> list[Any]:
        selected = np.arange(self.num_envs)[np.array(list(self._get_indices(indices)), np.intp)]
        return self._sub_envs.apply(selected, function, pins_changes) if len(selected) else []

    def _suspend_for_evaluation(self) -> contextlib.AbstractContextManager[None]:
        return self.curriculum.suspend_strategies() if self._is_evaluating else contextlib.nullcontext()

    def _make_final_info(self, index: int, info: dict[str, Any]) -> dict[str, Any]:
        """Return the finished episode's part of a step's `info`, and store the rest in `reset_infos`."""
        final_info = {**info.pop("final_info", {}), "terminal_observation": info.pop("final_obs")}
        final_info.update({key: info.pop(key) for key in _CURRICULUM_KEYS})
        self.reset_infos[index] = info
        episode = final_info["resim_episode"]
        if not np.isnan(episode["success"]):
            final_info["is_success"] = bool(episode["success"])
        if not (self.curriculum.primary[index] or (self.curriculum.is_suspended and episode["from_task_reset"])):
            return _UnreportedInfo(final_info)
        # A recorder's entry stays as it is, also where it is absent: below Atari wrappers it covers full games.
        if not self._has_recorder[index] and "episode" not in final_info:
            elapsed_seconds = round(time.time() - self._start_time, 6)
            final_info["episode"] = {"r": float(episode["return"]), "l": int(episode["length"]), "t": elapsed_seconds}
        return final_info


class _UnreportedInfo(dict[str, Any]):
    """The final info of an episode that must not enter Stable-Baselines3's statistics.

    `VecMonitor` copies an info and assigns its `episode` entry, which has no effect here. It reads its `info_keywords`
    by subscription, which still finds `is_success`; the statistics use `get`, which does not.
    """

    def __init__(self, info: Any = (), hidden_entries: dict[str, Any] | None = None) -> None:
        super().__init__(info)
        self._hidden_entries = hidden_entries or {key: self.pop(key) for key in ("is_success",) if key in self}
        self.pop("episode", None)

    def __setitem__(self, key: str, value: Any) -> None:
        if key != "episode":
            super().__setitem__(key, value)

    def __missing__(self, key: str) -> Any:
        return self._hidden_entries[key]

    def copy(self) -> _UnreportedInfo:
        return _UnreportedInfo(self, self._hidden_entries)


class ResimulationCallback(BaseCallback):
    """Passes each rollout's raw advantages to the curriculum. It is for on-policy algorithms, such as PPO and A2C."""

    def _on_training_start(self) -> None:
        if not isinstance(self.model, OnPolicyAlgorithm):
            raise TypeError(
                f"{type(self.model).__name__} has no advantages; omit ResimulationCallback, "
                "and use strategies that need none, such as algo='g' or 'uniform'"
            )
        envs = self.training_env.unwrapped
        if not isinstance(envs, ResimulationVecEnv):
            raise TypeError(f"the model must train on a ResimulationVecEnv, but it has a {type(envs).__name__}")
        self._envs, self._buffer = envs, self.model.rollout_buffer

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        self._envs.update(self._buffer.advantages)


def _is_inside_evaluate_policy() -> bool:
    """Return whether the call stack contains `evaluate_policy`, which gives its environment no other signal."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "evaluate_policy" and frame.f_globals.get("__name__") in _EVALUATION_MODULES:
            return True
        frame = frame.f_back
    return False


# The following functions run in the sub-environment's process, so they must be picklable.


def _has_attribute(name: str, env: Any) -> bool:
    return hasattr(env, name) if isinstance(env, VectorEnv) else env.has_wrapper_attr(name)


def _get_attribute(name: str, env: Any) -> Any:
    return getattr(env, name) if isinstance(env, VectorEnv) else env.get_wrapper_attr(name)


def _set_attribute(name: str, value: Any, env: Any) -> None:
    setattr(env, name, value) if isinstance(env, VectorEnv) else env.set_wrapper_attr(name, value)


def _call_method(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], env: Any) -> Any:
    return _get_attribute(name, env)(*args, **kwargs)


def _close_monitor_file(env: Any) -> None:
    """Stop a `Monitor` from writing rows: `load_results` would mix them with the primary episodes."""
    monitor = unwrap_wrapper(env, Monitor)
    if isinstance(monitor, Monitor) and monitor.results_writer is not None:
        monitor.results_writer.close()
        monitor.results_writer = None
