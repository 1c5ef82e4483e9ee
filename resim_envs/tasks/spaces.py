"""What a space says about its values: vectors, symbols or images, and how to flatten a batch of them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

GOAL_KEYS = ("observation", "achieved_goal", "desired_goal")
MIN_IMAGE_SIDE = 6
MAX_GRID_SYMBOLS = 32


class ImageLayout(NamedTuple):
    """The shape of an image, with stacked frames counted as channels."""

    shape: tuple[int, int, int, int]
    """Leading channels, height, width and trailing channels. One or both channel counts may be 1."""

    @property
    def channels(self) -> int:
        """The number of channels."""
        return self.shape[0] * self.shape[3]


class Leaf(NamedTuple):
    """One array of an observation, and how a network or a search should read it."""

    path: tuple[str | int, ...]
    """The keys and indices that lead to it in a `Dict` or `Tuple` observation."""
    space: Any
    type: Literal["vector", "symbols", "image"]

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.space.shape)

    def select(self, observations: Any) -> Any:
        """Return this leaf's array from an observation or a batch of them."""
        for key in self.path:
            observations = observations[key]
        return observations


def is_goal_space(space: spaces.Space[Any]) -> bool:
    """Return whether observations have the three keys of Gymnasium-Robotics' convention, with goals as arrays."""
    if not isinstance(space, spaces.Dict) or not set(GOAL_KEYS) <= set(space.keys()):
        return False
    achieved, desired = space["achieved_goal"], space["desired_goal"]
    return achieved.shape is not None and achieved.shape == desired.shape


def get_image_layout(space: spaces.Space[Any]) -> ImageLayout | None:
    """Return the layout of a `Box` of pixels, or None for any other space.

    Pixels are booleans, or numbers bounded by 0 and 1 or by 0 and 255, on two adjacent axes of at least
    `MIN_IMAGE_SIDE` values. Two adjacent axes of equal length are height and width; otherwise the shorter outer axis
    contains the channels. A fourth, leading axis contains stacked frames.
    """
    if not isinstance(space, spaces.Box) or not 2 <= len(space.shape) <= 4:
        return None
    if space.low.min() != 0 or space.high.max() not in (1, 255):
        return None
    shape: Any = (*space.shape, 1) if len(space.shape) == 2 else space.shape
    *frames, first, middle, last = shape
    if len(space.shape) > 2 and first != middle and (first < last or middle == last):
        shape = (math.prod(frames) * first, middle, last, 1)
    else:
        shape = (math.prod(frames), first, middle, last)
    return ImageLayout(shape) if min(shape[1:3]) >= MIN_IMAGE_SIDE else None


def get_symbol_ranges(space: Any) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the first symbol and the number of symbols for each value of a leaf of type "symbols"."""
    if isinstance(space, spaces.Box):
        first, counts = space.low, space.high.astype(np.int64) - space.low + 1
    elif isinstance(space, spaces.MultiBinary):
        first, counts = np.zeros(space.shape), np.full(space.shape, 2)
    else:
        first, counts = space.start, space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.ravel(first).astype(np.int64), np.ravel(counts).astype(np.int64)


def list_leaves(space: spaces.Space[Any]) -> list[Leaf]:
    """Return the arrays of an observation, without its text. Raises `ValueError` if there is none, or an unknown one.

    `Discrete`, `MultiDiscrete` and `MultiBinary` are symbols, and so is an integer `Box` of two or more axes with
    at most `MAX_GRID_SYMBOLS` values a cell. Any other `Box` is an image (see `get_image_layout`) or a vector.
    """
    leaves = list(_walk_space(space, ()))
    if not leaves:
        raise ValueError(f"the observation space {space!r:.200} has no numeric part")
    return leaves


def _walk_space(space: spaces.Space[Any], path: tuple[str | int, ...]) -> Iterator[Leaf]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, child in space.items() if isinstance(space, Mapping) else enumerate(space):
            yield from _walk_space(child, (*path, key))
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        yield Leaf(path, space, "symbols")
    elif get_image_layout(space):
        yield Leaf(path, space, "image")
    elif isinstance(space, spaces.Box):
        is_grid = space.dtype.kind in "iu" and len(space.shape) > 1
        has_few_values = is_grid and (space.high.astype(np.float64) - space.low).max() < MAX_GRID_SYMBOLS
        yield Leaf(path, space, "symbols" if has_few_values else "vector")
    elif not isinstance(space, spaces.Text) and getattr(space.dtype, "kind", None) != "U":
        raise ValueError(
            f"observations of {type(space).__name__} spaces are not supported; "
            "give --wrappers a wrapper that turns them into arrays"
        )


def require_finite(values: NDArray[Any], name: str) -> None:
    """Raise `FloatingPointError` if the task returned a NaN or an infinity in `values`, a batch of its `name`."""
    if values.dtype.kind == "f" and np.count_nonzero(np.isfinite(values)) < values.size:
        raise FloatingPointError(
            f"the task returned {values[~np.isfinite(values)][0]} in its {name}; fix the task, or replace such values "
            "in a wrapper"
        )
