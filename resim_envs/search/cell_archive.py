"""The archive for fixed cells: those of images, and those of a `cell_fn`."""

from __future__ import annotations

from typing import Any

import numpy as np

from resim_envs.search.actions import ActionSampler
from resim_envs.search.rollout import Archive, Rollout, grow_array, sample_by_weight, sample_candidates
from resim_envs.search.tree import Node

IDLE_LIMITS = (10, 30, 100)
CANDIDATE_LIMIT = 512
CANDIDATES_PER_START = 128
TOP_SCORE_FRACTION = 0.5
MIN_DEPTH_GAIN = 0.05


class CellArchive(Archive):
    """Stores one state for each cell: that with the highest score, then the shortest trajectory.

    A cell is selected with weight 1 / (visits + 1).
    """

    def __init__(
        self, root: Node, key: Any, sampler: ActionSampler, rng: np.random.Generator, action_repeat: int
    ) -> None:
        super().__init__(sampler, rng, action_repeat)
        self.indices = {key: 0}
        self.nodes = [root]
        self.weights, self._scores = np.ones(1), np.zeros(1)
        self._best_score = 0.0
        self._queue: list[int] = []

    def start_rollout(self, has_guide: bool) -> Rollout:
        index = self.select_cell()
        self._count_visit(index)
        idle_limit = self.sample_option(IDLE_LIMITS)
        rollout = self.make_random_rollout(self.nodes[index], idle_limit, has_guide)
        rollout.mean_hold = (
            self.sample_option([1.0, *self.mean_holds]) if idle_limit == IDLE_LIMITS[0] else rollout.mean_hold
        )
        rollout.cell_index, rollout.idle_limit = index, idle_limit
        return rollout

    def select_cell(self) -> int:
        """Return the index of a cell, by weight. Where scores differ, half of the selections are among the highest."""
        if not self._queue:
            indices = sample_candidates(len(self.nodes), CANDIDATE_LIMIT, self.rng)
            start_count = 1 + len(indices) // CANDIDATES_PER_START
            weights = self.weights[indices]
            if len(self.nodes) > CANDIDATE_LIMIT:
                weights[: CANDIDATE_LIMIT // 2] *= 2 * len(self.nodes) / CANDIDATE_LIMIT - 1
            if self._best_score > 0 and self.rng.random() < TOP_SCORE_FRACTION:
                scores = self._scores[indices]
                weights *= scores == scores.max()
            self._queue = indices[sample_by_weight(weights, start_count, self.rng)].tolist()
        return self._queue.pop()

    def visit(self, rollout: Rollout, cell: Any) -> bool:
        index = self.indices.get(cell)
        self.idle_steps += 1
        if index is None:
            return True
        if index != rollout.cell_index:
            self._count_visit(index)
            rollout.cell_index = index
        return self.should_replace(index, rollout)

    def should_replace(self, index: int, rollout: Rollout) -> bool:
        """Return whether the rollout's state is better than that of the cell at `index`."""
        node = self.nodes[index]
        if rollout.score != node.score:
            return rollout.score > node.score
        return rollout.depth < node.depth * (1 - MIN_DEPTH_GAIN)

    def insert(self, rollout: Rollout, cell: Any) -> None:
        index = rollout.cell_index = self.indices.setdefault(cell, len(self.nodes))
        if index == len(self.nodes):
            self.nodes.append(rollout.node)
            self.weights, self._scores = grow_array(self.weights, index), grow_array(self._scores, index)
        elif not self.should_replace(index, rollout):  # another sub-environment entered the cell in the same step
            return
        elif rollout.score <= max(self.nodes[index].score, 0):
            self.nodes[index] = rollout.node
            return
        self.nodes[index], self.weights[index], self._scores[index] = rollout.node, 1.0, rollout.score
        self._best_score = max(self._best_score, rollout.score)
        self.idle_steps = 0
        rollout.remaining_steps = max(rollout.remaining_steps, rollout.idle_limit)

    def list_nodes(self) -> list[Node]:
        return self.nodes

    def evict_nodes(self) -> None:
        self.retain_cells(self.list_retained_cells())

    def list_retained_cells(self) -> list[int]:
        """Return the root's cell, the best-scoring one, and the half with the highest weights."""
        priorities = self.weights[: len(self)].copy()
        priorities[[0, int(self._scores[: len(self)].argmax())]] = np.inf
        return sorted(np.argsort(-priorities, kind="stable")[: (len(self) + 1) // 2].tolist())

    def retain_cells(self, retained: list[int]) -> None:
        """Drop all cells but those at the increasing indices `retained`."""
        keys = list(self.indices)
        self.indices = {keys[old_index]: index for index, old_index in enumerate(retained)}
        self.nodes = [self.nodes[index] for index in retained]
        self.weights, self._scores, self._queue = self.weights[retained], self._scores[retained], []

    def _count_visit(self, index: int) -> None:
        self.weights[index] = 1 / (1 / self.weights[index] + 1)
