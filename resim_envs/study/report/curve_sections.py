"""The report's learning curves."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from resim_envs.study.report.content import CurvePlot, Section, select_interval
from resim_envs.study.report.design import PartDesign
from resim_envs.study.report.results import RunHistory
from resim_envs.study.statistics.cells import get_done_mask
from resim_envs.study.statistics.curves import Trace, average_traces
from resim_envs.study.statistics.scoring import get_score_type

MAX_PANELS = 24

_NOTE = (
    "The mean of all seeds, solved or not, with a 95% t interval. A run that failed or stopped at its target keeps its "
    "last score. The dotted line is the threshold."
)
_SOURCE_LABELS = {"eval": "evaluation", "primary": "training"}


def build_curve_sections(design: PartDesign, histories: Mapping[int, RunHistory]) -> Iterator[Section]:
    """Yield a section by transitions and one by seconds, each with a plot for each condition and type of score."""
    runs = pd.concat(
        cell_runs.assign(panel=design.get_panel_label(cell), series=design.get_series_label(cell))[
            ["panel", "series", "finished", "failed", *cell_runs.columns.intersection(["threshold"])]
        ]
        for cell, cell_runs in design.cells.planned_runs.items()
    )
    runs = runs[[label in histories and len(histories[label].curve.steps) > 0 for label in runs.index]]
    if runs.empty:
        return
    runs["metric"] = [histories[label].metric for label in runs.index]
    panels = runs.groupby(["panel", runs["metric"].map(get_score_type)], sort=False)
    if panels.ngroups > MAX_PANELS:
        yield Section("Learning curves", [f"There are over {MAX_PANELS} conditions; choose some with --where."])
        return
    for unit in ("transitions", "seconds"):
        plots = []
        for (title, score_type), panel_runs in panels:
            curves = {
                series: average_traces(traces)
                for series, series_runs in panel_runs.groupby("series", sort=False)
                if (traces := _list_traces(series_runs, histories, unit))
            }
            if curves:
                table = pd.concat(curves, names=["series"]).reset_index("series").reset_index(drop=True)
                data = (
                    table[["series", "position", "runs"]].join(select_interval(table, "mean")).join(table["variance"])
                )
                if score_type == "success":
                    data[["low", "high"]] = data[["low", "high"]].clip(0, 1)
                sources = {_SOURCE_LABELS.get(metric.partition("_")[0], "") for metric in panel_runs["metric"]}
                label = f"{' or '.join(sorted(sources))} {score_type}".strip()
                thresholds = panel_runs["threshold"].dropna().unique()
                threshold = thresholds[0] if len(thresholds) == 1 else None
                plots.append(CurvePlot(f"curves-{unit} {title}", data, label, unit, title, threshold))
        if plots:
            yield Section(f"Learning curves by {unit}", [_NOTE], plots=plots)


def _list_traces(runs: pd.DataFrame, histories: Mapping[int, RunHistory], unit: str) -> list[Trace]:
    """Return a trace for each of `runs`, or none if one lacks `unit`, since the others alone would be a selection."""
    traces = []
    for label, is_done in get_done_mask(runs).items():
        curve = histories[label].curve
        if unit == "transitions":
            traces.append(Trace(curve.steps, curve.scores, histories[label].has_stopped_early))
        else:  # Runs of one budget end at different times, and the mean must not become that of the slowest.
            traces.append(Trace(np.maximum.accumulate(curve.seconds), curve.scores, is_done))
    return traces if all(np.isfinite(trace.positions).all() for trace in traces) else []
