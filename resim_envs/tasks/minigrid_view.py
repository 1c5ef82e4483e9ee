"""A MiniGrid environment's full grid as a short binary vector."""

from itertools import compress
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from resim_envs.tasks.wrappers import MINIGRID_SYMBOL_COUNTS

CATEGORY_BY_TYPE = {"key": 0, "ball": 1, "box": 1, "goal": 2, "lava": 2, "door": 3}
OPEN_DOOR_CATEGORY = 4
HEADING_COUNT = 4
TYPE_COUNT = MINIGRID_SYMBOL_COUNTS[0]
VIEW_SIZE = 3


class MiniGridView(gym.ObservationWrapper[Any, Any, Any]):
    """Encodes the full grid as bits.

    They mark the column and the row of the agent and of every key, ball or box, goal or lava, closed door and open
    door; the heading; the carried object's type; and the type of the cell ahead. Colors, other walls and the mission
    text are omitted. A step's info has `is_success`.
    """

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        world: Any = env.unwrapped
        # Only the cell ahead is read from MiniGrid's own view, whose 7 x 7 cells take most of a step's time.
        world.agent_view_size, world.see_through_walls = VIEW_SIZE, True
        world.observation_space["image"] = gym.spaces.Box(0, 255, (VIEW_SIZE, VIEW_SIZE, 3), np.uint8)
        self._sides = world.width + world.height  # the bits of one category
        self._rest = (OPEN_DOOR_CATEGORY + 2) * self._sides  # the index of the first heading bit
        self.observation_space = gym.spaces.Box(0, 1, (self._rest + HEADING_COUNT + 2 * TYPE_COUNT,), np.uint8)

    def observation(self, observation: dict[str, Any]) -> NDArray[np.uint8]:
        """Return the bits of the current state."""
        world: Any = self.unwrapped
        width, bits = world.width, bytearray(self._rest + HEADING_COUNT + 2 * TYPE_COUNT)
        for index, cell in compress(enumerate(world.grid.grid), world.grid.grid):
            if cell.type in CATEGORY_BY_TYPE:
                category = OPEN_DOOR_CATEGORY if getattr(cell, "is_open", False) else CATEGORY_BY_TYPE[cell.type]
                offset = self._sides * (1 + category)
                bits[offset + index % width] = bits[offset + width + index // width] = 1
        column, row = world.agent_pos
        bits[column] = bits[width + row] = bits[self._rest + world.agent_dir] = 1
        type_ahead, carried_type = observation["image"][VIEW_SIZE // 2, -2:, 0].tolist()
        offset = self._rest + HEADING_COUNT
        bits[offset + carried_type] = bits[offset + TYPE_COUNT + type_ahead] = 1
        return np.frombuffer(bits, np.uint8).copy()

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Take a step, and add `is_success` to its info."""
        observation, reward, terminated, truncated, info = self.env.step(int(action))
        info = {**info, "is_success": terminated and float(reward) > 0}
        return self.observation(observation), reward, terminated, truncated, info
