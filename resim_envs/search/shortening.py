"""Shorter trajectories to a goal that the search has reached."""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from resim_envs.search.actions import ActionSampler
from resim_envs.search.rollout import Explorer, Rollout
from resim_envs.search.symbol_archive import AMBIGUOUS, SymbolArchive, SymbolCell
from resim_envs.search.tree import Node
from resim_envs.state.trajectory import list_arrays

MIN_PLAN_GAIN = 0.15
PLAN_BUDGET = 3  # steps for each step of the trajectory
GOAL = -1

TRACKING_BUDGET = 25  # steps for each step of the trajectory
TRACKING_LENGTH = 8
ROLLOUTS_PER_SELECTION = 8
LOOKAHEAD = 24
PERSISTENCE_EXPONENT = 3
MAX_RELATIVE_DISTANCE = 0.5
# Costs are in steps.
SQUARED_DISTANCE_COST = 0.6
DEPTH_COST = 0.5
SELECTION_COST = 2.0
MAX_COST_INCREASE = 8.0
IMITATION_FRACTION = 0.25
IMITATION_AMPLITUDES = (0.0, 0.3)
CONTINUATION_FRACTION = 0.3


def select_cloning_steps(observations: Any, step_count: int | None = None) -> NDArray[np.intp]:
    """Return the increasing indices of the steps worth cloning: for each observation, the last step taken from it.

    An earlier step from an equal observation began a loop. `observations` is an episode's batch, of which the first
    `step_count` have an action: by default all but the last, as in a `Trajectory`.
    """
    arrays = [array for array in list_arrays(observations) if array.dtype != object]
    steps = range(len(arrays[0]) - 1 if step_count is None else step_count)
    last_steps = {b"".join([array[step].tobytes() for array in arrays]): step for step in steps}
    return np.array(sorted(last_steps.values()), np.intp)


class Shortener(Explorer):
    """An explorer that looks for a shorter way to the goal, for at most `remaining_steps` steps."""

    remaining_steps: int
    is_parallel: bool
    """Whether several sub-environments can work on it at once."""


class GraphShortener(Shortener):
    """Plans the shortest path through the cells of a `SymbolArchive`, and executes it to check it.

    Different states may have equal observations. A cell that is known to be ambiguous is entered only as the original
    trajectory entered it. When the execution deviates, the last cell that was trusted becomes ambiguous too.
    """

    is_parallel = False

    def __init__(self, root: Node, keys: list[int], actions: NDArray[Any], archive: SymbolArchive) -> None:
        super().__init__(archive.sampler, archive.rng, 1)
        self._keys = list(archive.indices)
        self._successors = [vertex.successors.copy() for vertex in archive.vertices]
        self._ambiguous = {index for index, successors in enumerate(self._successors) if AMBIGUOUS in successors}
        steps = []
        for key, action in zip(keys, actions, strict=True):
            if (index := archive.indices.get(key)) is None:  # evicted
                index = len(self._keys)
                self._keys.append(key)
                self._successors.append([])
            steps.append((index, self.sampler.to_index(action)))
        self._steps = [
            (index, action) for index, action in steps[:-1] if self._successors[index][action : action + 1] != [index]
        ] + steps[-1:]
        self._nodes, self._plan = [root], self._find_plan()
        self._max_length = len(actions) - 1
        is_worthwhile = len(self._plan) <= (1 - MIN_PLAN_GAIN) * len(actions)
        self.remaining_steps = PLAN_BUDGET * len(actions) if is_worthwhile else 0

    def start_rollout(self, has_guide: bool) -> Rollout:
        return Rollout(self._nodes[-1], len(self._plan))

    def choose_action(self, rollout: Rollout, guide_output: Any) -> Any:
        return self.sampler.to_action(self._plan[rollout.depth][1])

    def visit(self, rollout: Rollout, cell: SymbolCell) -> bool:
        if rollout.depth < len(self._plan) and cell.key == self._keys[self._plan[rollout.depth][0]]:
            return True
        rollout.remaining_steps = 0
        trusted_cells = [index for index, _ in self._plan[: rollout.depth] if index not in self._ambiguous]
        self._ambiguous.update(trusted_cells[-1:])
        old_plan, self._plan = self._plan, self._find_plan()
        shared_count = next(
            (i for i, pair in enumerate(zip(old_plan, self._plan, strict=False)) if pair[0] != pair[1]), len(old_plan)
        )
        del self._nodes[min(shared_count + 1, len(self._plan)) :]
        if not trusted_cells or len(self._plan) > self._max_length:
            self.remaining_steps = 0
        return False

    def insert(self, rollout: Rollout, cell: SymbolCell) -> None:
        self._nodes.append(rollout.node)

    def list_nodes(self) -> list[Node]:
        return self._nodes

    def _find_plan(self) -> list[tuple[int, int]]:
        """Return the (cell, action index) pairs of a shortest path, by breadth-first search."""
        # A vertex is a trusted cell, `GOAL`, or a step of the trajectory in an ambiguous cell, as -2 - step.
        vertices = [-2 - step if index in self._ambiguous else index for step, (index, _) in enumerate(self._steps)]
        trajectory_edges: dict[int, list[tuple[int, int]]] = {}
        for vertex, next_vertex, (_, action) in zip(vertices, [*vertices[1:], GOAL], self._steps, strict=True):
            trajectory_edges.setdefault(vertex, []).append((action, next_vertex))
        parents: dict[int, Any] = {vertices[0]: None}
        queue = deque(vertices[:1])
        while GOAL not in parents:
            vertex = queue.popleft()
            edges = enumerate(self._successors[vertex] if vertex >= 0 else ())
            trusted_edges = [(action, index) for action, index in edges if index >= 0 and index not in self._ambiguous]
            for action, next_vertex in [*trajectory_edges.get(vertex, ()), *trusted_edges]:
                if next_vertex not in parents:
                    parents[next_vertex] = vertex, action
                    queue.append(next_vertex)
        plan, vertex = [], GOAL
        while parents[vertex] is not None:
            vertex, action = parents[vertex]
            plan.append((vertex if vertex >= 0 else self._steps[-2 - vertex][0], action))
        return plan[::-1]


