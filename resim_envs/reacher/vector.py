"""The sparse reacher as a native vector environment."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from resim_envs.reacher import task
from resim_envs.reacher.batched_simulation import FINGERTIP, GOAL, BatchedSimulation, read_goal_option, validate_seed
from resim_envs.reacher.env import SparseReacherEnv
from resim_envs.reacher.env_mixin import ReacherMixin
from resim_envs.reacher.task import Floats, IndexArray
from resim_envs.state.autoreset import AutoresetVectorEnv, Info, Mask, Step
from resim_envs.state.sub_env_protocols import Indices


class SparseReacherVectorEnv(ReacherMixin, AutoresetVectorEnv):
    """Many sparse reachers in one set of arrays, equal to a `SyncVectorEnv` over single ones, seed for seed.

    `task_options` are those of `SparseReacherEnv`, and `threads`, the most that a large batch may use.
    """

    metadata = SparseReacherEnv.metadata

    def __init__(
        self,
        num_envs: int = 1,
        physics: str = "compiled",
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        render_mode: str | None = None,
        **task_options: Any,
    ) -> None:
        self._set_autoreset_mode(autoreset_mode)
        self._attach_simulation(BatchedSimulation(num_envs, physics, **task_options), render_mode)
        self.num_envs, self._ended = self._simulation.count, self._simulation.done
        self.single_observation_space, self.single_action_space = self._simulation.make_spaces()
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._replaced = self._simulation.state  # contains the final states of the episodes that are done

    @property
    def achieved_goal(self) -> Floats:
        """Every sub-environment's fingertip position."""
        return self.achieved_goals(slice(None))

    @property
    def desired_goal(self) -> Floats:
        """Every sub-environment's goal."""
        return self.desired_goals(slice(None))

    def achieved_goals(self, indices: Indices) -> Floats:
        """Return some sub-environments' fingertip positions."""
        return self._simulation.get_fields(FINGERTIP, indices).copy()

    def desired_goals(self, indices: Indices) -> Floats:
        """Return some sub-environments' goals."""
        return self._simulation.get_fields(GOAL, indices).copy()

    def final_goals(self, indices: IndexArray) -> tuple[Floats, Floats]:
        """Return the last fingertip positions and the goals of episodes that ended in the latest step."""
        return self._replaced[FINGERTIP, indices].T, self._replaced[GOAL, indices].T

    def set_rows(
        self, indices: IndexArray, rows: Floats, seeds: NDArray[np.uint64] | None = None, goals: Any = None
    ) -> tuple[Any, Info]:
        """Overwrite some sub-environments' episode states; see `resim_envs.state.sub_env_protocols.NativeTask`."""
        observations = self._simulation.set_rows(indices, rows, seeds, goals)
        self._started = True
        return observations, {}

    def render(self) -> Any:
        """Return a tuple of every sub-environment's image in `rgb_array` mode."""
        if self.render_mode is None:
            return None
        images = self._render_images()
        return tuple(images) if self.render_mode == "rgb_array" else None

    def close_extras(self, **kwargs: Any) -> None:
        """Close the window, if there is one."""
        self._close_window()

    def _step_sub_envs(self, actions: Any, any_done: bool) -> Step:
        commands = np.array(actions, np.float64, order="C")
        if commands.shape != (self.num_envs, 2):
            raise ValueError(f"actions must have shape ({self.num_envs}, 2), got {commands.shape}")
        values, flags = np.empty((4, self.num_envs)), np.empty((4, self.num_envs), np.bool_)
        observations = self._simulation.step(commands, values, flags)
        self._replaced = self._simulation.state
        if self.render_mode == "human":
            self._render_images()
        stepped = flags[3]
        info = {
            "is_success": flags[2],
            "_is_success": stepped,
            "distance": values[1],
            "_distance": stepped,
            "reward_goal": values[2],
            "_reward_goal": stepped,
            "reward_ctrl": values[3],
            "_reward_ctrl": stepped,
        }
        return observations, values[0], flags[0], flags[1], {} if any_done and not stepped.any() else info

    def _reset_sub_envs(self, mask: Mask, seed: Any, options: Info | None, info: Info) -> Any:
        env_indices = mask.nonzero()[0]
        goals = read_goal_option(options, self.num_envs)
        if seed is not None:
            task.seed_rngs(self._simulation.state, *self._select_seeds(seed, env_indices))
        if self.autoreset_mode is AutoresetMode.SAME_STEP:
            self._replaced = self._simulation.state.copy()
        return self._simulation.reset(env_indices, goals if goals is None or len(goals) == 1 else goals[env_indices])

    def _select_seeds(self, seed: Any, env_indices: IndexArray) -> tuple[IndexArray, NDArray[np.uint64]]:
        """Return which of the sub-environments get a seed, and their seeds."""
        if not isinstance(seed, list | tuple | np.ndarray):
            return env_indices, np.uint64(validate_seed(seed)) + env_indices.astype(np.uint64)
        if len(seed) != self.num_envs:
            raise ValueError(
                f"a list of seeds must have one for each of the {self.num_envs} sub-environments, got {len(seed)}"
            )
        seeded = [index for index in env_indices.tolist() if seed[index] is not None]
        return np.array(seeded, np.intp), np.array([validate_seed(seed[index]) for index in seeded], np.uint64)
