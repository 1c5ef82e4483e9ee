"""The sparse reacher as one Gymnasium environment."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.error import ResetNeeded
from numpy.typing import ArrayLike, NDArray

from resim_envs.reacher import task
from resim_envs.reacher.batched_simulation import (
    FINGERTIP,
    GOAL,
    BatchedSimulation,
    read_goal_option,
    validate_goals,
    validate_seed,
)
from resim_envs.reacher.env_mixin import RENDER_MODES, ReacherMixin
from resim_envs.reacher.task import Floats, IndexArray
from resim_envs.state.sub_env_protocols import SINGLE_INDEX


class SparseReacherEnv(ReacherMixin, gym.Env[Any, Any]):
    """A two-joint arm that is rewarded only while its fingertip is on a small goal. See docs/sparse-reacher.md.

    `task_options` are `difficulty`, `goal_radius`, `tolerance`, `elbow_friction`, `spring` and `goal_dict`.
    """

    metadata = {"render_modes": RENDER_MODES, "render_fps": 50}

    def __init__(self, physics: str = "mujoco", render_mode: str | None = None, **task_options: Any) -> None:
        self._attach_simulation(BatchedSimulation(1, physics, **task_options), render_mode)
        self.observation_space, self.action_space = self._simulation.make_spaces()
        self._commands, self._values, self._flags = np.empty((1, 2)), np.empty((4, 1)), np.empty((4, 1), np.bool_)

    @property
    def achieved_goal(self) -> Floats:
        """The fingertip's position."""
        return self._simulation.get_fields(FINGERTIP, SINGLE_INDEX)[0]

    @property
    def desired_goal(self) -> Floats:
        """The goal's position."""
        return self._simulation.get_fields(GOAL, SINGLE_INDEX)[0]

    @property
    def ended(self) -> bool:
        """Whether the episode is over."""
        return bool(self._simulation.done[0])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Begin an episode, with `options["goal"]` if given. A given goal does not change later samples."""
        goals = read_goal_option(options, 1)
        if seed is not None:
            seeds = np.array([validate_seed(seed)], np.uint64)
            super().reset(seed=int(seed))
            task.seed_rngs(self._simulation.state, SINGLE_INDEX, seeds)
        return self._unbatch_observations(self._simulation.reset(SINGLE_INDEX, goals)), {}

    def step(self, action: ArrayLike) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Apply two motor commands, clipped to [-1, 1], for one step."""
        simulation = self._simulation
        if not simulation.started:
            raise ResetNeeded("call reset() before the first step()")
        if simulation.done.item():
            raise ResetNeeded("the episode has ended; call reset() or restore_state() before the next step()")
        if (commands := np.asarray(action)).shape != (2,):
            raise ValueError(f"an action must have shape (2,), got {commands.shape}")
        self._commands[0] = commands
        observations = simulation.step(self._commands, self._values, self._flags)
        (reward,), (distance,), (bonus,), (control,) = self._values.tolist()
        info = {"is_success": bonus > 0, "distance": distance, "reward_goal": bonus, "reward_ctrl": control}
        return self._unbatch_observations(observations), reward, self._flags.item(0), False, info

    def set_goal(self, goal: ArrayLike) -> Any:
        """Move the goal in mid-episode, and return the new observation."""
        return self.set_rows(SINGLE_INDEX, self.get_rows(SINGLE_INDEX), None, validate_goals(goal, 1))[0]

    def set_rows(
        self, indices: IndexArray, rows: Floats, seeds: NDArray[np.uint64] | None = None, goals: Any = None
    ) -> tuple[Any, dict[str, Any]]:
        """Overwrite the episode state; see `resim_envs.state.sub_env_protocols.NativeTask`."""
        return self._unbatch_observations(self._simulation.set_rows(indices, rows, seeds, goals)), {}

    def render(self) -> Any:
        """Return the image in `rgb_array` mode. It needs no display and no OpenGL."""
        if self.render_mode is None:
            gym.logger.warn("render() was called on an environment made without a render_mode")
            return None
        image = self._render_images()[0]
        return image if self.render_mode == "rgb_array" else None

    def close(self) -> None:
        """Close the window, if there is one."""
        self._close_window()

    def _unbatch_observations(self, observations: Any) -> Any:
        if self.render_mode == "human":
            self._render_images()
        if self._simulation.goal_dict:
            return {key: values[0] for key, values in observations.items()}
        return observations[0]