class TrackingShortener(Shortener):
    """A weighted A* search from the root, whose estimate of the steps to the goal comes from the known trajectory.

    The estimate is the least, over the trajectory's next `LOOKAHEAD` steps, of the steps that remain from there plus a
    cost for the distance to there. Later steps are not considered, because they may be near but behind a wall.
    """

    is_parallel = reads_features = True

    def __init__(
        self,
        root: Node,
        features: NDArray[np.float64],
        actions: NDArray[Any],
        scales: NDArray[np.float64],
        sampler: ActionSampler,
        rng: np.random.Generator,
        action_repeat: int,
    ) -> None:
        super().__init__(sampler, rng, action_repeat)
        self._scales, self._points, self._actions = scales, features * scales, actions
        self._steps_to_goal = np.arange(len(features))[::-1]
        self._starts: dict[int, tuple[Node, Any]] = {0: (root, None)}
        """For each step of the trajectory, the best state that matches it and the action that led there."""
        self._costs = np.full(len(features), np.inf)
        self._costs[0] = len(actions)
        self._penalties = np.zeros(len(features))
        self._queue: list[tuple[int, Node, Any]] = []
        self.remaining_steps = TRACKING_BUDGET * len(actions)

    def start_rollout(self, has_guide: bool) -> Rollout:
        if not self._queue:
            index = int((self._costs + self._penalties).argmin())
            self._penalties[index] += SELECTION_COST
            self._queue = [(index, *self._starts[index])] * ROLLOUTS_PER_SELECTION
        index, node, last_action = self._queue.pop()
        rollout = Rollout(node, TRACKING_LENGTH, mean_hold=self.sample_option(self.mean_holds))
        rollout.start_index = rollout.cell_index = index
        if self.rng.random() < IMITATION_FRACTION:
            rollout.mean_hold, rollout.amplitude = 0, self.sample_option(IMITATION_AMPLITUDES)
        elif self.rng.random() < CONTINUATION_FRACTION:
            rollout.action = last_action
        return rollout

    def choose_action(self, rollout: Rollout, guide_output: Any) -> Any:
        if rollout.mean_hold:
            return super().choose_action(rollout, None)
        action = self._actions[min(rollout.cell_index, len(self._actions) - 1)]
        return self.sampler.sample(self.rng, rollout.amplitude, action) if self.sampler.is_continuous else action

    def visit(self, rollout: Rollout, cell: NDArray[np.float64]) -> bool:
        window = slice(max(0, rollout.start_index - LOOKAHEAD // 2), rollout.start_index + LOOKAHEAD + 1)
        offsets = self._points[window] - cell * self._scales
        squared_distances = np.einsum("ij,ij->i", offsets, offsets)
        estimates = SQUARED_DISTANCE_COST * squared_distances + self._steps_to_goal[window]
        # Distances between images saturate: a state that is about equally far from all steps matches none.
        distances = np.sqrt(squared_distances)
        estimates += LOOKAHEAD * (distances > MAX_RELATIVE_DISTANCE * distances.sum() / len(distances))
        position = int(estimates.argmin())
        index = rollout.cell_index = window.start + position
        cost = DEPTH_COST * rollout.depth + estimates[position]
        if cost < self._costs[index] and rollout.depth < len(self._actions) - 1:
            self._costs[index] = cost
            return True
        if cost > self._costs[rollout.start_index] + MAX_COST_INCREASE and len(rollout.rows) > 2:
            rollout.remaining_steps = 0
        return False

    def insert(self, rollout: Rollout, cell: Any) -> None:
        self._starts[rollout.cell_index] = rollout.node, rollout.action

    def list_nodes(self) -> list[Node]:
        return [node for node, _ in self._starts.values()]


def compute_distance_scales(
    features: NDArray[np.float64], is_pixel: NDArray[np.bool_], is_relevant: NDArray[np.bool_]
) -> NDArray[np.float64]:
    """Return a factor for each feature of a trajectory, so that its mean step has length 1.

    A feature counts the more the longer it changes in one direction. So positions outweigh velocities, and a faster
    state on the same path is near it. Pixels share one factor.
    """
    steps, lag = np.diff(features, axis=0), min(LOOKAHEAD, len(features) - 1)
    step_sizes = np.maximum(np.abs(steps).mean(axis=0), 1e-9)
    persistences = np.abs(features[lag:] - features[:-lag]).mean(axis=0) / (lag * step_sizes)
    scales = is_relevant * (step_sizes > 1e-9) * persistences**PERSISTENCE_EXPONENT / step_sizes
    scales[is_pixel] = 1 / max(np.linalg.norm(steps[:, is_pixel], axis=1).mean(), 1e-9)
    return scales / max(np.linalg.norm(steps * scales, axis=1).mean(), 1e-9)
