"""A run's TensorBoard plots, as functions from arrays to RGB images. Import it late: it loads Matplotlib."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.typing import NDArray

Array = NDArray[Any]
GREY = "#999999"
COLORS = ("#0072b2", "#009e73", "#d55e00", "#cc79a7", "#e69f00", "#56b4e9")  # Okabe and Ito's, for color blindness
PERIOD_COUNT, GRID_CELLS = 4, 12


def plot_positions(visits: Array, restarts: Array, last_step: int, labels: Sequence[str]) -> Array:
    """Draw positions in up to four periods of a run. Rows are (step, x, y, whether the sub-environment is primary)."""
    steps = np.unique(visits[:, 0])
    bounds = [*(part[0] for part in np.array_split(steps, min(PERIOD_COUNT, len(steps)))), last_step]
    figure, axes = _make_figure("Where episodes went, and where they were restarted", 2, 2, sharex=True, sharey=True)
    layers = [
        (visits[visits[:, 3] == 0], {"label": "other roles", "color": GREY, "marker": ".", "markersize": 2}),
        (visits[visits[:, 3] == 1], {"label": "primary", "color": COLORS[0], "marker": ".", "markersize": 2}),
        (restarts, {"label": "restarts", "color": COLORS[2], "marker": "x", "markersize": 3}),
    ]
    for panel, start, stop in zip(axes, bounds, bounds[1:], strict=False):
        panel.set_title(f"steps {start:,.0f} to {stop:,.0f}", fontsize="small", y=1)
        for points, style in layers:
            if len(points):
                selected = points[(points[:, 0] >= start) & (points[:, 0] < stop)]
                stride = 1 + len(selected) // (300 if points is restarts else 5000)
                panel.plot(*selected[::stride, 1:3].T, linestyle="", **style)
    for panel in axes[2:]:
        panel.set_xlabel(labels[0])
    figure.supylabel(labels[1], fontsize="medium")
    return _render(figure, axes[0], markerscale=2)


def plot_goals(task_goals: Array, chosen_goals: Mapping[str, Array]) -> Array:
    """Draw each role's goals over the task's goals. Goals are rows of two coordinates."""
    figure, (axes,) = _make_figure("Goals of recent episodes, by role")
    axes.set(xlabel="goal x", ylabel="goal y", box_aspect=1)
    axes.plot(*task_goals.T, ".", color="#cccccc", label="task's goals")
    for index, (role, goals) in enumerate(chosen_goals.items()):
        axes.plot(*goals.T, ".", color=COLORS[index % len(COLORS)], label=role)
    return _render(figure, axes, markerscale=2)


def plot_success_by_goal(goals: Array, successes: Array) -> Array:
    """Draw the success rate in each cell of a grid over the goals. Cells without an episode stay white."""
    figure, (axes,) = _make_figure(f"Success by goal, last {len(goals):,} primary episodes")
    axes.set(xlabel="goal x", ylabel="goal y", box_aspect=1)
    episode_counts, x, y = np.histogram2d(goals[:, 0], goals[:, 1], GRID_CELLS)
    success_counts, _, _ = np.histogram2d(goals[:, 0], goals[:, 1], (x, y), weights=successes.astype(np.float64))
    rates = success_counts / np.where(episode_counts, episode_counts, np.nan)
    figure.colorbar(axes.pcolormesh(x, y, rates.T, vmin=0, vmax=1), label="success rate", shrink=0.7)
    return _render(figure)


def plot_swings(advantages: Array, begins: Array, env_indices: Sequence[int], origins: Mapping[str, Array]) -> Array:
    """Draw the scaled advantages of `env_indices` in sequence, and each role's `(row, env_index)` starts.

    As in Scholte's figure 3.1, the area from each start to the next change of sign or episode is filled.
    """
    row_count, curve, is_first = len(advantages), advantages.T.ravel(), begins.T.flatten()
    is_first[::row_count] = True
    figure, (axes,) = _make_figure("The last epoch's advantages, and the chosen starts", height=4.0)
    axes.set(xlabel="step, one sub-environment after another", ylabel="advantage (scaled, clipped)")
    axes.axhline(0, color=GREY, linewidth=0.5)
    axes.plot(curve, color="black", linewidth=0.8)
    axes.plot(np.flatnonzero(is_first), np.zeros(is_first.sum()), "|", color=GREY, markersize=14, label="new episode")
    breaks = np.append(np.flatnonzero(is_first | (np.diff(np.sign(curve), prepend=0) != 0)), len(curve))
    for index, (role, pairs) in enumerate(origins.items(), start=1):
        color = COLORS[index % len(COLORS)]
        starts = [env_indices.index(env) * row_count + row for row, env in pairs if env in env_indices]
        axes.plot(starts, curve[starts], "o", color=color, label=f"{role} start")
        for start in starts:
            stop = breaks[breaks.searchsorted(start, side="right")]
            axes.fill_between(range(start, stop), curve[start:stop], color=color, alpha=0.6)
    return _render(figure, axes)


def _make_figure(title: str, *shape: int, height: float = 5.4, **options: Any) -> tuple[Figure, list[Any]]:
    # TensorBoard shows images at about half size, so the text is large relative to the figure.
    # Fixed margins and few ticks halve the drawing time.
    figure = Figure((5.4, height), dpi=130)
    figure.subplots_adjust(left=0.17, right=0.96, bottom=0.9 / height, top=1 - 0.6 / height, wspace=0.12)
    figure.suptitle(title)
    panels = list(figure.subplots(*shape, squeeze=False, **options).flat)
    for panel in panels:
        panel.locator_params(nbins=4)
    return figure, panels


def _render(figure: Figure, legend_axes: Any = None, **legend_options: Any) -> Array:
    if legend_axes is not None:
        lines = [line for line in legend_axes.lines if not line.get_label().startswith("_")]
        legend = figure.legend(handles=lines, loc="lower center", ncols=4, frameon=False, **legend_options)
        for text in legend.get_texts():
            text.set_parse_math(False)  # role names are the user's text
    (canvas := FigureCanvasAgg(figure)).draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()
