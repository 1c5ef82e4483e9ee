"""Sparse tasks as users write them, with many types of observations and actions."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

LEVER_MAP = [
    "###############",
    "#S....#.......#",
    "#.###.#.#####.#",
    "#...#...#...#.#",
    "###.#####.#.#.#",
    "#...#.....#...#",
    "#.###G#########",
    "#.#...........#",
    "#.#.###.#####.#",
    "#L#...#.#T....#",
    "###############",
]
MOVES = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])


def find_tile(character):
    return next((row, line.index(character)) for row, line in enumerate(LEVER_MAP) if character in line)


class LeverMaze(gym.Env):
    """A lever (L) opens a gate (G) before a treasure (T). Nothing else gives a reward.

    `slippery` replaces a fifth of the moves, `noisy` adds sensors of pure noise, and `traps` adds a fifth action that
    breaks the agent's legs for good without ending the episode.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}

    def __init__(self, view="vector", actions="discrete", noisy=False, slippery=False, traps=False, render_mode=None):
        self.view, self.actions, self.noisy, self.slippery, self.traps = view, actions, noisy, slippery, traps
        self.render_mode = render_mode
        self.action_space = {
            "discrete": spaces.Discrete(4 + traps),
            "offset": spaces.Discrete(4, start=-2),
            "multi_discrete": spaces.MultiDiscrete([2, 2]),
            "multi_binary": spaces.MultiBinary(2),
            "box": spaces.Box(-1, 1, (2,)),
        }[actions]
        height, width = len(LEVER_MAP), len(LEVER_MAP[0])
        self.observation_space = {
            "vector": spaces.Box(-np.inf, np.inf, (4 + 4 * noisy,)),
            "discrete": spaces.Discrete(4 * height * width),
            "multi_discrete": spaces.MultiDiscrete([height, width, 2, 2] + [5] * noisy),
            "multi_binary": spaces.MultiBinary(height + width + 2),
            "tuple": spaces.Tuple([spaces.Discrete(height), spaces.Discrete(width), spaces.MultiBinary(2)]),
            "dict": spaces.Dict(position=spaces.Box(0, 1, (2,)), flags=spaces.MultiBinary(2), name=spaces.Text(9)),
            "grid": spaces.Box(0, 5, (height, width), np.int8),
            "image": spaces.Box(0, 255, (4 * height, 4 * width, 3), np.uint8),
            "padded_image": spaces.Box(0, 255, (height + 30, width + 30), np.uint8),
            "float_image": spaces.Box(0, 1, (3, 2 * height, 2 * width), np.float16),
        }[view]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.is_open, self.is_broken = find_tile("S"), False, False
        return self._get_obs(), {}

    def step(self, action):
        direction = self._decode_action(action)
        if self.slippery and self.np_random.random() < 0.2:
            direction = int(self.np_random.integers(4))
        self.is_broken |= direction == 4
        if not self.is_broken:
            row, column = (self.position + MOVES[direction]).tolist()
            if LEVER_MAP[row][column] != "#" and (LEVER_MAP[row][column] != "G" or self.is_open):
                self.position = row, column
        tile = LEVER_MAP[self.position[0]][self.position[1]]
        self.is_open |= tile == "L"
        return self._get_obs(), float(tile == "T"), tile == "T", False, {"is_success": True} if tile == "T" else {}

    def render(self):
        colors = np.array([(0, 0, 0), (90, 90, 90), (0, 0, 255), (200, 120, 0), (255, 255, 0), (255, 0, 0)], np.uint8)
        return colors[self._draw_grid()].repeat(4, axis=0).repeat(4, axis=1)

    def _decode_action(self, action):
        if self.actions == "box":
            axis = int(abs(action[0]) > abs(action[1]))
            return axis + 2 * int(action[1 - axis] < 0)
        return int(action - self.action_space.start if np.ndim(action) == 0 else 2 * action[0] + action[1])

    def _draw_grid(self):
        codes = {"#": 1, "L": 2, "G": 0 if self.is_open else 3, "T": 4}
        grid = np.array([[codes.get(tile, 0) for tile in line] for line in LEVER_MAP], np.int8)
        grid[self.position] = 5
        return grid

    def _get_obs(self):
        (row, column), flags = self.position, np.array([self.is_open, self.is_broken], np.int8)
        height, width = len(LEVER_MAP), len(LEVER_MAP[0])
        match self.view:
            case "vector":
                noise = self.np_random.normal(size=4 * self.noisy)
                return np.array([row / height, column / width, *flags, *noise], np.float32)
            case "discrete":
                return (row * width + column) * 4 + 2 * self.is_open + self.is_broken
            case "multi_discrete":
                return np.array([row, column, *flags, *self.np_random.integers(5, size=int(self.noisy))])
            case "multi_binary":
                return np.concatenate([np.arange(height) == row, np.arange(width) == column, flags], dtype=np.int8)
            case "tuple":
                return row, column, flags
            case "dict":
                position = np.array([row / height, column / width], np.float32)
                return {"position": position, "flags": flags, "name": "maze"}
            case "grid":
                return self._draw_grid()
            case "padded_image":
                return np.pad(self._draw_grid().astype(np.uint8) * 50, 15)
            case "float_image":
                return (self.render()[::2, ::2].transpose(2, 0, 1) / 255).astype(np.float16)
        image = self.render()
        return (
            np.clip(image + self.np_random.normal(0, 12, image.shape), 0, 255).astype(np.uint8) if self.noisy else image
        )


