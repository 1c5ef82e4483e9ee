"""Which cells, which archive and which shortener a task gets."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import iterate
from numpy.typing import NDArray

from resim_envs.search.actions import ActionSampler
from resim_envs.search.cell_archive import CellArchive
from resim_envs.search.cells import CellFunction, Quantizer, to_cell_key
from resim_envs.search.features import FeatureExtractor
from resim_envs.search.probe import TaskProfile
from resim_envs.search.rollout import Archive
from resim_envs.search.shortening import GraphShortener, Shortener, TrackingShortener, compute_distance_scales
from resim_envs.search.symbol_archive import ATOM_BITS, EffectModel, SymbolArchive, SymbolCell
from resim_envs.search.tree import Node
from resim_envs.search.view_archive import ViewArchive

MAX_FALLBACK_FEATURES = 32


class ExplorerFactory:
    """Makes a task's explorers, and contains what they share across layouts.

    `cell_type` is "custom" for a `cell_fn`, "views" for real values, "symbols" for observations that repeat exactly,
    and "pixels" for other images.
    """

    def __init__(
        self,
        profile: TaskProfile,
        extractor: FeatureExtractor,
        has_cell_fn: bool,
        sampler: ActionSampler,
        rng: np.random.Generator,
        action_repeat: int,
    ) -> None:
        self.profile, self._shared = profile, (sampler, rng, action_repeat)
        if has_cell_fn or profile.is_symbolic:
            self.cell_type = "custom" if has_cell_fn else "symbols"
        else:
            self.cell_type = "pixels" if extractor.is_pixel.any() else "views"
        self.quantizer = Quantizer(profile, extractor.is_pixel, rng)
        self.has_view_fallback = bool(
            (self.cell_type == "symbols" and len(extractor.is_pixel) <= MAX_FALLBACK_FEATURES)
            or (self.cell_type == "pixels" and profile.is_real.any())
        )
        """Whether views are tried too when fixed cells take long.

        They cross a large lattice without enumerating it, and they read the real values that pixel cells ignore.
        """
        is_enumerable = self.cell_type == "symbols" and sampler.action_count > 0
        self._effects = EffectModel(sampler.action_count) if is_enumerable else None
        self._slot_starts, self._is_pixel = extractor.slot_starts, extractor.is_pixel

    @property
    def is_relevant(self) -> NDArray[np.bool_]:
        """The features that tell states apart."""
        return self.profile.is_relevant | self._is_pixel

    def compute_cells(self, observations: Any, features: Any, envs: VectorEnv, cell_fn: CellFunction | None) -> Any:
        """Return the `cell` of each observation of a batch, in the form that this task's archives take."""
        if cell_fn is not None:
            return [to_cell_key(cell_fn(observation)) for observation in iterate(envs.observation_space, observations)]
        if self.cell_type == "views":
            return features
        if self._effects is None:
            return self.quantizer.compute_keys(features)
        slots = np.add.reduceat(self.quantizer.compute_terms(features), self._slot_starts, axis=1)
        atoms = (slots.view(np.uint64) >> (64 - ATOM_BITS)).astype(np.uint16)
        return list(map(SymbolCell, slots.sum(axis=1).tolist(), atoms))

    def make_archive(self, root: Node, features: Any, cell: Any, is_fallback: bool) -> Archive:
        """Return an archive that contains `root`."""
        if self.cell_type == "views" or is_fallback:
            return ViewArchive(root, features, self.profile, *self._shared)
        if self._effects is None:
            return CellArchive(root, cell, *self._shared)
        return SymbolArchive(root, cell, self._effects, *self._shared[:2])

    def make_shortener(self, archive: Archive, root: Node, features: Any, actions: Any) -> Shortener:
        """Return a shortener for the trajectory from `root` that has `features` and `actions`."""
        if isinstance(archive, SymbolArchive):
            return GraphShortener(root, self.quantizer.compute_keys(features[:-1]), actions, archive)
        scales = compute_distance_scales(features, self._is_pixel, self.is_relevant)
        return TrackingShortener(root, features, actions, scales, *self._shared)
