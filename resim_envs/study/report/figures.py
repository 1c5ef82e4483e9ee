"""Rendering plots as SVG and PDF, at the width of a column in a two-column paper."""

import io
import itertools
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter

from resim_envs.study.report.content import INTERVAL_COLUMNS, CurvePlot, IntervalPlot, Plot
from resim_envs.study.report.tables import replace_control_characters

COLUMN_WIDTH_INCHES = 3.25
LINE_HEIGHT_INCHES = 0.125
MAX_ROWS, MAX_LINES = 100, 24
MIN_LOG_RATIO = 20
"""The ratio between the largest and the smallest count above which an axis is logarithmic."""

# Okabe and Ito's colors, which remain distinct under color blindness.
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#e69f00", "#cc79a7", "#56b4e9", "#444444", "#8c6d31")
_REFERENCE_STYLE: dict[str, Any] = {"color": "#666666", "linestyle": ":", "linewidth": 0.8, "zorder": 1}
RC_PARAMETERS: Any = {
    "text.parse_math": False,
    "font.size": 7,
    "axes.titlesize": 7,
    "axes.titleweight": "bold",
    "svg.fonttype": "none",
    "svg.hashsalt": "resim",
    "pdf.fonttype": 42,  # Publishers reject Type 3 fonts.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.5,
}

SeriesStyles = Mapping[str, Mapping[str, Any]]


def assign_styles(plots: Sequence[Plot]) -> SeriesStyles:
    """Return a color and a line style for each series, which is the same in all of `plots`."""
    colored_plots = (plot for plot in plots if isinstance(plot, CurvePlot) or plot.is_colored)
    labels = dict.fromkeys(label for plot in colored_plots for label in plot.data["series"])
    styles = itertools.cycle(itertools.product(("-", "--", "-."), _COLORS))
    return {label: {"color": color, "linestyle": style} for label, (style, color) in zip(labels, styles, strict=False)}


def is_drawable(plot: Plot) -> bool:
    """Return whether `plot` has few enough rows or lines to be legible."""
    return len(plot.data) <= MAX_ROWS if isinstance(plot, IntervalPlot) else plot.data["series"].nunique() <= MAX_LINES