class LeverRoom(gym.Env):
    """A point mass in two rooms. A lever in the far corner of one opens the gate to the goal in the other.

    `noisy` adds random forces, sensors of pure noise and a drifting sensor. With `traps`, mud stops the mass for good.
    """

    def __init__(self, image=False, noisy=False, traps=False):
        self.image, self.noisy, self.traps = image, noisy, traps
        self.action_space = spaces.Box(-1, 1, (2,))
        vector_space = spaces.Box(-np.inf, np.inf, (5 + 7 * noisy,))
        self.observation_space = spaces.Box(0, 255, (40, 40, 3), np.uint8) if image else vector_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.velocity = self.np_random.uniform([4, 8], [5, 9]), np.zeros(2)
        self.is_open, self.drift = False, 0.0
        return self._get_obs(), {}

    def step(self, action):
        force = np.clip(action, -1, 1) + (self.np_random.normal(0, 0.3, 2) if self.noisy else 0)
        self.drift += self.np_random.normal(0, 0.1) if self.noisy else 0
        x, y = self.position
        is_stuck = self.traps and (y > 9.4 or (3 < x < 5 and 3.5 < y < 5) or (x > 9 and 4 < y < 7))
        self.velocity = (0.8 * self.velocity + 0.06 * force) * (not is_stuck)
        for axis in range(2):
            moved = self.position + self.velocity * (np.arange(2) == axis)
            if self._is_blocked(*moved):
                self.velocity[axis] = 0
            else:
                self.position = moved
        self.is_open |= bool(np.hypot(*self.position - 1) < 0.7)
        success = bool(np.hypot(*self.position - (9, 1)) < 0.7)
        return self._get_obs(), float(success), success, False, {"is_success": success}

    def _is_blocked(self, x, y):
        is_wall = (abs(x - 7) < 0.25 and not (y > 8 and self.is_open)) or (x < 5 and abs(y - 3) < 0.25)
        return is_wall or not (0 < x < 10 and 0 < y < 10)

    def _get_obs(self):
        if self.image:
            image = np.zeros((40, 40, 3), np.uint8)
            image[27:29, : 32 if self.is_open else 40] = image[:20, 11:13] = 120
            row, column = (4 * self.position).astype(int)
            image[max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2] = 255, 60, 0
            return image
        extras = [*self.np_random.normal(size=6), self.drift] if self.noisy else []
        return np.array([*self.position, *self.velocity, self.is_open, *extras], np.float32)


def make_lever_maze(**kwargs):
    return gym.wrappers.TimeLimit(LeverMaze(**kwargs), 200)


def make_lever_room(**kwargs):
    return gym.wrappers.TimeLimit(LeverRoom(**kwargs), 200)


class CombinationLock(gym.Env):
    """One of 4 actions is right at each of 25 steps. A wrong one is never undone, and the step number is observed."""

    action_space, observation_space = spaces.Discrete(4), spaces.Box(0, 25, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.has_failed = 0, False
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.has_failed |= action != self.position**3 % 7 % 4
        self.position += 1
        is_done = self.position == 25
        observation = np.array([self.position, self.has_failed], np.float32)
        return observation, float(is_done and not self.has_failed), is_done, False, {}


class CoinCorridor(gym.Env):
    """Coins at 5, 25 and 45 along a corridor, with no notion of success."""

    action_space, observation_space = spaces.Discrete(2), spaces.MultiDiscrete([50, 4])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.coin_count = 0
        return np.zeros(2, np.int64), {}

    def step(self, action):
        self.position = min(max(self.position + 2 * int(action) - 1, 0), 49)
        has_coin = self.position == 5 + 20 * self.coin_count
        self.coin_count += has_coin
        return np.array([self.position, self.coin_count]), float(has_coin), False, False, {}


class DeepSea(gym.Env):
    """Each step descends a row. Only moving right in every row pays, and moving right has a cost."""

    SIZE = 16
    RIGHT_ACTIONS = np.random.default_rng(0).integers(2, size=(SIZE, SIZE))
    observation_space, action_space = gym.spaces.Box(0, 1, (SIZE + 1, SIZE + 1)), gym.spaces.Discrete(2)

    def observe(self):
        observation = np.zeros(self.observation_space.shape, np.float32)
        observation[self.row, self.column] = 1
        return observation

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row = self.column = 0
        return self.observe(), {}

    def step(self, action):
        is_right = bool(action == self.RIGHT_ACTIONS[self.row, self.column])
        self.row, self.column = self.row + 1, self.column + 1 if is_right else max(0, self.column - 1)
        reward = float(self.column == self.SIZE) - is_right * 0.01 / self.SIZE
        return self.observe(), reward, self.row == self.SIZE, False, {}
