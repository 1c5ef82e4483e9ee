"""The report's regression models."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pandas as pd

from resim_envs.study.report.content import Section
from resim_envs.study.report.design import PartDesign
from resim_envs.study.statistics.formula import Design, ModelTooLargeError, build_design, list_variables
from resim_envs.study.statistics.models import Fit, fit_linear, fit_logistic


def build_model_sections(design: PartDesign) -> Iterator[Section]:
    """Yield a logistic model of the solve rate, and linear models of the solving runs' TF and steps."""
    runs, measures = design.done_runs, design.cells.measures
    if "solved" not in measures:
        return
    for formula, rows, notes in _list_models(design, design.options.solve_model, design.analysis.solve_models):
        response = runs["solved"][rows.index].dropna()
        fit = _fit_model(design, fit_logistic, formula, rows, response)
        note = f"Logistic regression on {len(response)} runs: effects in log odds, and likelihood-ratio tests."
        model = f"solved ~ {formula}"
        yield Section(f"Solve rate: {model}", [note, *notes, *fit.notes], "solve-model", fit.table, model=model)

    responses = {design.tf_name: runs["tf"]} if "tf" in measures else {}
    if "steps_to_threshold" in measures:
        responses["log2(steps)"] = np.log2(runs["steps_to_threshold"])
    for name, values in responses.items():
        for formula, rows, notes in _list_models(design, design.options.speed_model, design.analysis.speed_models):
            response = values.where(runs["solved"] == 1)[rows.index].dropna()
            fit = _fit_model(design, fit_linear, formula, rows, response)
            notes = [f"Linear model on the {len(response)} solving runs with this measure; type III tests.", *notes]
            absent_labels = [
                design.cells.format_label(cell)
                for cell, cell_runs in design.cells.runs.items()
                if cell_runs.index[0] in rows.index and not cell_runs.index.isin(response.index).any()
            ]
            if absent_labels and len(response):
                notes.append(f"These cells have no such run: {'; '.join(absent_labels)}.")
            model = f"{name} ~ {formula}"
            yield Section(f"Learning speed: {model}", [*notes, *fit.notes], "speed-models", fit.table, model=model)


def _list_models(
    design: PartDesign, chosen_formula: str | None, planned_formulas: Sequence[str]
) -> Iterator[tuple[str, pd.DataFrame, list[str]]]:
    """Yield each formula to fit, with the variables of the runs that it applies to, and notes on that selection."""
    cells, rows, analysis = design.cells, design.planned_rows, design.analysis
    uses_analysis = list_variables(chosen_formula) & analysis.variables.keys() if chosen_formula else planned_formulas
    if len(rows) and uses_analysis:
        selection = "; ".join(f"{factor} is {', '.join(levels)}" for factor, levels in analysis.where.items())
        omitted_count = len(design.done_runs) - len(rows)
        notes = [f"Only where {selection}. {omitted_count} other runs are omitted."] if omitted_count else []
        for formula in [chosen_formula] if chosen_formula else planned_formulas:
            modeled_factors = {*analysis.where, *analysis.variable_factors, *list_variables(formula)}
            other_factors = [name for name in cells.varying if name not in modeled_factors and rows[name].nunique() > 1]
            yield chosen_formula or " + ".join([formula, *other_factors]), rows, notes
    elif formula := chosen_formula or " + ".join(cells.varying):
        yield formula, design.done_runs[cells.factors], []


def _fit_model(
    design: PartDesign, fit: Callable[[Design, np.ndarray], Fit], formula: str, rows: pd.DataFrame, response: pd.Series
) -> Fit:
    if response.empty:
        return Fit(None, ["No model is fitted."])
    try:
        return fit(build_design(formula, rows.loc[response.index], design.baselines), response.to_numpy())
    except ModelTooLargeError as error:
        return Fit(None, [f"No model is fitted: {error}."])
