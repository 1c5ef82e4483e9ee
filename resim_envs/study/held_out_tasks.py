"""Three sparse tasks that the defaults of `--algo explore` were not tuned on. The shipped study `explore` runs them."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Step = tuple[Any, float, bool, bool, dict[str, Any]]
MOVES = ((-1, 0), (1, 0), (0, -1), (0, 1))


def _find_cell(rows: tuple[str, ...], symbol: str) -> tuple[int, int]:
    return next((row, line.index(symbol)) for row, line in enumerate(rows) if symbol in line)


class ParcelImage(gym.Env[Any, Any]):
    """Fetch a parcel (P) from one end of a warehouse to the dock (D) at the other, seen as a 44 x 52 color image."""

    ROWS = (
        "#############",
        "#P..#.......#",
        "###.#.#####.#",
        "#...#.#...#.#",
        "#.###.#.#.#.#",
        "#.....#.#...#",
        "#####.#.#####",
        "#.....#.#...#",
        "#.#####.#.#.#",
        "#....S#...#D#",
        "#############",
    )
    CELL_PIXELS = 4
    observation_space, action_space = spaces.Box(0, 255, (44, 52, 3), np.uint8), spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Start at S, without the parcel."""
        super().reset(seed=seed)
        self.cell, self.has_parcel = _find_cell(self.ROWS, "S"), False
        return self._render_observation(), {}

    def step(self, action: Any) -> Step:
        """Move one cell. The delivery pays 1."""
        row, column = self.cell[0] + MOVES[action][0], self.cell[1] + MOVES[action][1]
        if (symbol := self.ROWS[row][column]) != "#":
            self.cell = row, column
        self.has_parcel |= symbol == "P"
        is_delivered = self.has_parcel and symbol == "D"
        return self._render_observation(), float(is_delivered), is_delivered, False, {"is_success": is_delivered}

    def _render_observation(self) -> Any:
        symbols = np.array([list(line) for line in self.ROWS])
        image = np.zeros((*symbols.shape, 3), np.uint8)
        image[symbols == "#"], image[symbols == "D"] = (90, 90, 90), (0, 200, 0)
        image[symbols == "P"] = (0, 0, 0) if self.has_parcel else (220, 160, 0)
        image[self.cell] = (255, 255, 0) if self.has_parcel else (0, 120, 255)
        return image.repeat(self.CELL_PIXELS, 0).repeat(self.CELL_PIXELS, 1)


class GustySlalom(gym.Env[Any, Any]):
    """Steer a boat with inertia around three breakwaters to a harbor, in random gusts. One sensor is pure noise."""

    BREAKWATERS = ((2.5, 0.0, 7.5), (5.0, 2.5, 10.0), (7.5, 0.0, 7.5))  # x, and the range of y that it blocks
    HARBOR = (9.0, 1.0)
    observation_space, action_space = spaces.Box(-np.inf, np.inf, (5,)), spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Start at rest, near (1, 1)."""
        super().reset(seed=seed)
        self.position, self.velocity = self.np_random.uniform(0.7, 1.3, 2), np.zeros(2)
        return self._observe(), {}

    def step(self, action: Any) -> Step:
        """Accelerate. A collision stops the boat, and the harbor pays 1."""
        self.velocity = 0.8 * self.velocity + 0.06 * np.clip(action, -1, 1) + self.np_random.normal(0, 0.03, 2)
        x, y = target = self.position + self.velocity
        crosses = (low <= y <= high and (self.position[0] < at) != (x < at) for at, low, high in self.BREAKWATERS)
        if any(crosses) or not (0 < x < 10 and 0 < y < 10):
            self.velocity = np.zeros(2)
        else:
            self.position = target
        has_arrived = bool(np.linalg.norm(self.position - self.HARBOR) < 0.7)
        return self._observe(), float(has_arrived), has_arrived, False, {"is_success": has_arrived}

    def _observe(self) -> Any:
        return np.array([*self.position, *self.velocity, self.np_random.normal(0, 5)], np.float32)


class CratePush(gym.Env[Any, Any]):
    """Push a crate (C) around two corners onto its target (T). A crate against the wrong wall is stuck for good."""

    ROWS = (
        "###########",
        "#S....#...#",
        "#.C...#.T.#",
        "#.....#...#",
        "#.....#...#",
        "#.........#",
        "#.........#",
        "#.....#...#",
        "###########",
    )
    observation_space, action_space = spaces.Box(0, 10, (4,)), spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Start at S."""
        super().reset(seed=seed)
        self.cell, self.crate = _find_cell(self.ROWS, "S"), _find_cell(self.ROWS, "C")
        return np.array([*self.cell, *self.crate], np.float32), {}

    def step(self, action: Any) -> Step:
        """Move one cell, and push the crate if it is there. The target pays 1."""
        down, right = MOVES[action]
        cell = self.cell[0] + down, self.cell[1] + right
        crate = (cell[0] + down, cell[1] + right) if cell == self.crate else self.crate
        if "#" not in (self.ROWS[cell[0]][cell[1]], self.ROWS[crate[0]][crate[1]]):
            self.cell, self.crate = cell, crate
        is_on_target = self.ROWS[self.crate[0]][self.crate[1]] == "T"
        observation = np.array([*self.cell, *self.crate], np.float32)
        return observation, float(is_on_target), is_on_target, False, {"is_success": is_on_target}
