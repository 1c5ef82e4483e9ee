"""From observations to the keys of fixed cells."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from resim_envs.search.probe import RESOLUTION, TaskProfile

CellFunction = Callable[[Any], Any]

PIXEL_BIN_WIDTHS = (64.0, 45.0, 32.0, 23.0, 16.0, 11.0, 8.0, 4.0, 2.0, 1.0)
MIN_DISTINCT_CELL_FRACTION = 0.12
NOISE_BIN_WIDTH = 8.0  # in step sizes: 4.5 standard deviations to each side


class Quantizer:
    """Rounds features to bins, and hashes them. Pixels get the widest bins that still tell the probe's frames apart."""

    def __init__(self, profile: TaskProfile, is_pixel: NDArray[np.bool_], rng: np.random.Generator) -> None:
        self._is_pixel = is_pixel
        self._centers = np.quantile(profile.features, 0.5, axis=0, method="lower")
        self._noise_widths = np.where(profile.is_noise, NOISE_BIN_WIDTH * profile.step_sizes, 0)
        # An exogenous pixel may show something else in another room, so only other features are ignored.
        multipliers = rng.integers(2**63, size=len(is_pixel)) * (profile.is_symbolic | ~profile.is_real)
        self._multipliers = multipliers * (profile.is_relevant | is_pixel)
        self._refined_multipliers = multipliers * (~profile.is_noise | is_pixel)
        self._pixel_widths = list(PIXEL_BIN_WIDTHS) if is_pixel.any() and not profile.is_symbolic else [RESOLUTION]
        self._scales = self._compute_scales(self._pixel_widths[-1])
        finest_count = len(set(self.compute_keys(profile.features)))
        while self.narrow_bins():
            if len(set(self.compute_keys(profile.features))) >= MIN_DISTINCT_CELL_FRACTION * finest_count:
                break

    def refine_cells(self) -> None:
        """Tell more observations apart, by narrower bins for pixels and by exogenous features such as a clock."""
        self.narrow_bins()
        self._multipliers = self._refined_multipliers

    def narrow_bins(self) -> bool:
        """Use the next narrower bins for pixels; return False if there are none."""
        if not self._pixel_widths:
            return False
        self._scales = self._compute_scales(self._pixel_widths.pop(0))
        return True

    def compute_terms(self, features: NDArray[np.float64]) -> NDArray[np.int64]:
        """Return a hash of each feature's bin. A sum of such terms, modulo 2**64, is a hash of their features."""
        return (np.rint((features - self._centers) * self._scales).astype(np.int64) * 2 + 1) * self._multipliers

    def compute_keys(self, features: NDArray[np.float64]) -> list[int]:
        """Return the key of each row's cell."""
        return self.compute_terms(features).sum(axis=1).tolist()

    def _compute_scales(self, pixel_width: float) -> NDArray[np.float64]:
        return 1 / np.maximum(np.where(self._is_pixel, pixel_width, RESOLUTION), self._noise_widths)


def to_cell_key(value: Any) -> Any:
    """Return a result of `cell_fn` as a hashable value that a checkpoint can contain."""
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, tuple | list):
        return tuple(map(to_cell_key, value))
    if value is None or isinstance(value, int | float | str | bytes):
        return value
    raise TypeError(f"cell_fn must return a number, a string, an array or a tuple of them, got {value!r:.80}")
