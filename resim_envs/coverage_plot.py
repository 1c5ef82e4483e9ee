"""The plot of what a search has covered."""

from __future__ import annotations

import io
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from resim_envs.search import Coverage
from resim_envs.tasks import get_image_layout, list_leaves
from resim_envs.tasks.spaces import Leaf

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_PANELS = 3
IMAGE_ROWS, IMAGE_COLUMNS = 3, 5
TRAJECTORY_COLOR = "#d55e00"


def plot_coverage(coverage: Coverage, space: gym.Space[Any], title: str) -> bytes:
    """Return a PNG: the most dissimilar images or grids, or else the sample in pairs of features."""
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    figure.suptitle(title, parse_math=False, wrap=True)
    if leaf := find_grid(space):
        _draw_images(figure, coverage, leaf)
    else:
        _draw_points(figure, coverage)
    figure.savefig(png := io.BytesIO(), format="png", dpi=110)
    return png.getvalue()


def _draw_points(figure: Figure, coverage: Coverage) -> None:
    columns = np.flatnonzero(coverage.highs > coverage.lows).tolist() or [0]
    pairs = zip(columns[: 2 * MAX_PANELS : 2], [*columns[1::2], columns[0]], strict=False)
    column_pairs = [sorted(pair, key=coverage.names.__getitem__) for pair in pairs]
    figure.set_size_inches(2 + 4 * len(column_pairs), 4.8)
    panels = figure.subplots(1, len(column_pairs), squeeze=False)[0]
    order = np.argsort(-coverage.steps)  # early points lie on top, so a color shows when a region was first reached
    for panel, pair in zip(panels, column_pairs, strict=True):
        points = panel.scatter(*coverage.features[order][:, pair].T, c=coverage.steps[order], s=10, linewidths=0)
        panel.set_xlabel(coverage.names[pair[0]], parse_math=False)
        panel.set_ylabel(coverage.names[pair[1]], parse_math=False)
        if len(path := coverage.trajectory_features[:, pair]):
            panel.plot(*path.T, color=TRAJECTORY_COLOR, linewidth=1.2, label="best trajectory")
            panel.plot(*path[0], "o", color=TRAJECTORY_COLOR, markeredgecolor="black", label="its start")
            panel.plot(*path[-1], "*", color=TRAJECTORY_COLOR, markeredgecolor="black", markersize=13, label="its end")
    figure.colorbar(points, ax=panels, label="step at which it was seen")
    if len(coverage.trajectory_features):
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)


def _draw_images(figure: Figure, coverage: Coverage, leaf: Leaf) -> None:
    indices, distances = [0], np.full(len(coverage.steps), np.inf)
    while len(indices) < IMAGE_ROWS * IMAGE_COLUMNS:
        distances = np.minimum(distances, np.abs(coverage.features - coverage.features[indices[-1]]).sum(axis=1))
        if not distances.any():
            break
        indices.append(
            int(np.lexsort((np.abs(coverage.steps[:, None] - coverage.steps[indices]).min(axis=1), distances))[-1])
        )
    figure.set_size_inches(2 * IMAGE_COLUMNS, 2.2 * IMAGE_ROWS)
    figure.supxlabel(f"The most dissimilar observations in a sample of {len(distances):,}", fontsize="medium")
    indices.sort(key=lambda index: coverage.steps[index])
    images = np.array([_to_image(leaf, leaf.select(coverage.observations)[index]) for index in indices])
    style = {"cmap": "gray" if leaf.type == "image" else "viridis", "vmin": images.min(), "vmax": images.max()}
    for position, (index, image) in enumerate(zip(indices, images, strict=True)):
        panel = figure.add_subplot(IMAGE_ROWS, IMAGE_COLUMNS, position + 1)
        panel.imshow(image, **style)
        panel.set_title(f"step {coverage.steps[index]:,}", fontsize="small")
        panel.set_axis_off()


def _to_image(leaf: Leaf, values: NDArray[Any]) -> NDArray[Any]:
    """Return an RGB image, or else one channel: the last frame of a stack, or a weighted sum of the channels."""
    if leaf.type == "image" and (layout := get_image_layout(leaf.space)):
        stack = values.reshape(layout.shape).astype(np.float32) / float(leaf.space.high.max())
        values = np.moveaxis(stack[..., 0], 0, 2) if layout.shape[0] == layout.channels == 3 else stack[-1]
        if values.shape[2] == 3:
            return values.clip(0, 1)
    channels = values.reshape(*values.shape[:2], -1)
    return channels @ np.arange(channels.shape[2], 0, -1)


def find_grid(space: gym.Space[Any]) -> Leaf | None:
    """Return the observation's first image or grid of symbols, unless it also has a vector."""
    leaves = list_leaves(space)
    grids = [leaf for leaf in leaves if leaf.type != "vector" and len(leaf.space.shape) > 1]
    return grids[0] if grids and all(leaf.type != "vector" for leaf in leaves) else None
