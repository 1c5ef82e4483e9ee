"""The archive for observations that repeat exactly, with few actions: a best-first search of a graph."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from resim_envs.search.actions import ActionSampler, sample_index
from resim_envs.search.cell_archive import CellArchive
from resim_envs.search.rollout import Rollout
from resim_envs.search.tree import Node

ATOM_BITS = 14
IDLE_LIMITS = (2, 2, 4, 8, 24)
UNAIDED_IDLE_LIMIT = 30
TRY_EXPONENT = 3.0
WEIGHT_EXPONENT = 2.0
EFFECT_PRIOR = 0.5
GUIDE_FLOOR = 0.05
MOMENTUM = 0.5
UNKNOWN, AMBIGUOUS = -1, -2


class SymbolCell(NamedTuple):
    """An observation as `SymbolArchive` sees it."""

    key: int
    atoms: NDArray[np.uint16]
    """A hash of each (position, symbol) pair."""


class EffectModel:
    """Estimates, across layouts, how likely each action is to change an observation.

    The estimate is the highest rate of change among the observation's atoms, and an atom begins at 1. So an action is
    tried wherever it once had an effect, and next to every symbol with which it was not yet tried.
    """

    def __init__(self, action_count: int) -> None:
        self._tries = np.full((action_count, 2**ATOM_BITS), EFFECT_PRIOR, np.float32)
        self._rates = np.ones((action_count, 2**ATOM_BITS), np.float32)
        self._pending: list[tuple[NDArray[np.uint16], int, bool]] = []

    def record_effect(self, atoms: NDArray[np.uint16], action_index: int, has_changed: bool) -> None:
        """Register the first try of an action in a cell."""
        self._pending.append((atoms, action_index, has_changed))
        if len(self._pending) >= 8:
            atom_rows, action_indices, changes = map(np.array, zip(*self._pending, strict=True))
            indices = atom_rows + (action_indices << ATOM_BITS)[:, None]
            tries, rates = self._tries.take(indices) + 1, self._rates.take(indices)
            self._tries.put(indices, tries)
            self._rates.put(indices, rates + (changes[:, None] - rates) / tries)
            self._pending = []

    def predict_effects(self, atoms: NDArray[np.uint16]) -> list[float]:
        """Return an estimate for each action."""
        return self._rates.take(atoms, axis=1).max(axis=1).tolist()


@dataclass(slots=True, eq=False)
class Vertex:
    """What is known about one cell. The lists have an entry for each action."""

    atoms: NDArray[np.uint16]
    novelty: float
    priors: list[float]
    decays: list[float]
    tries: list[int]
    successors: list[int]
    """The cell that the action led to, `UNKNOWN`, or `AMBIGUOUS` if it led to several."""
    has_guide_priors: bool = False


class SymbolArchive(CellArchive):
    """Prefers actions that were seldom tried in a cell and are likely to have an effect, and cells that have them."""

    def __init__(
        self, root: Node, cell: SymbolCell, effects: EffectModel, sampler: ActionSampler, rng: np.random.Generator
    ) -> None:
        super().__init__(root, cell.key, sampler, rng, 1)
        self._effects = effects
        self._atom_counts = np.zeros(2**ATOM_BITS, np.int32)
        self.vertices = [self._make_vertex(cell.atoms)]

    def start_rollout(self, has_guide: bool) -> Rollout:
        index, idle_limit = self.select_cell(), self.sample_option(IDLE_LIMITS)
        random_steps = 0 if has_guide else np.inf
        return Rollout(self.nodes[index], idle_limit, random_steps, cell_index=index, idle_limit=idle_limit)

    def start_unaided_rollout(self, root: Node) -> Rollout:
        return Rollout(root, UNAIDED_IDLE_LIMIT, 0, is_unaided=True, idle_limit=UNAIDED_IDLE_LIMIT)

    def choose_action(self, rollout: Rollout, guide_output: Any) -> Any:
        vertex = self.vertices[rollout.cell_index]
        if guide_output is not None and not vertex.has_guide_priors:
            pairs = zip(self.sampler.to_probabilities(guide_output), vertex.priors, strict=True)
            vertex.priors = [probability + GUIDE_FLOOR * effect for probability, effect in pairs]
            vertex.has_guide_priors = True
        weights = [prior * decay for prior, decay in zip(vertex.priors, vertex.decays, strict=True)]
        if rollout.is_unaided and guide_output is not None:
            action_index = sample_index(self.sampler.to_probabilities(guide_output), self.rng)
        elif rollout.idle_limit == IDLE_LIMITS[-1] and rollout.action is not None and self.rng.random() < MOMENTUM:
            # Repeating an action crosses regions in which all observations are alike.
            action_index = self.sampler.to_index(rollout.action)
        else:
            action_index = sample_index(weights, self.rng)
        vertex.tries[action_index] += 1
        decay = vertex.decays[action_index] = (1 + vertex.tries[action_index]) ** -TRY_EXPONENT
        weights[action_index] = vertex.priors[action_index] * decay
        self.weights[rollout.cell_index] = vertex.novelty * sum(weights) ** WEIGHT_EXPONENT
        return self.sampler.to_action(action_index)

    def visit(self, rollout: Rollout, cell: SymbolCell) -> bool:
        index = self.indices.get(cell.key)
        self.idle_steps += 1
        if index is None:
            return True
        self._add_edge(rollout.cell_index, rollout.action, index)
        rollout.cell_index = index
        return self.should_replace(index, rollout)

    def insert(self, rollout: Rollout, cell: SymbolCell) -> None:
        previous_index = rollout.cell_index
        super().insert(rollout, cell.key)
        if rollout.cell_index == len(self.vertices):
            self.vertices.append(vertex := self._make_vertex(cell.atoms))
            self.weights[rollout.cell_index] = vertex.novelty * sum(vertex.priors) ** WEIGHT_EXPONENT
        if previous_index != rollout.cell_index:
            self._add_edge(previous_index, rollout.action, rollout.cell_index)

    def retain_cells(self, retained: list[int]) -> None:
        super().retain_cells(retained)
        new_indices = {AMBIGUOUS: AMBIGUOUS} | {old_index: index for index, old_index in enumerate(retained)}
        self.vertices = [self.vertices[index] for index in retained]
        for vertex in self.vertices:
            vertex.successors = [new_indices.get(index, UNKNOWN) for index in vertex.successors]

    def _make_vertex(self, atoms: NDArray[np.uint16]) -> Vertex:
        counts = self._atom_counts.take(atoms) + 1
        self._atom_counts.put(atoms, counts)
        action_count = self.sampler.action_count
        priors = self._effects.predict_effects(atoms)
        novelty = 1 / int(counts.min())
        return Vertex(atoms, novelty, priors, [1.0] * action_count, [0] * action_count, [UNKNOWN] * action_count)

    def _add_edge(self, index: int, action: Any, next_index: int) -> None:
        vertex, action_index = self.vertices[index], self.sampler.to_index(action)
        if vertex.successors[action_index] == UNKNOWN:
            vertex.successors[action_index] = next_index
            self._effects.record_effect(vertex.atoms, action_index, next_index != index)
        elif vertex.successors[action_index] != next_index:
            vertex.successors[action_index] = AMBIGUOUS
