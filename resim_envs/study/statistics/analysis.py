"""A study's `[analysis]` table: the baselines, models and planned contrasts that its report uses."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from resim_envs.study.factors import format_level, normalize_column_name
from resim_envs.study.name_validation import require_known, validate_keys

MEASURES = ("solved", "tf", "steps_to_threshold", "final_score")

LevelWeights = dict[str, dict[str, float]]
"""A number for each level, by factor."""

_ANALYSIS_KEYS = {
    "description": str,
    "solve_model": str,
    "speed_models": list,
    "contrasts": list,
    "where": dict,
    "baselines": dict,
    "variables": dict,
}
_CONTRAST_KEYS: dict[str, type | tuple[type, ...]] = {
    "name": str,
    "conclusion": str,
    "claim": str,
    "measures": list,
    "weights": (dict, list),
    "where": dict,
}


@dataclasses.dataclass(frozen=True)
class Contrast:
    """A weighted sum of cells. A cell's weight is the product of its levels' weights.

    It is averaged over the entries of `weights`, and over the levels of the other factors that `where` allows. `claim`
    is the verdict, better or worse, that the study expects on `measures`.
    """

    name: str
    conclusion: str
    weights: list[LevelWeights]
    where: dict[str, list[str]]
    claim: str
    measures: list[str]


@dataclasses.dataclass(frozen=True)
class Analysis:
    """The models are fitted to the runs that `where` selects, with `variables` as additional numeric columns."""

    description: str
    where: dict[str, list[str]]
    baselines: dict[str, str]
    variables: dict[str, LevelWeights]
    solve_models: list[str]
    speed_models: list[str]
    contrasts: list[Contrast]

    @property
    def variable_factors(self) -> set[str]:
        """The factors that `variables` are computed from."""
        return {factor for weights in self.variables.values() for factor in weights}


def parse_analysis(table: Mapping[str, Any]) -> Analysis:
    """Validate an `[analysis]` table, which may be empty. Raises `ValueError`, naming the key."""
    validate_keys(table, _ANALYSIS_KEYS, "analysis")
    if not all(isinstance(formula, str) for formula in table.get("speed_models", ())):
        raise ValueError(f"speed_models must be a list of formulas in quotes, not {table['speed_models']!r:.80}")
    return Analysis(
        table.get("description", ""),
        _parse_levels(table.get("where", {})),
        {factor: levels[0] for factor, levels in _parse_levels(table.get("baselines", {})).items()},
        {name: _parse_weights(weights) for name, weights in table.get("variables", {}).items()},
        [table["solve_model"]] if "solve_model" in table else [],
        table.get("speed_models", []),
        [_parse_contrast(contrast) for contrast in table.get("contrasts", ())],
    )


def _parse_contrast(table: Any) -> Contrast:
    validate_keys(table, _CONTRAST_KEYS, "a contrast")
    if not (table.get("name") and (weights := table.get("weights"))):
        raise ValueError(f"a contrast needs a name and weights; got {table!r:.80}")
    if "claim" in table:
        require_known(table["claim"], ("better", "worse"), "claim")
    for measure in table.get("measures", ()):
        require_known(str(measure), MEASURES, "measure")
    return Contrast(
        table["name"],
        table.get("conclusion", ""),
        [_parse_weights(entry) for entry in (weights if isinstance(weights, list) else [weights])],
        _parse_levels(table.get("where", {})),
        table.get("claim", ""),
        table.get("measures", list(MEASURES)),
    )


def _parse_levels(table: Mapping[str, Any]) -> dict[str, list[str]]:
    levels = {}
    for name, values in table.items():
        factor = normalize_column_name(name)
        values = values if isinstance(values, list) else [values]
        if not values or not all(isinstance(value, str | int | float) for value in values):
            raise ValueError(f"{name} must be a level or a list of levels, not {values!r:.80}")
        levels[factor] = [format_level(factor, value) for value in values]
    return levels


def _parse_weights(table: Any) -> LevelWeights:
    is_valid = isinstance(table, dict) and all(
        isinstance(weights, dict) and weights and all(type(weight) in (int, float) for weight in weights.values())
        for weights in table.values()
    )
    if not (is_valid and table):
        raise ValueError(f'weights must be like {{ algo = {{ sg = 1, "sg+" = -1 }} }}, not {table!r:.80}')
    return {normalize_column_name(factor): weights for factor, weights in table.items()}
