"""A rollout from a saved state, and the interface of whatever directs it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from resim_envs.search.actions import ActionSampler
from resim_envs.search.tree import Node

MAX_UNAIDED_STEPS = 2000
MEAN_HOLDS = (3, 10, 30)  # simulator steps
FULL_AMPLITUDE = 2.0
GUIDED_FRACTION = 0.5


@dataclass(slots=True, eq=False)
class Rollout:
    """The steps of one sub-environment since a restore."""

    node: Node
    """The last state that was saved."""
    remaining_steps: int
    random_steps: float = np.inf
    """The steps that remain before the guide takes over."""
    is_unaided: bool = False
    """Whether the guide alone acts, from the reset and within the time limit."""
    mean_hold: float = 1.0
    amplitude: float = FULL_AMPLITUDE
    action: Any = None
    cell_index: int = 0
    start_index: int = 0
    """The `cell_index` at the restore."""
    idle_limit: int = 0
    """The value to which a new cell sets `remaining_steps`."""
    rows: list[bytes] = field(default_factory=list)
    """The steps since `node`."""
    depth: int = field(init=False)
    total_reward: float = field(init=False)
    score: float = field(init=False)
    lives: int = field(init=False)

    def __post_init__(self) -> None:
        node = self.node
        self.depth, self.total_reward, self.score, self.lives = node.depth, node.total_reward, node.score, node.lives

    def make_node(self, data: bytes, record: Any) -> Node:
        """Return the current state as a child of `node`. `data` contains `rows`."""
        return Node(self.node, data, record, self.depth, self.total_reward, self.score, self.lives)


class Explorer:
    """Chooses where rollouts begin, their actions, and which of their states are saved.

    A `cell` is what the task's cell encoder returned for the rollout's current observation. By default, actions are
    random and repeated for a random number of steps.
    """

    reads_features = False
    """Whether its cells are rows of features instead, whatever the task's cells are."""

    def __init__(self, sampler: ActionSampler, rng: np.random.Generator, action_repeat: int) -> None:
        self.sampler, self.rng = sampler, rng
        self.mean_holds = [max(1.0, step_count / action_repeat) for step_count in MEAN_HOLDS]

    def start_rollout(self, has_guide: bool) -> Rollout:
        """Select a saved state, and return a rollout from it."""
        raise NotImplementedError

    def choose_action(self, rollout: Rollout, guide_output: Any) -> Any:
        """Return the next action. `guide_output` is None unless the rollout's `random_steps` are used up."""
        if guide_output is not None:
            return self.sampler.follow_guide(guide_output, self.rng)
        if rollout.action is None or self.rng.random() * rollout.mean_hold < 1:
            return self.sampler.sample(self.rng, rollout.amplitude)
        return rollout.action

    def visit(self, rollout: Rollout, cell: Any) -> bool:
        """Register a step that did not end the episode, and return whether to save its state."""
        raise NotImplementedError

    def insert(self, rollout: Rollout, cell: Any) -> None:
        """Store `rollout.node`, the state that `visit` asked for."""
        raise NotImplementedError

    def list_nodes(self) -> list[Node]:
        """Return the stored states."""
        raise NotImplementedError

    def sample_option(self, options: Any) -> Any:
        """Return one of `options`, uniformly."""
        return options[int(self.rng.random() * len(options))]


class Archive(Explorer):
    """An explorer that seeks new states. Its length is the number of states that it can select."""

    idle_steps = 0
    """The steps since the last new cell."""

    def __len__(self) -> int:
        return len(self.list_nodes())

    def start_unaided_rollout(self, root: Node) -> Rollout:
        """Return the rollout in which the guide alone acts."""
        return Rollout(root, MAX_UNAIDED_STEPS, random_steps=0, is_unaided=True)

    def evict_nodes(self) -> None:
        """Drop about half of the stored states, the most explored ones."""
        raise NotImplementedError

    def make_random_rollout(self, node: Node, length: int, has_guide: bool) -> Rollout:
        """Return a rollout of repeated random actions. With a guide, some continue with it after a few steps."""
        rollout = Rollout(node, length, mean_hold=self.sample_option(self.mean_holds))
        if has_guide and self.rng.random() < GUIDED_FRACTION:
            rollout.random_steps = int(self.rng.random() * (rollout.mean_hold + 1))
            rollout.remaining_steps *= 2
        return rollout


def sample_candidates(count: int, limit: int, rng: np.random.Generator) -> NDArray[np.intp]:
    """Return `range(count)`, or if that exceeds `limit`, its newest `limit / 2` indices and as many random older ones.

    Selecting among candidates keeps the cost of a selection independent of the archive's size.
    """
    if count <= limit:
        return np.arange(count)
    older_count = count - limit // 2
    return np.concatenate([(rng.random(limit // 2) * older_count).astype(np.intp), np.arange(older_count, count)])


def sample_by_weight(weights: NDArray[Any], count: int, rng: np.random.Generator) -> NDArray[np.intp]:
    """Return `count` indices, with replacement and with probabilities proportional to `weights`."""
    totals = weights.cumsum()
    return totals[:-1].searchsorted(rng.random(count) * totals[-1], "right")


def grow_array(array: NDArray[Any], index: int) -> NDArray[Any]:
    """Return `array` if it has a row `index`, and otherwise a copy of twice its length."""
    return array if index < len(array) else np.concatenate([array, np.zeros_like(array)])
