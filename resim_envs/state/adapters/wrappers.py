"""Wrappers of single environments: user-defined ones, and those of Gymnasium that store no past observations."""

from __future__ import annotations

import time
from typing import Any

import gymnasium as gym
import numpy as np

from resim_envs.state.adapter import Adapter, is_library_class
from resim_envs.state.classes import is_user_module
from resim_envs.state.probing import list_overrides, make_observation_error

_RUNS_OTHER_CODE = (gym.wrappers.TransformObservation, gym.wrappers.AddRenderObservation)


class WrapperAdapter(Adapter):
    """Any wrapper. Its observation is `observation(inner)` if it has that method, and the inner one otherwise."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        cls = type(env)
        self._transforms = callable(getattr(env, "observation", None))
        self._has_overrides = bool(list_overrides(cls, "step") or list_overrides(cls, "reset"))
        self.passes_observation = not self._transforms and type(self).observe in _PASSING_OBSERVERS
        self.changes_observation = not self.passes_observation or self._has_overrides or self._changes_space()
        self._is_unobservable = self.passes_observation and not self._has_overrides and self._changes_shape()
        is_known = self.is_stock and cls.__module__.startswith(("gymnasium.", "resim_envs."))
        self.observes_exactly = is_known and cls not in _RUNS_OTHER_CODE and not self._is_unobservable
        self.observes_exactly |= not self.changes_observation
        self.passes_observation &= not self._is_unobservable

    def _changes_space(self) -> bool:
        return type(self.env.observation_space) is not type(self.env.env.observation_space) or self._changes_shape()

    def _changes_shape(self) -> bool:
        return self.env.observation_space.shape != self.env.env.observation_space.shape

    def parameters(self) -> dict[str, Any]:
        arguments = getattr(self.env, "_saved_kwargs", {})
        return {name: value for name, value in arguments.items() if name != "env"}

    def observe(self, inner: Any) -> Any:
        if self._is_unobservable:
            raise make_observation_error(self, "it changes the observation and has no method observation(inner)")
        return self.env.observation(inner) if self._transforms else inner

    def needs_probe(self) -> bool:
        library_class = next(filter(is_library_class, type(self.env).__mro__))
        return self._has_overrides and (not self._transforms or hasattr(library_class, "observation"))


class PassThrough(WrapperAdapter):
    """A library's wrapper whose `step` and `reset` are known to return the inner observation."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        if not is_user_module(type(env).__module__):
            self.observes_exactly, self.changes_observation = True, False


class Stateless(WrapperAdapter):
    """Gymnasium's checkers and pure transformations. Attributes that a subclass adds are still saved."""

    ignored = frozenset(
        {"_has_reset", "checked_reset", "checked_step", "checked_render", "close_called", "checked_data_reuse"}
        | {"_previous_data"}
    )

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.stateful = not self.is_stock
        self._converts = is_array_conversion(env)
        self.changes_observation |= self._converts
        self.passes_observation &= not self._converts

    def is_started(self) -> bool:
        return getattr(self.env, "_has_reset", True)

    def observe(self, inner: Any) -> Any:
        return convert_arrays(self.env, inner) if self._converts else super().observe(inner)

    def finish_restore(self, observation: Any, done: bool) -> None:
        attributes = vars(self.env)
        if "_has_reset" in attributes:
            attributes["_has_reset"] = True
        elif attributes.get("checked_reset") is False:
            # The checker's first step compares with the data of a reset that was never called.
            attributes["_previous_data"] = attributes.get("_previous_data") or (None, {})


_PASSING_OBSERVERS = (WrapperAdapter.observe, Stateless.observe)


def is_array_conversion(wrapper: Any) -> bool:
    """Return whether `wrapper` is an `ArrayConversion`, whose module needs an optional package."""
    return any(cls.__name__ == "ArrayConversion" for cls in type(wrapper).__mro__)


def convert_arrays(wrapper: Any, value: Any) -> Any:
    """Convert `value` as an `ArrayConversion` wrapper, single or vector, converts observations."""
    from gymnasium.wrappers.array_conversion import array_conversion

    return array_conversion(value, xp=wrapper._target_xp, device=wrapper._target_device)


class Tracker(WrapperAdapter):
    """`Restorable`, whose record of the last step the stack reads and updates."""

    stateful = False
    is_tracker = True
    ignored = frozenset({"resim_verifier", "resim_interceptor", "resim_rngs"})

    def is_started(self) -> bool:
        return self.env.last_observation is not None

    def finish_restore(self, observation: Any, done: bool) -> None:
        self.env.last_observation, self.env.episode_ended = observation, done
        self.env.resim_skips_reset = False


class Recorder(WrapperAdapter):
    """A wrapper that only records. It has no episode state, unless it is a user-defined subclass."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.is_recorder = type(env).__module__.startswith(("gymnasium.", "stable_baselines3."))
        self.stateful = not self.is_recorder
        if self.is_recorder:
            self.observes_exactly, self.changes_observation = True, False


class FrameRecorder(Recorder):
    """`RenderCollection`, `RecordVideo` and `HumanRendering`."""

    ignored = frozenset(
        {"frame_list", "recorded_frames", "render_history", "recording", "_video_name", "step_id", "episode_id"}
    )


class EpisodeStatistics(Recorder):
    """`RecordEpisodeStatistics`. Without its learned state, an episode counts from where it was restored."""

    ignored = frozenset({"episode_start_time"})
    learned = frozenset(
        {"episode_returns", "episode_lengths", "episode_count", "time_queue", "return_queue", "length_queue"}
    )

    def resume(self) -> None:
        self.env.episode_returns, self.env.episode_lengths = 0.0, 0

    def finish_restore(self, observation: Any, done: bool) -> None:
        self.env.episode_start_time = time.perf_counter()


class Monitor(Recorder):
    """Stable-Baselines3's `Monitor`, likewise. Its file is a log, not state."""

    ignored = frozenset({"t_start", "results_writer"})
    learned = frozenset({"rewards", "episode_returns", "episode_lengths", "episode_times", "total_steps"})

    def resume(self) -> None:
        self.env.rewards = []

    def finish_restore(self, observation: Any, done: bool) -> None:
        self.env.needs_reset = done


def normalize_frozen(wrapper: Any, normalize: Any, observations: Any) -> Any:
    """Call `normalize`, a method of `wrapper`, without updating its statistics."""
    is_updating, wrapper.update_running_mean = wrapper.update_running_mean, False
    try:
        return normalize(observations)
    finally:
        wrapper.update_running_mean = is_updating


class ObservationNormalizer(WrapperAdapter):
    """`NormalizeObservation`. Whether it still updates is the user's setting, not state."""

    normalizes = True
    ignored = frozenset({"_update_running_mean"})
    learned = frozenset({"obs_rms"})

    def observe(self, inner: Any) -> Any:
        return np.asarray(normalize_frozen(self.env, self.env.observation, inner))


class RewardNormalizer(WrapperAdapter):
    """`NormalizeReward`."""

    normalizes = True
    ignored = frozenset({"_update_running_mean"})
    learned = frozenset({"return_rms"})
