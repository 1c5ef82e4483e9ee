"""The design of one part's analysis: its cells, their baselines, and the study's planned models and contrasts."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from resim_envs.study.definition import load_study
from resim_envs.study.factors import CODE, UNSET
from resim_envs.study.name_validation import require_known
from resim_envs.study.report.results import Results, list_factors, match_levels
from resim_envs.study.statistics.analysis import Analysis, parse_analysis
from resim_envs.study.statistics.cells import Cell, Cells, get_done_mask

DEFAULT_ANALYSIS = "thesis"
"""The shipped study whose analysis applies to runs of its design, if they come with none."""


@dataclasses.dataclass(frozen=True)
class ReportOptions:
    """What the user chose instead of the defaults. `baselines` are as typed, and `analysis` names a study."""

    factors: Sequence[str] | None = None
    baselines: Mapping[str, str] = dataclasses.field(default_factory=dict)
    analysis: str | None = None
    solve_model: str | None = None
    speed_model: str | None = None


class PartDesign:
    """The `runs` of one part, of which `done_runs` enter the statistics and `planned_rows` the analysis's models."""

    def __init__(self, runs: pd.DataFrame, results: Results, options: ReportOptions) -> None:
        for name in [*(options.factors or ()), *options.baselines]:
            require_known(name, list_factors(results.runs), "factor")
        factors = [name for name in options.factors or list_factors(runs) if (runs[name] != UNSET).any()]
        self.runs, self.done_runs, self.options = runs, runs[get_done_mask(runs)], options
        self.cells = Cells(runs, factors)
        analysis_table = _load_analysis(options.analysis) if options.analysis else results.analysis
        self.analysis = parse_analysis(analysis_table or self._get_default_analysis())
        self.planned_rows = _select_rows(self.done_runs[factors], self.analysis)
        chosen_baselines = {name: match_levels(results.runs, name, text)[0] for name, text in options.baselines.items()}
        self.baselines: dict[str, str] = {}
        for name in factors:
            levels = list(runs[name].unique())
            preferred_levels = (chosen_baselines.get(name), self.analysis.baselines.get(name), UNSET, *levels)
            self.baselines[name] = next(str(level) for level in preferred_levels if level in levels)
        thresholds = self.done_runs["threshold"].dropna().unique() if "threshold" in runs else []
        self.tf_name = f"TF{thresholds[0]:g}" if len(thresholds) == 1 else "TF"

        named_factors = [name for name in ("algo", "method") if name in self.cells.varying]
        self._series_factors = [*named_factors, CODE] if named_factors else self.cells.method_factors
        self._panel_factors = [name for name in self.cells.varying if name not in self._series_factors]

    def _get_default_analysis(self) -> dict[str, Any]:
        """Return the default analysis if the runs have its factors, and several levels of the first."""
        analysis = parse_analysis(table := _load_analysis(DEFAULT_ANALYSIS))
        rows = _select_rows(self.done_runs[self.cells.factors], analysis)
        return table if len(rows) and rows[next(iter(analysis.where))].nunique() > 1 else {}

    def get_series_label(self, cell: Cell) -> str:
        """Return the name of the line or the color that `cell` has in figures."""
        if not self.cells.method_factors:
            return self.cells.format_label(cell, ["algo", "method"]).replace(UNSET, "all runs")
        return self.cells.format_label(cell, [name for name in self._series_factors if name in self.cells.varying])

    def get_panel_label(self, cell: Cell) -> str:
        """Return the name of the condition that figures group `cell` under; empty if there is only one."""
        return self.cells.format_label(cell, self._panel_factors) if self._panel_factors else ""


@functools.cache
def _load_analysis(study_name: str) -> dict[str, Any]:
    return load_study(study_name).analysis


def _select_rows(levels: pd.DataFrame, analysis: Analysis) -> pd.DataFrame:
    """Return the rows of `levels` that `analysis` selects, with its variables; none if they lack a factor."""
    if not {*analysis.where, *analysis.variable_factors} <= set(levels):
        return levels[:0]
    for factor, accepted_levels in analysis.where.items():
        levels = levels[levels[factor].isin(accepted_levels)]
    variables = {
        name: pd.DataFrame({factor: levels[factor].map(values) for factor, values in weights.items()})
        .astype(float)
        .fillna(0)
        .prod(axis=1)
        for name, weights in analysis.variables.items()
    }
    return levels.assign(**variables)
