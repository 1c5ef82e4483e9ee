"""The sections of the report on each part of a study."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from resim_envs.study.factors import TASK, UNSET
from resim_envs.study.report.content import CurvePlot, IntervalPlot, Section, select_interval
from resim_envs.study.report.curve_sections import build_curve_sections
from resim_envs.study.report.design import PartDesign, ReportOptions
from resim_envs.study.report.model_sections import build_model_sections
from resim_envs.study.report.results import Results, list_factors
from resim_envs.study.statistics import aggregates, contrasts, estimates
from resim_envs.study.statistics.cells import Cell, get_done_mask

MAX_PARTS = 50

_BOOTSTRAP_NOTE = f"With 95% bootstrap intervals, given {estimates.MIN_BOOTSTRAP_RUNS} runs or more."
_EFFECT_NOTE = (
    "Effects are differences, with 95% intervals that are not corrected for their number. The steps ratio is one of "
    "geometric means, and below 1 is faster. A run that never reaches the threshold counts at its budget, which tends "
    "to move the ratio towards 1. TF is of solving runs."
)


def build_sections(results: Results, options: ReportOptions) -> dict[str, list[Section]]:
    """Return the sections of each part. Raises `ValueError` if no run has finished, or `options` do not fit."""
    if not results.runs["finished"].any():
        raise ValueError(f"none of the {len(results.runs)} runs has finished, so there is nothing to report")
    if results.runs["part"].nunique() > MAX_PARTS:
        raise ValueError(f"there are more than {MAX_PARTS} parts; choose some with --where part=A,B")
    parts = {}
    for name, runs in results.runs.groupby("part", sort=False):
        design = PartDesign(runs, results, options)
        parts[name] = [Section("Runs", [*results.notes[name], *_describe_runs(design)])]
        if len(design.done_runs):
            parts[name] += [
                *build_curve_sections(design, results.histories),
                *_build_solve_rate_section(design),
                *_build_speed_section(design),
                *_build_mean_section(design),
                *_build_aggregate_sections(design),
                *_build_contrast_sections(design),
                *build_model_sections(design),
            ]
    return parts


def _describe_runs(design: PartDesign) -> Iterator[str]:
    runs, done_runs, cells = design.runs, design.done_runs, design.cells
    yield f"Finished runs: {runs['finished'].sum()}. Cells: {len(cells.runs)}."
    if failed_count := runs["failed"].sum():
        yield f"{failed_count} more failed with an error. They count as unsolved, and keep their last score."
    if unfinished_count := len(runs) - len(done_runs):
        yield f"{unfinished_count} more are unfinished or not started. They enter only the curves, up to their end."
    if cells.runs and (labels := [cells.format_label(cell) for cell in cells.planned_runs if cell not in cells.runs]):
        yield f"No run has finished in: {'; '.join(labels)}."
    if pooled := [name for name in list_factors(runs) if name not in cells.factors and runs[name].nunique() > 1]:
        yield f"Cells pool runs that differ in: {', '.join(pooled)}."
    finished_runs = runs[runs["finished"]]
    for task, task_runs in finished_runs.groupby(finished_runs.get(TASK, lambda _: UNSET), sort=False):
        for column in ("metric", "threshold"):
            if column in runs and len(values := task_runs[column].dropna().unique()) > 1:
                subject = "these runs" if task == UNSET else f"the runs of {task}"
                yield f"Warning: {subject} differ in their {column}: {', '.join(map(str, values))}."
    if "seed" in runs:
        seeded_runs = done_runs[~done_runs["seed"].isin(["", UNSET])]
        if repeat_count := seeded_runs.duplicated([*list_factors(runs), "seed"]).sum():
            yield f"Warning: {repeat_count} runs repeat another's settings and seed, so intervals are too narrow."
    if "seconds" in runs and (seconds := done_runs["seconds"].sum()) > 0:
        yield f"By their own clocks, these runs took {seconds:,.0f} s in all."


def _get_plot_data(design: PartDesign, table: pd.DataFrame, column: str, annotation: Any = "") -> pd.DataFrame:
    """Return the data of an `IntervalPlot` for a `table` from `Cells.tabulate`."""
    labels = [(design.get_panel_label(cell), design.get_series_label(cell)) for cell in design.cells.runs]
    data = pd.DataFrame(labels, columns=["panel", "series"]).join(select_interval(table, column))
    return data.assign(annotation=annotation)


def _format_ratios(table: pd.DataFrame, column: str) -> list[str]:
    return [f"{count:.0f}/{total}" for count, total in zip(table[column], table["runs"], strict=True)]


def _build_solve_rate_section(design: PartDesign) -> Iterator[Section]:
    cells = design.cells

    def describe_cell(cell: Cell) -> dict[str, Any]:
        outcomes, runs = cells.get_values(cell, "solved"), cells.planned_runs[cell]
        row = {"runs": len(outcomes)}
        row |= {"failed": runs["failed"].sum()} if design.runs["failed"].any() else {}
        row |= {"unfinished": (~get_done_mask(runs)).sum()} if len(design.done_runs) < len(design.runs) else {}
        return row | {"solved": int(outcomes.sum())} | estimates.estimate_rate(outcomes).to_columns("solve_rate")

    if "solved" in cells.measures:
        table = cells.tabulate(describe_cell)
        data = _get_plot_data(design, table, "solve_rate", _format_ratios(table, "solved"))
        plot = IntervalPlot("solve-rates", data, "solve rate", limits=(0, 1))
        yield Section("Solve rates", ["With 95% Wilson intervals."], "solve-rates", table, [plot])


def _build_speed_section(design: PartDesign) -> Iterator[Section]:
    cells, runs = design.cells, design.done_runs
    if "steps_to_threshold" not in cells.measures:
        return
    has_seconds = "seconds_to_threshold" in runs and runs["seconds_to_threshold"].notna().any()
    units = {"steps": "transitions", "seconds": "seconds"} if has_seconds else {"steps": "transitions"}

    def describe_cell(cell: Cell) -> dict[str, Any]:
        steps = cells.get_values(cell, "steps_to_threshold")
        row = {"runs": len(steps), "reached": np.isfinite(steps).sum()}
        for unit in units:
            values = cells.get_values(cell, f"{unit}_to_threshold")
            is_logged = np.isfinite(values).sum() == row["reached"]
            row |= estimates.estimate_median(values if is_logged else values[:0]).to_columns(f"median_{unit}")
        return row

    table = cells.tabulate(describe_cell)
    plots = []
    for unit, label in units.items():
        data = _get_plot_data(design, table, f"median_{unit}", _format_ratios(table, "reached"))
        plots.append(IntervalPlot(unit, data, f"median {label} to the threshold", is_count=True))
    note = (
        f"Medians of all runs, in which a run that never reaches the threshold ranks last. {_BOOTSTRAP_NOTE} "
        "The figures give the number of runs that reach it, and an arrow for a value beyond the budget."
    )
    yield Section("Steps to the threshold", [note], "steps", table, plots)


def _build_mean_section(design: PartDesign) -> Iterator[Section]:
    cells = design.cells
    if not (measures := [measure for measure in ("tf", "final_score") if measure in cells.measures]):
        return

    def describe_cell(cell: Cell) -> dict[str, Any]:
        row: dict[str, Any] = {}
        for name in measures:
            row |= estimates.estimate_interquartile_mean([cells.get_values(cell, name)]).to_columns(f"iqm_{name}")
        return row

    table, notes, plots = cells.tabulate(describe_cell), [_BOOTSTRAP_NOTE], []
    if "tf" in measures:
        notes.append(f"{design.tf_name} is the fraction of a solving run in which its score is at the threshold.")
        label = f"{design.tf_name} of solving runs (IQM)"
        plots.append(IntervalPlot("tf", _get_plot_data(design, table, "iqm_tf"), label, limits=(0, 1)))
    # Different tasks have different scales.
    if "final_score" in measures and TASK not in cells.varying:
        plots.append(
            IntervalPlot("final-scores", _get_plot_data(design, table, "iqm_final_score"), "final score (IQM)")
        )
    yield Section("Interquartile means", notes, "interquartile-means", table, plots)


def _build_aggregate_sections(design: PartDesign) -> Iterator[Section]:
    cells = design.cells
    if "final_score" not in cells.measures or len(cells.runs) < 2:
        return
    scores, ranges = aggregates.normalize_scores(cells)
    note = "Final scores are scaled to 0 and 1 at these values: score_range, or else the task's worst and best run."
    yield Section("Score ranges", [note], "score-ranges", ranges)

    common_scores = aggregates.select_common_tasks(scores)
    tasks = list(next(iter(common_scores.values())))
    notes = [
        f"Of normalized final scores, on {', '.join(tasks)}." if tasks != [UNSET] else "Of normalized final scores."
    ]
    notes.append("The 95% intervals resample each task's runs separately (Agarwal et al. 2021).")
    if omitted_methods := [method for method in scores if method not in common_scores]:
        notes.append(f"Omitted, because they did not run on all of these tasks: {'; '.join(omitted_methods)}.")
    table = aggregates.tabulate_interquartile_means(common_scores)
    data = select_interval(table, "iqm").assign(panel="", series=table["method"], annotation="")
    plot = IntervalPlot("aggregates", data, "normalized final score (IQM)", limits=(0, 1))
    profiles = aggregates.tabulate_performance_profiles(common_scores).reset_index(drop=True)
    data = profiles[["method", "normalized_score"]].set_axis(["series", "position"], axis=1)
    data = data.join(select_interval(profiles, "fraction"))
    profile_plot = CurvePlot("performance-profiles", data, "fraction of runs above", "normalized final score")
    yield Section("Interquartile mean and performance profile", notes, "aggregates", table, [plot, profile_plot])

    baseline = cells.format_label(tuple(design.baselines.values()), cells.method_factors)
    if len(table := aggregates.tabulate_improvement_probabilities(scores, baseline)):
        labels = {"panel": "against " + table["against"], "series": table["method"], "annotation": ""}
        data = select_interval(table, "probability").assign(**labels)
        plot = IntervalPlot("improvement", data, "probability of improvement", reference=0.5, limits=(0, 1))
        note = "That a run of the method ends higher than a run of the other, on a random one of their common tasks."
        yield Section("Probability of improvement", [note], "improvement", table, [plot])


def _build_contrast_sections(design: PartDesign) -> Iterator[Section]:
    if len(table := contrasts.evaluate_contrasts(design.cells, design.analysis.contrasts)):
        plots = []
        for measure, rows in table.dropna(subset="effect").groupby("measure", sort=False):
            labels = {"panel": rows["conclusion"], "series": rows["contrast"], "annotation": ""}
            is_ratio, words = measure == "steps_ratio", measure.replace("_", " ").replace("tf", design.tf_name)
            label = f"{words} (below 1 is faster)" if is_ratio else f"difference in {words}"
            data = select_interval(rows, "effect").assign(**labels)
            plots.append(IntervalPlot(f"conclusions {measure}", data, label, float(is_ratio), is_colored=False))
        note = "A claim holds if the columns here and claim agree. Unclear means that the interval includes no effect."
        notes = list(filter(None, [design.analysis.description, note, _EFFECT_NOTE]))
        yield Section("Planned contrasts", notes, "conclusions", table, plots)
    if len(table := contrasts.compare_with_baselines(design.cells, design.baselines)):
        note = "Each cell against the one that has the baseline level of one factor, and is otherwise the same."
        yield Section("Comparisons", [note, _EFFECT_NOTE], "comparisons", table)
