"""From a model formula to a design matrix, with patsy. A formula is parsed, and never evaluated as code."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import patsy

from resim_envs.study.name_validation import require_known

CONSTANT = "(constant)"
MAX_COLUMNS = 200


class ModelTooLargeError(ValueError):
    """The formula has more than `MAX_COLUMNS` effects on these data."""

    def __init__(self) -> None:
        super().__init__(f"it has over {MAX_COLUMNS} effects; choose fewer --factors, or a simpler formula")


@dataclasses.dataclass(frozen=True)
class Design:
    """Linearly independent columns, the columns of each term, and the terms or columns that the data cannot carry."""

    matrix: pd.DataFrame
    terms: dict[str, list[str]]
    dropped: list[str]


@dataclasses.dataclass(frozen=True)
class _Coding:
    """A contrast for patsy whose column names say what a level is compared with. The first level is the baseline."""

    is_sum: bool

    def code_with_intercept(self, levels: list[str]) -> patsy.ContrastMatrix:
        return patsy.Treatment().code_with_intercept(levels)

    def code_without_intercept(self, levels: list[str]) -> patsy.ContrastMatrix:
        contrast, reference = (patsy.Sum(omit=0), "the mean") if self.is_sum else (patsy.Treatment(), levels[0])
        suffixes = [f"[{level} vs {reference}]" for level in levels[1:]]
        return patsy.ContrastMatrix(contrast.code_without_intercept(levels).matrix, suffixes)


def list_variables(formula: str) -> set[str]:
    """Return the names of the variables that `formula` uses."""
    return {_parse_variable(factor.code)[1] for term in _parse_terms(formula) for factor in term.factors}


def build_design(formula: str, data: pd.DataFrame, baselines: Mapping[str, str]) -> Design:
    """Return patsy's design matrix for `formula`, without each column that those before it already span.

    Numeric variables enter as they are. A factor is coded against its baseline, `Sum(factor)` against the mean, and
    `Linear(factor)` takes the levels as numbers.
    """
    terms = _parse_terms(formula)
    lookups: dict[tuple[str, str], patsy.LookupFactor] = {}
    values: dict[str, Any] = {}
    for code in dict.fromkeys(factor.code for term in terms for factor in term.factors):
        if (variable := _parse_variable(code)) not in lookups:
            coding, name = variable
            key = f"{coding or 'C'}({name})" if name in values else name
            lookups[variable], values[key] = _create_lookup(key, coding, name, data, baselines)
    terms = [patsy.Term([lookups[_parse_variable(factor.code)] for factor in term.factors]) for term in terms]
    level_counts = {key: len(set(column)) if column.dtype == object else 1 for key, column in values.items()}
    if any(math.prod(level_counts[factor.name()] for factor in term.factors) > 10 * MAX_COLUMNS for term in terms):
        raise ModelTooLargeError
    if not values:
        return Design(pd.DataFrame({CONSTANT: np.ones(len(data))}), {}, [])
    matrix = patsy.dmatrix(patsy.ModelDesc([], terms), values, NA_action="raise")
    if matrix.shape[1] > MAX_COLUMNS:
        raise ModelTooLargeError
    return _drop_dependent_columns(matrix, sorted(terms, key=lambda term: len(term.factors)))


def _parse_terms(formula: str) -> list[patsy.Term]:
    if len(formula) > 2000 or formula.count("*") > 8:
        raise ValueError("the formula is too large: it may have 2,000 characters, and 8 of them *")
    try:
        terms = patsy.ModelDesc.from_formula(formula).rhs_termlist
    except (patsy.PatsyError, SyntaxError, RecursionError) as error:
        raise ValueError(f"cannot read the formula {formula!r}: {getattr(error, 'message', error)}") from None
    if patsy.INTERCEPT not in terms:
        raise ValueError(f"the formula {formula!r} removes the constant, which every model here keeps")
    return terms


def _parse_variable(code: str) -> tuple[str, str]:
    """Return the coding, which is "", "Sum" or "Linear", and the name."""
    # patsy puts a space after a leading digit of a name.
    match = re.fullmatch(r"(?:(Sum|Linear|C)\((\w+)\))|(\w+)", code.replace(" ", ""))
    if match is None:
        raise ValueError(f"{code!r} cannot stand in a formula; write a factor, Sum(factor) or Linear(factor)")
    return ("" if match[1] in (None, "C") else match[1]), match[2] or match[3]


def _create_lookup(
    key: str, coding: str, name: str, data: pd.DataFrame, baselines: Mapping[str, str]
) -> tuple[patsy.LookupFactor, np.ndarray]:
    require_known(name, data.columns, "variable")
    column = data[name]
    if coding == "Linear" or pd.api.types.is_numeric_dtype(column):
        numbers = pd.to_numeric(column, errors="coerce").astype(float)
        if len(invalid := column[~np.isfinite(numbers)]):
            raise ValueError(f"Linear({name}) needs numbers, but {name} has the level {invalid.iloc[0]!r}")
        return patsy.LookupFactor(key), numbers.to_numpy()
    baseline = baselines[name] if (column == baselines.get(name)).any() else column.iloc[0]
    levels = (baseline, *sorted(set(column) - {baseline}))
    lookup = patsy.LookupFactor(key, force_categorical=True, contrast=_Coding(coding == "Sum"), levels=levels)
    return lookup, column.to_numpy(object)


def _drop_dependent_columns(matrix: patsy.DesignMatrix, terms: list[patsy.Term]) -> Design:
    distinct_rows, info = np.unique(np.asarray(matrix), axis=0), matrix.design_info
    distinct_rows /= np.maximum(np.abs(distinct_rows).max(axis=0), 1e-300)
    names = [CONSTANT, *info.column_names[1:]]
    independent, term_columns, dropped = [0], {}, []
    for term in terms[1:]:
        indices = range(len(names))[info.term_slices[term]]
        for index in indices:
            if np.linalg.matrix_rank(distinct_rows[:, [*independent, index]]) > len(independent):
                independent.append(index)
        if columns := [names[index] for index in indices if index in independent]:
            term_columns[term.name()] = columns
        dropped += [names[index] for index in indices if index not in independent] if columns else [term.name()]
    frame = pd.DataFrame(np.asarray(matrix)[:, independent], columns=[names[index] for index in independent])
    return Design(frame, term_columns, dropped)
