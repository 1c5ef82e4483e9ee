"""Simulators that the object graph saves by itself. These adapters only know their observations and step counters."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from resim_envs.state.adapter import Adapter
from resim_envs.state.adapters.mujoco import Mujoco
from resim_envs.state.parameters import drop_defaults, read_parameter_attributes
from resim_envs.state.probing import make_observation_error


class DmControl(Adapter):
    """Shimmy's wrapper of the control suite and of the composer."""

    ignored = frozenset({"viewer", "render_kwargs"})
    display_parameters = frozenset({"render_kwargs"})
    has_slow_observation = True

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._is_composer = hasattr(env._env, "_observation_updater")
        self._is_suite = type(env._env).__module__ == "dm_control.rl.control"
        is_unchanged = type(env).__module__.startswith("shimmy.") and self._is_suite
        self.observes_exactly = is_unchanged and type(env._env.task).__module__.startswith("dm_control.suite.")

    def collect_parameters(self, dynamic_names: Collection[str]) -> dict[str, Any]:
        task = self.env._env.task
        parameters = drop_defaults(type(task), read_parameter_attributes(task, dynamic_names))
        return {**super().collect_parameters(dynamic_names), **parameters, "task": type(task).__name__}

    def is_started(self) -> bool:
        env = self.env._env
        return not (self._is_suite and env._reset_next_step and env._step_count == 0 and env.physics.data.time == 0)

    def reset_elapsed_steps(self) -> None:
        if self._is_suite:
            self.env._env._step_count = 0
        elif self._is_composer:
            self.env._env.physics.data.time = 0.0

    def observe(self, inner: Any) -> Any:
        from dm_control.rl.control import flatten_observation

        env = self.env._env
        if self._is_composer:
            observation = env._observation_updater.get_observation()
        elif self._is_suite:
            observation = env.task.get_observation(env.physics)
            observation = flatten_observation(observation) if env._flat_observation else observation
        else:
            raise make_observation_error(self, f"it contains a {type(env).__name__}")
        return {key: np.asarray(value) for key, value in observation.items()}


class MetaWorld(Mujoco):
    """Meta-World, whose observation contains the previous frame, and whose `_get_obs` advances it."""

    has_slow_observation = True

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.observes_exactly = type(env).__module__.startswith("metaworld.")

    def reset_elapsed_steps(self) -> None:
        self.env.curr_path_length = 0

    def observe(self, inner: Any) -> Any:
        env = self.env
        if env.curr_path_length:
            return np.array(env._last_stable_obs, np.float64)
        goal = np.zeros(3) if env._partially_observable else env._get_pos_goal()
        return np.hstack((env._prev_obs, env._prev_obs, goal)).astype(np.float64)


class Highway(Adapter):
    """highway-env."""

    ignored = frozenset({"viewer", "_record_video_wrapper", "enable_auto_render"})
    display_parameters = frozenset({"screen_width", "screen_height", "scaling", "centering_position", "render_agent"})

    def collect_parameters(self, dynamic_names: Collection[str]) -> dict[str, Any]:
        config = self.env.config
        names = config.keys() - self.display_parameters - {"offscreen_rendering", "real_time_rendering"}
        return {"config": {name: config[name] for name in names}}

    def reset_elapsed_steps(self) -> None:
        self.env.time = 0

    def observe(self, inner: Any) -> Any:
        if type(self.env).step.__qualname__ != "AbstractEnv.step" and self.env.steps:
            raise make_observation_error(self, "its step() changes the road after observing it")
        return self.env.observation_type.observe()


class MinAtar(Adapter):
    """MinAtar."""

    display_parameters = frozenset({"display_time"})

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.observes_exactly = type(env).__module__.startswith("minatar.")

    def collect_parameters(self, dynamic_names: Collection[str]) -> dict[str, Any]:
        game = self.env.game
        return {"game": game.env_name, "sticky_action_prob": game.sticky_action_prob, "actions": self.env.action_set}

    def observe(self, inner: Any) -> Any:
        return self.env.game.state()
