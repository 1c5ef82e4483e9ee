"""The archive for real-valued observations, which has no fixed cells."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from resim_envs.search.actions import ActionSampler
from resim_envs.search.probe import TaskProfile
from resim_envs.search.rollout import Archive, Rollout, grow_array, sample_by_weight, sample_candidates
from resim_envs.search.tree import Node

ROLLOUT_LENGTH = 20
SAVE_PROBABILITY = 0.25
CANDIDATE_LIMIT = 4096
CANDIDATES_PER_START = 256
MAX_VIEW_DIMENSIONS = 4
BIN_COUNTS = (4, 8, 16)
COUNT_EXPONENT = 2.0
SELECTION_COUNT_WEIGHT = 2.0
MAX_CROSSING_STEPS = 200.0
SLOWNESS_EXPONENT = 2.0
IRRELEVANT_WEIGHT = 1e-3
UNFILTERED_FRACTION = 0.1
MIN_RANGE = 1e-6
PRIOR_STEPS = 100  # the weight of the probe's step sizes
MAX_NOISE_RANGE = 12.0  # in step sizes: 6.8 standard deviations to each side
TOP_SCORE_FRACTION = 0.5
MAX_SCORE_SLACK = 0.2
TOP_SCORE_AMPLITUDES = (0.3, 1.0, 2.0)


class ViewArchive(Archive):
    """Stores a random quarter of the states, and selects one from a sparse cell of a random view.

    A view is a grid over a few features, at a random offset. Features that take many steps to cross their range are
    the hard ones to explore, so views prefer them; noise and exogenous features are seldom in one.
    """

    reads_features = True

    def __init__(
        self,
        root: Node,
        features: NDArray[np.float64],
        profile: TaskProfile,
        sampler: ActionSampler,
        rng: np.random.Generator,
        action_repeat: int,
    ) -> None:
        super().__init__(sampler, rng, action_repeat)
        self._profile = profile
        self._first_indices: dict[int, int] = {}
        """The first state at each depth."""
        self._nodes = [root]
        self._features = features[None].astype(np.float32)
        self._low, self._high = self._features[0].copy(), self._features[0].copy()
        self._ranged_count = 0
        self._depths, self._scores, self._counts = np.zeros(1, np.int64), np.zeros(1), np.ones(1)
        self._parents = np.zeros(1, np.intp)
        self._total_changes, self._total_steps = profile.step_sizes * PRIOR_STEPS, PRIOR_STEPS
        self._best_score = 0.0
        self._queue: list[int] = []
        self._queue_has_top_scores = False

    def start_rollout(self, has_guide: bool) -> Rollout:
        if not self._queue:
            self._fill_queue()
        index = self._queue.pop()
        # A selection counts as a state, so that dead ends, which yield none, lose weight too.
        self._counts[index] += SELECTION_COUNT_WEIGHT
        rollout = self.make_random_rollout(self._nodes[index], ROLLOUT_LENGTH, has_guide)
        rollout.cell_index = index
        if self._queue_has_top_scores:
            rollout.mean_hold, rollout.amplitude = 1.0, self.sample_option(TOP_SCORE_AMPLITUDES)
        return rollout

    def visit(self, rollout: Rollout, cell: Any) -> bool:
        return self.rng.random() < SAVE_PROBABILITY or rollout.score > max(rollout.node.score, self._best_score)

    def insert(self, rollout: Rollout, cell: Any) -> None:
        index = len(self._nodes)
        if index == len(self._depths):
            self._map_arrays(lambda array: grow_array(array, index))
        self._nodes.append(rollout.node)
        self._features[index], self._depths[index], self._scores[index] = cell, rollout.depth, rollout.score
        self._counts[index], self._parents[index], rollout.cell_index = 1, rollout.cell_index, index
        self._best_score = max(self._best_score, rollout.score)

    def list_nodes(self) -> list[Node]:
        return self._nodes

    def evict_nodes(self) -> None:
        indices = np.arange(len(self))
        rarities = np.zeros(len(self))
        for _ in range(16):
            cells = self._sample_view(indices)
            rarities += 1 / np.bincount(cells, self._counts[indices])[cells]
        priorities = rarities / self.rng.exponential(size=len(self))
        priorities[[0, int(self._scores[indices].argmax())]] = np.inf
        retained = np.sort(np.argsort(-priorities)[: (len(self) + 1) // 2])
        self._nodes = [self._nodes[index] for index in retained]
        self._map_arrays(lambda array: array[retained])
        self._queue, self._ranged_count, self._first_indices = [], len(retained), {}

    def _map_arrays(self, function: Callable[[Any], Any]) -> None:
        arrays = self._features, self._depths, self._scores, self._counts, self._parents
        self._features, self._depths, self._scores, self._counts, self._parents = map(function, arrays)

    def _fill_queue(self) -> None:
        indices = sample_candidates(len(self), CANDIDATE_LIMIT, self.rng)
        start_count = 1 + len(indices) // CANDIDATES_PER_START
        self._queue_has_top_scores = self._best_score > 0 and self.rng.random() < TOP_SCORE_FRACTION
        if self._queue_has_top_scores:
            scores = self._scores[indices]
            indices = indices[scores >= scores.max() - MAX_SCORE_SLACK * self.rng.random() * abs(scores.max())]
        cells = self._sample_view(indices)
        counts = self._counts[indices]
        if len(self) > CANDIDATE_LIMIT and not self._queue_has_top_scores:
            counts[: CANDIDATE_LIMIT // 2] *= 2 * len(self) / CANDIDATE_LIMIT - 1
        cell_counts = np.bincount(cells, counts)
        occupied_cells = np.flatnonzero(cell_counts)
        weights = (cell_counts[occupied_cells] + 1) ** -COUNT_EXPONENT
        for cell in occupied_cells[sample_by_weight(weights, start_count, self.rng)]:
            cell_indices = indices[cells == cell]
            if self._best_score > 0:
                cell_indices = cell_indices[self._scores[cell_indices] == self._scores[cell_indices].max()]
            costs = self._depths[cell_indices] + self._counts[cell_indices]
            self._queue.append(int(cell_indices[costs.argmin()]))

    def _update_statistics(self) -> None:
        """Add the new states to ranges and step sizes, and correct the profile where actions do affect a feature."""
        profile, new_indices = self._profile, slice(self._ranged_count, len(self))
        new_features, self._ranged_count = self._features[new_indices], len(self)
        np.minimum(self._low, new_features.min(axis=0, initial=np.inf), out=self._low)
        np.maximum(self._high, new_features.max(axis=0, initial=-np.inf), out=self._high)
        parents = self._parents[new_indices]
        self._total_changes += np.abs(new_features - self._features[parents]).sum(axis=0)
        self._total_steps += int((self._depths[new_indices] - self._depths[parents]).sum())
        profile.is_noise &= self._high - self._low <= MAX_NOISE_RANGE * profile.step_sizes
        if profile.is_exogenous.any():
            # All states descend from one RNG state, so an exogenous feature depends on the depth alone.
            depths = enumerate(self._depths[new_indices].tolist(), new_indices.start)
            first_indices = [self._first_indices.setdefault(depth, index) for index, depth in depths]
            profile.is_exogenous &= (new_features == self._features[first_indices]).all(axis=0)

    def _sample_view(self, indices: NDArray[np.intp]) -> NDArray[np.intp]:
        """Return the cell of each state at `indices` in a new view."""
        self._update_statistics()
        ranges = self._high - self._low
        crossing_steps = ranges / np.maximum(
            self._total_changes / self._total_steps, ranges / MAX_CROSSING_STEPS + MIN_RANGE
        )
        weights = crossing_steps**SLOWNESS_EXPONENT * (ranges > MIN_RANGE)
        if self.rng.random() >= UNFILTERED_FRACTION:
            weights[~self._profile.is_relevant] *= IRRELEVANT_WEIGHT
        dimension_count = 1 + int(self.rng.random() * MAX_VIEW_DIMENSIONS)
        bin_count = self.sample_option(BIN_COUNTS)
        cells = np.zeros(len(indices), np.intp)
        for _ in range(dimension_count):
            if not weights.any():
                break
            dimension = sample_by_weight(weights, 1, self.rng)[0]
            positions = (self._features[indices, dimension] - self._low[dimension]) * (bin_count / ranges[dimension])
            cells = cells * (bin_count + 1) + (positions + self.rng.random() * 0.999).astype(np.intp)
            weights[dimension] = 0
        return cells
