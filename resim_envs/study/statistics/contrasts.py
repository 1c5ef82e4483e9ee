"""Tables of contrasts between cells: each cell against a baseline, and those that a study plans."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from resim_envs.study.factors import CODE, UNSET
from resim_envs.study.statistics.analysis import Contrast
from resim_envs.study.statistics.cells import Cells, CellWeights

EFFECT_NAMES = {"solved": "solve_rate", "tf": "tf", "steps_to_threshold": "steps_ratio", "final_score": "final_score"}


def compare_with_baselines(cells: Cells, baselines: Mapping[str, str]) -> pd.DataFrame:
    """Return a row for each pair of cells that differ in one factor, in which the second has the baseline level."""
    rows = []
    for factor, cell in itertools.product(cells.method_factors, cells.runs):
        baseline = cells.replace_levels(cell, {factor: baselines[factor]})
        if baseline not in cells.runs and CODE in cells.factors:
            baseline = cells.replace_levels(baseline, {CODE: UNSET})
        if baseline == cell or baseline not in cells.runs:
            continue
        row: dict[str, Any] = {"cell": cells.format_label(cell), "against": f"{factor}={baselines[factor]}"}
        notes = []
        for measure in cells.measures:
            effect = cells.estimate_effect({cell: 1, baseline: -1}, measure)
            row |= effect.estimate.to_columns(EFFECT_NAMES[measure])
            notes += [f"{EFFECT_NAMES[measure]} {effect.verdict}"] if effect.verdict in ("better", "worse") else []
            notes += [effect.note] if effect.note else []
        rows.append({**row, "note": "; ".join(dict.fromkeys(notes))})
    return pd.DataFrame(rows)


def evaluate_contrasts(cells: Cells, contrasts: Sequence[Contrast]) -> pd.DataFrame:
    """Return a row for each measure and each of `contrasts` whose cells have runs."""
    rows = []
    for contrast in contrasts:
        if weights := compute_cell_weights(cells, contrast):
            for measure in cells.measures:
                effect = cells.estimate_effect(weights, measure)
                claim = contrast.claim if measure in contrast.measures else ""
                rows.append(
                    {"conclusion": contrast.conclusion, "contrast": contrast.name, "measure": EFFECT_NAMES[measure]}
                    | effect.estimate.to_columns("effect")
                    | {"here": effect.verdict, "claim": claim, "note": effect.note}
                )
    return pd.DataFrame(rows)


def compute_cell_weights(cells: Cells, contrast: Contrast) -> CellWeights:
    """Return the weights of `contrast`, averaged over the conditions in which all of its cells have runs."""
    conditions: list[CellWeights] = []
    for level_weights in contrast.weights:
        if not level_weights.keys() <= set(cells.factors):
            continue
        combinations = [
            dict(zip(level_weights, levels, strict=True)) for levels in itertools.product(*level_weights.values())
        ]
        for cell in cells.runs:
            levels = cells.get_levels(cell)
            is_selected = all(levels.get(name, allowed[0]) in allowed for name, allowed in contrast.where.items())
            if is_selected and combinations[0].items() <= levels.items():
                weights = {
                    cells.replace_levels(cell, combination): math.prod(
                        level_weights[factor][level] for factor, level in combination.items()
                    )
                    for combination in combinations
                }
                conditions += [weights] if weights.keys() <= cells.runs.keys() else []
    mean_weights: CellWeights = defaultdict(float)
    for weights in conditions:
        for cell, weight in weights.items():
            mean_weights[cell] += weight / len(conditions)
    return {cell: weight for cell, weight in mean_weights.items() if abs(weight) > 1e-12}
