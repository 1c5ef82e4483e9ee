"""Gymnasium-Robotics' goal tasks. Adroit's hands are ordinary MuJoCo environments."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from resim_envs.state.adapter import Adapter
from resim_envs.state.adapters.mujoco import MUJOCO_DISPLAY_PARAMETERS, Mujoco


class GoalInAttribute(Adapter):
    """A `GoalEnv` that stores its goal in `goal`."""

    has_slow_observation = True

    def has_goals(self) -> bool:
        return True

    def is_started(self) -> bool:
        return np.size(getattr(self.env, "goal", ())) > 0

    def achieved_goal(self) -> NDArray[Any]:
        return np.array(self.observe(None)["achieved_goal"])

    def desired_goal(self) -> NDArray[Any]:
        self.require_started()
        return np.array(self.env.goal)

    def set_goal(self, goal: NDArray[Any]) -> None:
        self.env.goal = goal


class Robot(GoalInAttribute, Mujoco):
    """Fetch and the Shadow hand, which move their target's marker themselves before each image."""

    ignored = Mujoco.ignored | {"_mujoco", "_utils"}


class Manipulate(Robot):
    """The hand with an object, whose goal is a position and a quaternion."""

    def goal_distance(self, achieved: NDArray[Any], desired: NDArray[Any]) -> NDArray[Any]:
        """Return the distance that the task's dense reward uses."""
        achieved, desired = np.broadcast_arrays(achieved, desired)
        # One pair at a time: where it ignores a rotation, the task's own function mistakes a batch for one goal.
        pairs = map(self.env._goal_distance, achieved.reshape(-1, 7), desired.reshape(-1, 7))
        return np.reshape([10.0 * position + rotation for position, rotation in pairs], achieved.shape[:-1])


class Maze(GoalInAttribute):
    """The point and the ant in a maze. The walker is an inner environment, saved as an attribute."""

    ignored = frozenset({"_model_names", "tmp_xml_file_path", "maze"})
    display_parameters = MUJOCO_DISPLAY_PARAMETERS

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._walker = getattr(env, "point_env", None) or env.ant_env
        # With `reset_target`, a step samples the next goal after it has made its observation.
        self.observes_exactly = self.is_stock and not getattr(env, "reset_target", True)

    def parameters(self) -> dict[str, Any]:
        return {**super().parameters(), "maze_map": self.env.maze.maze_map}

    def observe(self, inner: Any) -> Any:
        walker = self._walker._get_obs()
        return self.env._get_obs(walker[0] if isinstance(walker, tuple) else walker)

    def achieved_goal(self) -> NDArray[Any]:
        return self._walker.data.qpos[:2].copy()

    def set_goal(self, goal: NDArray[Any]) -> None:
        super().set_goal(goal)
        model, data, site = self._walker.model, self._walker.data, self.env.target_site_id
        # The marker hangs on the world, so it can be moved in the image without disturbing the other derived fields.
        model.site_pos[site, :2] = data.site_xpos[site, :2] = goal


class Kitchen(Adapter):
    """Franka's kitchen, which adds noise to its observation. The robot is an inner environment."""

    display_parameters = MUJOCO_DISPLAY_PARAMETERS

    def is_started(self) -> bool:
        return self.env.robot_env._np_random is not None

    def observe(self, inner: Any) -> Any:
        """Sample the same noise again, by rewinding the RNG: the last step took one number for each value."""
        robot = self.env.robot_env
        bit_generator, last_qpos = robot.np_random.bit_generator, robot._last_robot_qpos
        state = bit_generator.state
        try:
            bit_generator.advance(-(robot.model.nq + robot.model.nv))
            return self.env._get_obs(robot._get_obs())
        finally:
            bit_generator.state, robot._last_robot_qpos = state, last_qpos
