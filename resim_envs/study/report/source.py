"""From a sweep's directory, a directory of runs or a table to `Results`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from resim_envs.study.factors import CODE, TASK, UNSET
from resim_envs.study.report import code_versions, judging
from resim_envs.study.report.results import NUMBER_COLUMNS, RESERVED_COLUMNS, Filter, Results, select_runs
from resim_envs.study.report.run_discovery import RunEntry, list_runs
from resim_envs.study.report.run_loader import RunData, load_run_data
from resim_envs.study.report.table_loader import read_table, truncate_table
from resim_envs.study.statistics.scoring import override_scoring, parse_scoring

MAX_LISTED_WARNINGS = 10


def read_source(
    source: Path, settings: Mapping[str, Any], budget: int | None, where: Filter, factors: Sequence[str] = ()
) -> Results:
    """Return the runs in `source` that `where` selects, truncated at `budget`.

    `settings` override the study's `Scoring`. `factors` are columns to keep even if they do not look like factors.
    """
    parse_scoring(settings)
    if source.is_dir():
        return _read_directory(source, settings, budget, where, [*factors, *where])
    if settings:
        option = next(iter(settings)).replace("_", "-")
        raise ValueError(f"--{option} needs the runs' directory: a table's runs are already judged")
    results = read_table(source, [*factors, *where])
    results.runs = select_runs(results.runs, where)
    if budget:
        truncate_table(results, budget)
    return results


def _read_directory(
    root: Path, settings: Mapping[str, Any], budget: int | None, where: Filter, required_factors: Sequence[str]
) -> Results:
    listing = list_runs(root, required_factors)
    entries = listing.entries
    levels = pd.DataFrame([entry.factors for entry in entries]).fillna(UNSET)
    runs = pd.DataFrame({"run": [entry.name for entry in entries], "part": [entry.part for entry in entries]})
    runs = runs.join(levels.rename(columns={name: f"flag_{name}" for name in (*RESERVED_COLUMNS, CODE)}))
    runs["seed"] = [entry.seed for entry in entries]
    runs = select_runs(runs, {column: texts for column, texts in where.items() if column != CODE})

    results = Results(listing.title, runs, listing.description, listing.analysis)
    rows: dict[int, dict[str, Any]] = {}
    code_levels: dict[int, str] = {}
    load_errors = []
    for part, part_runs in runs.groupby("part", sort=False):
        part_entries = {label: entries[label] for label in part_runs.index}
        loaded_runs, errors = _load_runs(part_entries, settings)
        load_errors += errors
        judgments = judging.judge_runs(loaded_runs, part_runs.get(TASK, pd.Series(UNSET, part_runs.index)), budget)
        rows |= {label: judgment.row for label, judgment in judgments.items()}
        results.histories |= {label: judgment.history for label, judgment in judgments.items() if judgment.history}
        part_levels, code_notes = code_versions.compare_code(loaded_runs)
        code_levels |= part_levels
        warnings = [f"Warning: a run is omitted, because {error}." for error in errors]
        warnings += [warning for judgment in judgments.values() for warning in judgment.warnings]
        if len(warnings) > MAX_LISTED_WARNINGS:
            warnings[MAX_LISTED_WARNINGS:] = [f"There are {len(warnings) - MAX_LISTED_WARNINGS} more such warnings."]
        rules = judging.describe_rules(judgments, part_runs.get(TASK), budget)
        results.notes[part] = [*listing.notes.get(part, ()), *rules, *code_notes, *warnings]

    if code_levels:
        runs.insert(len(runs.columns) - 1, CODE, pd.Series(code_levels).reindex(runs.index, fill_value=UNSET))
    measures = pd.DataFrame(rows.values(), list(rows), ["finished", "failed", "metric", *NUMBER_COLUMNS])
    runs = runs.join(measures.astype(dict.fromkeys(NUMBER_COLUMNS, float)))
    runs[["finished", "failed"]] = runs[["finished", "failed"]].eq(True)
    if load_errors and not runs["finished"].any():
        raise ValueError(load_errors[0])
    results.runs = select_runs(runs, {column: texts for column, texts in where.items() if column == CODE})
    return results


def _load_runs(entries: Mapping[int, RunEntry], settings: Mapping[str, Any]) -> tuple[dict[int, RunData], list[str]]:
    """Return the runs that can be read, and the errors of the others."""
    loaded_runs, errors = {}, []
    for label, entry in entries.items():
        scoring = override_scoring(entry.scoring, settings)
        try:
            loaded_runs[label] = load_run_data(entry, scoring)
        except (ValueError, OSError) as error:
            errors.append(str(error))
    return loaded_runs, errors