def render_plot(plot: Plot, styles: SeriesStyles) -> dict[str, bytes]:
    """Return the contents of the plot's files by suffix. The same plot gives the same bytes."""
    contents = {}
    with mpl.rc_context({**mpl.rcParamsDefault, **RC_PARAMETERS, "backend": "agg"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure = draw_plot(plot, styles)
        for suffix, date_key in (("svg", "Date"), ("pdf", "CreationDate")):
            figure.savefig(buffer := io.BytesIO(), format=suffix, metadata={date_key: None, "Creator": None})
            figure.set_layout_engine("none")
            contents[suffix] = buffer.getvalue()
    return contents


def draw_plot(plot: Plot, styles: SeriesStyles) -> Figure:
    """Return the figure of `plot`, whose height follows from its labels."""
    figure = Figure(layout="constrained")
    axes = figure.add_subplot()
    draw: Any = _draw_intervals if isinstance(plot, IntervalPlot) else _draw_curves
    figure.set_size_inches(COLUMN_WIDTH_INCHES, draw(axes, plot, styles))
    return figure


def _wrap_label(label: str, width: int) -> str:
    """Return `label` in lines of `width` characters. A very long one loses its middle."""
    label = replace_control_characters(label)
    label = label if len(label) <= 4 * width else f"{label[: 2 * width]}\u2026{label[-2 * width :]}"
    # Unlike textwrap, this also breaks after the punctuation in flags and paths.
    return "\n".join(map(str.strip, re.findall(rf".{{1,{width}}}(?:(?<=[ =_/:-])|$| )|.{{{width}}}", label)))


def _count_lines(text: str) -> int:
    return text.count("\n") + 1


def _draw_intervals(axes: Axes, plot: IntervalPlot, styles: SeriesStyles) -> float:
    """Draw a heading for each panel and a row for each estimate. Returns the figure's height in inches."""
    values = plot.data[INTERVAL_COLUMNS].to_numpy(float).ravel()
    right_limit = _scale_value_axis(axes, plot, values[np.isfinite(values)])
    row_transform, position, tick_labels = axes.get_yaxis_transform(), 0.0, {}
    for panel, rows in plot.data.groupby("panel", sort=False):
        if heading := _wrap_label(panel, 26):
            box = {"facecolor": "white", "linewidth": 0, "pad": 0.5}
            axes.text(0.02, position + 0.4, heading, transform=row_transform, va="top", weight="bold", bbox=box)
            position += _count_lines(heading) + 0.4
        for row in rows.itertuples():
            label, color = _wrap_label(row.series, 20), styles[row.series]["color"] if plot.is_colored else _COLORS[0]
            center = position + (_count_lines(label) + 0.2) / 2
            position += _count_lines(label) + 0.2
            tick_labels[center] = label
            axes.plot(np.minimum([row.low, row.high], right_limit), [center, center], color=color)
            axes.plot(row.value, center, "o", color=color, clip_on=False)
            if np.inf in (row.value, row.high):
                axes.plot(right_limit, center, ">", color=color, clip_on=False)
            axes.text(1.04, center, row.annotation, transform=row_transform, va="center", color="#555555")
    axes.set_yticks(list(tick_labels), list(tick_labels.values()))
    axes.set_ylim(position + 0.2, -0.2)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")
    axes.set_xlabel(value_label := _wrap_label(plot.value_label, 36))
    if plot.reference is not None:
        axes.axvline(plot.reference, **_REFERENCE_STYLE)
    return 0.32 + LINE_HEIGHT_INCHES * (position + 0.4 + _count_lines(value_label))


def _scale_value_axis(axes: Axes, plot: IntervalPlot, values: np.ndarray) -> float:
    """Fix the x axis so that it shows `values`, and return its right limit."""
    values = np.array([*values, *plot.limits, *([] if plot.reference is None else [plot.reference])] or [0, 1])
    low, high = values.min(), values.max()
    if plot.is_count and 0 < MIN_LOG_RATIO * low < high:
        axes.set_xscale("log")
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set_xlim(low / 1.5, high * 1.5)
    else:
        margin = 0.05 * (high - low) or 0.05 * abs(high) or 1
        axes.set_xlim((0, 1.1 * high or 1) if plot.is_count else (low - margin, high + margin))
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    if plot.is_count and high >= 1000:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    elif plot.is_count:
        axes.xaxis.set_major_formatter("{x:g}")
    return axes.get_xlim()[1]


def _draw_curves(axes: Axes, plot: CurvePlot, styles: SeriesStyles) -> float:
    """Draw a line and a band for each series, and a legend below. Returns the figure's height in inches."""
    lines, labels = [], []
    for series, rows in plot.data.groupby("series", sort=False):
        lines += axes.plot(rows["position"], rows["value"], marker="o" if len(rows) == 1 else "", **styles[series])
        axes.fill_between(rows["position"], rows["low"], rows["high"], color=styles[series]["color"], alpha=0.2, lw=0)
        labels.append(_wrap_label(series, 42))
    displayed_values = [plot.data["value"].min(), plot.data["value"].max()]
    if plot.reference is not None:
        axes.axhline(plot.reference, **_REFERENCE_STYLE)
        displayed_values.append(plot.reference)
    # The band of two or three seeds can be many times wider than the range of the scores.
    if margin := 0.25 * np.ptp(displayed_values):
        axes.set_ylim(*np.clip(axes.get_ylim(), min(displayed_values) - margin, max(displayed_values) + margin))
    axes.set_title(title := _wrap_label(plot.title, 38), loc="left")
    axes.set(xlabel=plot.position_label, ylabel=_wrap_label(plot.value_label, 28))
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    axes.set_xlim(left=min(0, plot.data["position"].min()))
    if plot.data["position"].max() >= 10_000:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid()
    column_count = min(max(1, 50 // (max(map(len, labels)) + 8)), len(labels))
    figure: Any = axes.figure
    figure.legend(lines, labels, loc="outside lower center", ncols=column_count, frameon=False, columnspacing=1)
    legend_line_count = -(-sum(map(_count_lines, labels)) // column_count)
    return 2.0 + 1.2 * LINE_HEIGHT_INCHES * (legend_line_count + _count_lines(title) * bool(title))
