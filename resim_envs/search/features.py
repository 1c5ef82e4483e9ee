"""Observations of any space as rows of numbers."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from resim_envs.tasks import get_image_layout, list_leaves, require_finite
from resim_envs.tasks.spaces import ImageLayout, Leaf

POOLED_SIDE = 11
MAX_UNPOOLED_SIDE = 16
MAX_WEIGHT_DEVIATION = 0.02


class FeatureExtractor:
    """Flattens observations. An image is averaged over blocks, and scaled to [0, 255]; text is ignored.

    `stack_axes` has an entry for each leaf: the axis of a batch along which the leaf stacks frames, or None. Only the
    newest frame of a stack is used.
    """

    def __init__(self, space: spaces.Space[Any], stack_axes: list[int | None]) -> None:
        leaves = list_leaves(space)
        self._leaves = [
            (leaf, stack_axis, get_image_layout(leaf.space) if leaf.type == "image" else None)
            for leaf, stack_axis in zip(leaves, stack_axes, strict=True)
        ]
        slot_sizes, is_pixel, self.names = [], [], []
        for leaf, stack_axis, layout in self._leaves:
            part = _extract_leaf(leaf, stack_axis, layout, np.zeros((1, *leaf.space.shape), leaf.space.dtype))
            # The channels at one position of a grid form one symbol.
            slot_size = part.shape[-1] if part.ndim > 3 else 1
            slot_sizes += [slot_size] * (part.size // slot_size)
            is_pixel += [leaf.type == "image"] * part.size
            name = "observation" + "".join(f"[{key!r}]" for key in leaf.path)
            self.names += [f"{name}[{index}]" for index in range(part.size)] if leaf.space.shape else [name]
        self.slot_starts = np.cumsum([0, *slot_sizes[:-1]])
        self.is_pixel = np.array(is_pixel)

    def extract(self, observations: Any) -> NDArray[np.float64]:
        """Return one row for each observation of a batch. Raises `FloatingPointError` on a NaN or an infinity."""
        parts = [_extract_leaf(leaf, axis, layout, leaf.select(observations)) for leaf, axis, layout in self._leaves]
        features = np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1, dtype=np.float64)
        require_finite(features, "observation")
        return features


def find_stack_axis(leaf: Leaf, before: NDArray[Any], after: NDArray[Any]) -> int | None:
    """Return the axis along which each step from `before` to `after` shifts the leaf by one frame, if there is one."""
    if before.ndim < 3 or np.array_equal(before, after):
        return None
    for axis in (1, -1):
        older, newer = np.moveaxis(before, axis, 0), np.moveaxis(after, axis, 0)
        is_spatial = leaf.type == "image" and (before.ndim == 3 or len(older) > MAX_UNPOOLED_SIDE)
        if len(older) > 1 and not is_spatial and np.array_equal(older[1:], newer[:-1]):
            return axis
    return None


def _extract_leaf(leaf: Leaf, stack_axis: int | None, layout: ImageLayout | None, values: NDArray[Any]) -> NDArray[Any]:
    if stack_axis is not None:
        values = values[:, -1] if stack_axis == 1 else values[..., -1]
    if layout is None:
        return values
    leading, height, width, trailing = layout.shape
    shape = (-1, height, width, trailing) if stack_axis != -1 else (leading, height, width, -1)
    planes = np.moveaxis(values.reshape(len(values), *shape), 4, 2)
    (row_sums, block_height), (column_sums, block_width) = _make_block_sums(height, 0), _make_block_sums(width, 1)
    if block_height * block_width > 1:
        planes = row_sums @ planes.astype(np.float32, order="C") @ column_sums.T
    scale = 255 / float(leaf.space.high.flat[0] or 1) / block_height / block_width
    return planes.transpose(0, 3, 4, 1, 2).reshape(len(planes), *planes.shape[3:], -1) * scale


@cache
def _make_block_sums(side: int, axis: int) -> tuple[NDArray[np.float32], int]:
    """Return the matrix that sums `side` values in blocks, and the size of a block.

    The weights differ slightly, so that a sum also changes when a sprite moves within its block.
    """
    block_size = math.ceil(side / POOLED_SIDE) if side > MAX_UNPOOLED_SIDE else 1
    blocks = np.arange(side) // block_size
    weights = 1 + MAX_WEIGHT_DEVIATION * np.random.default_rng(axis).uniform(-1, 1, side)
    return ((np.unique(blocks)[:, None] == blocks) * weights).astype(np.float32), block_size
