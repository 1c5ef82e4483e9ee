"""The methods that the single and the vector environment have in common."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from resim_envs.reacher.batched_simulation import BatchedSimulation, check_rows
from resim_envs.reacher.parameters import EPISODE_STEPS, REMAINING_STEPS
from resim_envs.reacher.task import Floats
from resim_envs.state.sub_env_protocols import Indices

if TYPE_CHECKING:
    from resim_envs.reacher.rendering import Window

RENDER_MODES = ["human", "rgb_array"]
MAX_RENDERED_ENVS = 1024


class ReacherMixin:
    """The parameters, `GoalEnv` functions, state rows and images of an environment's `BatchedSimulation`."""

    render_mode: str | None
    _window: Window | None = None

    def _attach_simulation(self, simulation: BatchedSimulation, render_mode: str | None) -> None:
        if render_mode is not None and render_mode not in RENDER_MODES:
            raise ValueError(f"unknown render_mode {render_mode!r}; choose one of {', '.join(RENDER_MODES)}")
        if render_mode is not None and simulation.count > MAX_RENDERED_ENVS:
            raise ValueError(
                f"at most {MAX_RENDERED_ENVS} sub-environments can be rendered, got num_envs={simulation.count}"
            )
        self._simulation, self.render_mode = simulation, render_mode
        self.task, self.goal_radius, self.tolerance = (
            simulation.task,
            simulation.parameters.goal_radius,
            simulation.parameters.tolerance,
        )

    def compute_reward(self, achieved_goal: ArrayLike, desired_goal: ArrayLike, info: Any) -> Any:
        """Return the reward of one step or a batch. `info` is a step's info, a vector info, or a sequence of infos."""
        return self._simulation.compute_reward(achieved_goal, desired_goal, info)

    def compute_terminated(self, achieved_goal: ArrayLike, desired_goal: ArrayLike, info: Any) -> Any:
        """Return False for each step: only the clock ends an episode, whatever its goal."""
        return np.zeros(np.shape(achieved_goal)[:-1], np.bool_)[()]

    compute_truncated = compute_terminated

    def get_rows(self, indices: Indices) -> Floats:
        """Return the sub-environments' episode states; see `resim_envs.state.sub_env_protocols.NativeTask`."""
        return self._simulation.get_rows(indices)

    def check_rows(self, rows: NDArray[Any]) -> None:
        """Raise `ValueError` unless `rows` are valid episode states."""
        check_rows(rows)

    def reset_row_steps(self, rows: Floats) -> Floats:
        """Return a copy of `rows` whose episodes have their full time limit."""
        rows = rows.copy()
        rows[:, REMAINING_STEPS] = EPISODE_STEPS
        return rows

    def _render_images(self) -> list[NDArray[np.uint8]]:
        """Return an image of every sub-environment, after showing them in a window if that is the render mode."""
        from resim_envs.reacher.rendering import Window, render_state

        simulation = self._simulation
        simulation.require_started()
        images = [render_state(row, simulation.geometry, simulation.parameters) for row in simulation.state.T]
        if self.render_mode == "human":
            self._window = self._window or Window(simulation.seconds_per_step)
            self._window.show_images(images)
        return images

    def _close_window(self) -> None:
        if self._window is not None:
            self._window.close()
            self._window = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_window": None}
