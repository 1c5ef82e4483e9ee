"""The wrapper that the shipped study `explore` puts around PointMaze_Large, and a controller for demonstrations."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

WAYPOINTS = ((7, 2), (5, 2), (5, 1), (3, 1), (3, 6), (1, 6))


class OppositeCorners(gym.Wrapper[Any, Any, Any, Any]):
    """Starts every episode in the cell (7, 1), with the goal in the cell (1, 10)."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Reset with these cells."""
        return self.env.reset(seed=seed, options={"reset_cell": np.array([7, 1]), "goal_cell": np.array([1, 10])})


def make_waypoint_policy(env: Any) -> Callable[[dict[str, Any]], Any]:
    """Return a policy for one episode of `OppositeCorners`, which steers to each waypoint and then to the goal."""
    targets = [env.unwrapped.maze.cell_rowcol_to_xy(np.array(cell)) for cell in WAYPOINTS]

    def select_action(observation: dict[str, Any]) -> Any:
        if targets and np.linalg.norm(targets[0] - observation["achieved_goal"]) < 0.3:
            del targets[0]
        offset = (targets[0] if targets else observation["desired_goal"]) - observation["achieved_goal"]
        return (10 * offset - 2 * observation["observation"][2:]).clip(-1, 1).astype(np.float32)

    return select_action
