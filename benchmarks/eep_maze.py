"""Does the learned distance rank pairs of states by their true path length better than pixel distance does?

    python benchmarks/eep_maze.py [--seeds 1 2 3]

Each seed samples a maze, trains the effort model on random actions from pixels, lets the schedule select the subgoals
that anchor the distance, and compares both distances with the shortest paths of all pairs of cells, and of near ones.
The walker is a sprite, as in a game, or a wide glow, which makes pixel distance a measure of the straight line.
"""

from itertools import product
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro
from result_files import RESULTS, Results
from scipy.sparse.csgraph import shortest_path
from scipy.spatial.distance import cdist
from scipy.stats import spearmanr

from resim_envs.subgoals import EffortDistance, PelletVectorEnv, Subgoals, SubgoalSettings

SIDE, CELL = 11, 4
MOVES = np.array([(-1, 0), (1, 0), (0, -1), (0, 1)])
NUM_ENVS = 8
ANCHORS = 10
NEAR = 10


def make_rooms(rng: np.random.Generator) -> np.ndarray:
    """Return the free cells of four rooms, with a door at a random position in each inner wall."""
    free, middle = np.zeros((SIDE, SIDE), bool), SIDE // 2
    free[1:-1, 1:-1] = True
    free[middle] = free[:, middle] = False
    doors = rng.integers(1, middle, (2, 2)) + np.array([0, middle])
    free[middle, doors[0]] = free[doors[1], middle] = True
    return free


def make_winding_maze(rng: np.random.Generator) -> np.ndarray:
    """Return the free cells of a maze without loops, generated depth first."""
    free = np.zeros((SIDE, SIDE), bool)
    free[1, 1], path = True, [np.array([1, 1])]
    while path:
        candidates = [(move, path[-1] + 2 * move) for move in rng.permutation(MOVES)]
        candidates = [
            (move, target)
            for move, target in candidates
            if target.min() > 0 and target.max() < SIDE and not free[tuple(target)]
        ]
        if not candidates:
            path.pop()
            continue
        move, target = candidates[0]
        free[tuple(target)] = free[tuple(target - move)] = True
        path.append(target)
    return free


class Maze(gym.Env[np.ndarray, int]):
    """A walker that starts in a random cell."""

    def __init__(self, free: np.ndarray, walker: str) -> None:
        cells = np.argwhere(free)
        indices = {tuple(cell): index for index, cell in enumerate(cells)}
        self.successors = np.array([[indices.get(tuple(c + m), i) for m in MOVES] for i, c in enumerate(cells)])
        pixels = np.indices((SIDE * CELL, SIDE * CELL)).transpose(1, 2, 0)
        offsets = np.abs(pixels - ((cells + 0.5) * CELL - 0.5)[:, None, None]) / CELL
        light = offsets.max(3) < 0.75 if walker == "sprite" else np.exp(-np.square(offsets).sum(3) / 2)
        walls = np.kron(~free, np.full((CELL, CELL), 60))
        self.images = (walls + 195 * light).astype(np.uint8)
        self.observation_space = gym.spaces.Box(0, 255, walls.shape, np.uint8)
        self.action_space = gym.spaces.Discrete(len(MOVES))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._cell = self.np_random.integers(len(self.images))
        return self.images[self._cell], {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._cell = self.successors[self._cell, action]
        return self.images[self._cell], 0.0, False, False, {}

    def compute_path_lengths(self) -> np.ndarray:
        """Return the true distance between all cells."""
        links = np.zeros((len(self.images),) * 2)
        np.put_along_axis(links, self.successors, 1, axis=1)
        return shortest_path(links, unweighted=True)


def measure_correlations(layout: str, walker: str, seed: int, steps: int) -> dict[str, float]:
    """Return Spearman's correlation with the path length, for the learned, the untrained and the pixel distance."""
    rng = np.random.default_rng(seed)
    free = {"rooms": make_rooms, "winding": make_winding_maze}[layout](rng)
    maze = Maze(free, walker)
    settings = SubgoalSettings(
        effort_steps=steps,
        effort_train_frequency=40,
        effort_batch_size=64,
        effort_learning_rate=1e-3,
        effort_target_updates=10,
        schedule_period=1000,
        schedule_growth=1,
        ending_margin=0,
    )
    subgoals, untrained = (Subgoals(maze.observation_space, maze.action_space, NUM_ENVS, settings, seed) for _ in "ab")
    walkers = gym.vector.SyncVectorEnv([lambda: gym.wrappers.TimeLimit(Maze(free, walker), 300)] * NUM_ENVS)
    envs = PelletVectorEnv(walkers, subgoals)
    envs.reset(seed=seed)
    while len(subgoals) < ANCHORS:
        envs.step(rng.integers(len(MOVES), size=NUM_ENVS))

    anchors, flat = np.stack(subgoals.partitions.frames), maze.images.reshape(len(maze.images), -1)
    distances = {
        "learned": EffortDistance(subgoals.model, anchors, maze.images)(maze.images),
        "untrained": EffortDistance(untrained.model, anchors, maze.images)(maze.images),
        "pixels": cdist(flat, flat),
    }
    path_lengths = np.triu(maze.compute_path_lengths())
    return {
        name + suffix: round(float(spearmanr(values[pairs], path_lengths[pairs])[0]), 3)
        for suffix, pairs in (("", path_lengths > 0), ("_near", (path_lengths > 0) & (path_lengths <= NEAR)))
        for name, values in distances.items()
    }


def main(seeds: tuple[int, ...] = (1, 2, 3), steps: int = 60_000, out: Path = RESULTS / "eep-maze.csv") -> None:
    """Measure the seeds that `out` lacks."""
    torch.set_num_threads(1)
    results = Results(out)
    for layout, walker, seed in product(("rooms", "winding"), ("sprite", "glow"), seeds):
        results.fill({"layout": layout, "walker": walker, "seed": seed, "steps": steps}, measure_correlations)


if __name__ == "__main__":
    tyro.cli(main)
