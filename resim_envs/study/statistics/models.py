"""Logistic regression with likelihood-ratio tests, and a linear model with type III tests."""

import dataclasses
import math
import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import linalg, optimize, sparse, stats
from statsmodels.genmod.families import Binomial
from statsmodels.genmod.generalized_linear_model import GLM
from statsmodels.regression.linear_model import OLS
from statsmodels.stats.diagnostic import het_breuschpagan
from statsmodels.tools.sm_exceptions import PerfectSeparationWarning

from resim_envs.study.statistics.formula import CONSTANT, Design

_EFFECT_COLUMNS = ["effect", "effect_low", "effect_high", "std_error"]


@dataclasses.dataclass(frozen=True)
class Fit:
    """A table with a row for each term and effect, or None if the model cannot be fitted, and notes on the fit."""

    table: pd.DataFrame | None
    notes: list[str]


def fit_logistic(design: Design, solved: np.ndarray) -> Fit:
    """Return effects in log odds with 95% Wald intervals, and a likelihood-ratio test of each.

    Under perfect separation, effects without a finite estimate are NaN; the tests are those of the limit.
    """
    if solved.min() == solved.max():
        subject = "All" if solved[0] else "None of the"
        return Fit(None, [f"{subject} {len(solved)} runs solve, so there is no difference for a model to explain."])
    likelihood, effects, errors = _maximize_likelihood(design.matrix.to_numpy(), solved)
    margins = stats.norm.ppf(0.975) * errors
    estimates = pd.DataFrame(
        np.c_[effects, effects - margins, effects + margins, errors], design.matrix.columns, _EFFECT_COLUMNS
    )

    def test_columns(columns: list[str]) -> dict[str, float]:
        if columns == [CONSTANT]:
            return {"df": 1}
        ratio = max(
            0.0, 2 * (likelihood - _maximize_likelihood(design.matrix.drop(columns=columns).to_numpy(), solved)[0])
        )
        return {"df": len(columns), "lr_chi2": ratio, "p_value": stats.chi2.sf(ratio, len(columns))}

    notes = _describe_dropped(design)
    if unbounded := list(design.matrix.columns[np.isnan(effects)]):
        notes.append(
            "Perfect separation: some groups of runs all solve or all fail, so these effects have no finite estimate: "
            f"{', '.join(unbounded)}. Their likelihood ratios stand, but the p-values are rough."
        )
    return Fit(_build_table(design, estimates, test_columns), notes)


def _maximize_likelihood(matrix: np.ndarray, solved: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the supremum of the log-likelihood, the effects and their standard errors.

    Separated runs are fitted perfectly in the limit, so they add nothing to the likelihood. The others fix the
    effects in the span of their rows, and no more.
    """
    rows, counts = np.unique(np.c_[matrix, solved], axis=0, return_counts=True)
    matrix, solved = rows[:, :-1], rows[:, -1]
    overlapping = ~_find_separated_rows(matrix, solved)
    unknown = np.full(matrix.shape[1], math.nan)
    if not overlapping.any():
        return 0.0, unknown, unknown
    span = linalg.orth(matrix[overlapping].T)
    with warnings.catch_warnings():
        # The separated runs are gone, so statsmodels' guess at separation can only be a false alarm.
        warnings.simplefilter("ignore", PerfectSeparationWarning)
        fit = GLM(solved[overlapping], matrix[overlapping] @ span, Binomial(), freq_weights=counts[overlapping]).fit(
            tol=1e-12
        )
    is_identified = np.isclose((span**2).sum(axis=1), 1, rtol=0, atol=1e-9)
    errors = np.sqrt(np.diag(span @ fit.cov_params() @ span.T))
    return float(fit.llf), np.where(is_identified, span @ fit.params, unknown), np.where(is_identified, errors, unknown)


def _find_separated_rows(matrix: np.ndarray, solved: np.ndarray) -> np.ndarray:
    """Return a mask of the largest set of rows that a hyperplane classifies strictly, with none misclassified."""
    row_count, column_count = matrix.shape
    signed = matrix / np.maximum(np.abs(matrix).max(axis=0), 1e-300) * (2 * solved - 1)[:, None]
    solution = optimize.linprog(
        c=np.r_[np.zeros(column_count), -np.ones(row_count)],
        A_ub=sparse.hstack([sparse.csr_array(-signed), sparse.eye_array(row_count)]),
        b_ub=np.zeros(row_count),
        bounds=[(None, None)] * column_count + [(0, 1)] * row_count,
    )
    return solution.x[column_count:] > 0.5


def fit_linear(design: Design, response: np.ndarray) -> Fit:
    """Return effects with 95% intervals, type III sums of squares and F tests, and notes on the residuals."""
    run_count, column_count = design.matrix.shape
    if run_count < column_count + 2:
        return Fit(None, [f"{run_count} runs are too few for {column_count} effects, so no model is fitted."])
    fit = OLS(response, design.matrix).fit()
    if fit.ssr <= 1e-20 * max(float(response @ response), 1.0):
        return Fit(None, ["The runs do not vary within the model's groups, so there is no error to test against."])
    estimates = pd.DataFrame(np.c_[fit.params, fit.conf_int(), fit.bse], design.matrix.columns, _EFFECT_COLUMNS)

    def test_columns(names: list[str]) -> dict[str, float]:
        result = fit.f_test(np.eye(column_count)[design.matrix.columns.get_indexer(names)])
        f_value, df = float(result.fvalue), len(names)
        return {"sum_sq": f_value * df * fit.scale, "df": df, "f_value": f_value, "p_value": float(result.pvalue)}

    table = _build_table(design, estimates, test_columns)
    table.loc[len(table), ["term", "sum_sq", "df"]] = "(residuals)", fit.ssr, fit.df_resid
    checks = {"Shapiro-Wilk (normality)": stats.shapiro(fit.resid).pvalue} if run_count <= 5000 else {}
    if column_count > 1 and np.ptp(fit.resid**2) > 1e-9 * fit.scale:
        checks["Breusch-Pagan (equal variance)"] = het_breuschpagan(fit.resid, design.matrix)[1]
    warning = " This assumption is in doubt, and the intervals and p-values with it."
    notes = [f"{name}: p = {p_value:.4f}.{warning if p_value < 0.05 else ''}" for name, p_value in checks.items()]
    return Fit(table, _describe_dropped(design) + notes)


def _build_table(
    design: Design, estimates: pd.DataFrame, test_columns: Callable[[list[str]], dict[str, float]]
) -> pd.DataFrame:
    """Return a row for each effect; a term of several effects gets a row before them for its joint test."""
    rows = []
    for term, columns in {CONSTANT: [CONSTANT], **design.terms}.items():
        if len(columns) > 1:
            rows.append({"term": term, **test_columns(columns)})
        rows += [{"term": column, **estimates.loc[column], **test_columns([column])} for column in columns]
    return pd.DataFrame(rows)


def _describe_dropped(design: Design) -> list[str]:
    return [f"Dropped, because these runs cannot identify them: {', '.join(design.dropped)}."] if design.dropped else []
