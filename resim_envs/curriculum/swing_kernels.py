"""The loops of `swings`, compiled by numba. They are imported on first use, because numba takes long to load."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from resim_envs.state.compilation import compile_cached

Mask = NDArray[np.bool_]


@compile_cached(fastmath={"reassoc"})
def scale_and_clip(advantages: NDArray[np.float64], is_transition: Mask, limit: float) -> NDArray[np.float64]:
    """Return `advantages` at unit variance over the transitions and within `limit`, and 0 elsewhere."""
    values, is_counted = advantages.reshape(-1), is_transition.reshape(-1)
    count = total = squares = 0.0
    for k in range(len(values)):
        value = values[k] if is_counted[k] else 0.0
        count, total, squares = count + is_counted[k], total + value, squares + value * value
    mean, mean_square = total / max(count, 1.0), squares / max(count, 1.0)
    variance = mean_square - mean * mean
    scale = np.sqrt(variance if variance > 1e-12 * mean_square else mean_square)  # equal values have no variance
    factor = 1 / scale if scale > 0 else 0.0
    scaled = np.empty(advantages.shape)
    flat = scaled.reshape(-1)
    for k in range(len(values)):
        flat[k] = min(max(values[k] * factor, -limit), limit) if is_counted[k] else 0.0
    return scaled


@compile_cached()
def scan_segments(
    values: NDArray[np.float64],
    begins: Mask,
    ends: Mask,
    join: bool,
    carry: NDArray[np.float64],
    carry_rows: NDArray[np.intp],
    areas: NDArray[np.float64],
    indices: NDArray[np.intp],
) -> int:
    """Fill `areas`, and `indices` with each episode's last row and its segment's row, column and length.

    `carry` and `carry_rows` are updated in place. Returns the number of segments.
    """
    segment_count = 0
    for column in range(values.shape[1]):
        area, length, best_area, best_length = carry[0, column], carry[1, column], carry[2, column], carry[3, column]
        first, best_first = carry_rows[0, column], carry_rows[1, column]
        for row in range(len(values)):
            value = values[row, column]
            if begins[row, column]:
                area = best_area = 0.0
            if value > 0:
                if area == 0 or not join:
                    area, length, first = 0.0, 0.0, row
                area, length = area + value, length + 1
                if area > best_area:
                    best_area, best_length, best_first = area, length, first
            else:
                area = 0.0
            if ends[row, column]:
                if best_area > 0:
                    areas[segment_count] = best_area
                    indices[0, segment_count], indices[1, segment_count] = row, best_first
                    indices[2, segment_count], indices[3, segment_count] = column, int(best_length)
                    segment_count += 1
                area = best_area = 0.0
        carry[0, column], carry[1, column], carry[2, column], carry[3, column] = area, length, best_area, best_length
        carry_rows[0, column], carry_rows[1, column] = first, best_first
    return segment_count
