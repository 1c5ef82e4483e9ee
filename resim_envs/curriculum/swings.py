"""Swing detection: the segment of an episode over which the advantage keeps one sign and has the greatest sum."""

from __future__ import annotations

import functools
import importlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

ADVANTAGE_CLIP = 3.0
# A carry stores, for each column's unfinished episode, the area and length of its open and of its best segment. Where
# those begin is then no longer a row, and is reported as:
OPEN_ROW, BEST_ROW = -1, -2
Mask = NDArray[np.bool_]


class Swings(NamedTuple):
    """One segment for each finished episode that has any, in the order in which the episodes ended."""

    area: NDArray[np.float64]
    row: NDArray[np.intp]
    """Its first step, or `OPEN_ROW` or `BEST_ROW` if it began before these rows."""
    column: NDArray[np.intp]
    length: NDArray[np.intp]
    carry: NDArray[np.float64]
    """The unfinished episodes, for the next call."""
    carry_rows: NDArray[np.intp]
    """Where each column's open segment and its best one begin."""


def scale_advantages(advantages: NDArray[np.float64], is_transition: Mask) -> NDArray[np.float64]:
    """Scale to unit variance over the transitions and clip. Centering would move the sign changes."""
    values, mask = np.ascontiguousarray(advantages, np.float64), np.ascontiguousarray(is_transition, np.bool_)
    if values.shape != mask.shape:
        raise ValueError(f"advantages and is_transition need the same shape, got {values.shape} and {mask.shape}")
    return _import_kernels().scale_and_clip(values, mask, ADVANTAGE_CLIP)


def find_swings(
    values: NDArray[np.float64], begins: Mask, ends: Mask, carry: NDArray[np.float64] | None = None, join: bool = True
) -> Swings:
    """Find each finished episode's segment of positive `values` with the greatest sum; the earliest wins a tie.

    Rows are steps and columns are sub-environments; negate `values` for the negative swings. An episode runs from a
    `begins` to an `ends`, and one that `begins` interrupts is dropped. `carry` is that of the call on the previous
    rows. With `join` false, every step is a segment of its own. No argument is modified.
    """
    if not values.shape == begins.shape == ends.shape or values.ndim != 2:
        raise ValueError(
            f"values, begins and ends need the same 2-D shape, got {values.shape}, {begins.shape} and {ends.shape}"
        )
    if carry is not None and carry.shape != (4, values.shape[1]):
        raise ValueError(f"carry must have shape (4, {values.shape[1]}), got {carry.shape}")
    carry = np.zeros((4, values.shape[1])) if carry is None else carry.copy()
    carry_rows = np.empty((2, values.shape[1]), np.intp)
    carry_rows[0], carry_rows[1] = OPEN_ROW, BEST_ROW
    episode_count = np.count_nonzero(ends)
    areas, indices = np.empty(episode_count), np.empty((4, episode_count), np.intp)
    segment_count = _import_kernels().scan_segments(
        np.ascontiguousarray(values, np.float64), begins, ends, join, carry, carry_rows, areas, indices
    )
    order = indices[0, :segment_count].argsort(kind="stable")
    indices = indices.take(order, axis=1)
    return Swings(areas[order], indices[1], indices[2], indices[3], carry, carry_rows)


@functools.cache
def _import_kernels() -> Any:
    return importlib.import_module("resim_envs.curriculum.swing_kernels")
