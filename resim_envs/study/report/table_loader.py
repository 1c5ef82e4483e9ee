"""Reading a table with a row for each run, as a spreadsheet saves it."""

import csv
import difflib
import io
import re
from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd

from resim_envs.study.definition import MAX_RUNS
from resim_envs.study.factors import DEFAULT_FACTORS, DEFAULT_PART, TASK, UNSET, format_level, normalize_column_name
from resim_envs.study.files import read_text
from resim_envs.study.report.results import NUMBER_COLUMNS, RESERVED_COLUMNS, Results, list_factors
from resim_envs.study.statistics.cells import get_done_mask

MAX_COLUMNS = 200
MAX_TITLE_LINES = 50

_BOOLEANS = dict.fromkeys(("true", "yes", "y", "t"), "1") | dict.fromkeys(("false", "no", "n", "f"), "0")
_MISSING_VALUES = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "\u2014")
_MINUS_SIGNS = str.maketrans("\u2212\u2013", "--")
_COUNT_COLUMNS = ("transitions", "first_hit", "steps_to_threshold")
_RESULT_COLUMNS = {"solved", "final_score"}
_NAMED_TF = re.compile(r"tf_?(\d{1,9})")


def read_table(path: Path, required_factors: Collection[str] = ()) -> Results:
    """Read a table of runs. An unknown column is a factor if it looks like one, or is in `required_factors`.

    Raises `ValueError`, naming the line and the value, for anything that could be misread.
    """
    try:
        fields = _read_fields(read_text(path, limit_mb=50))
        runs, ignored_columns = _parse_runs(fields, required_factors)
    except (ValueError, csv.Error) as error:
        raise ValueError(str(error) if str(path) in str(error) else f"{path}: {error}") from None
    notes = [f"The column {name} is ignored; if it is a factor, add it to --factors." for name in ignored_columns]
    for name in list_factors(runs):
        levels = runs[name].drop_duplicates()
        numbers = pd.to_numeric(levels, errors="coerce")
        spellings = levels.str.lower().where(numbers.isna(), numbers.astype(str))
        if len(similar_levels := levels[spellings.duplicated(keep=False)]):
            notes.append(
                f"Warning: {name} has separate levels that differ only in spelling: {', '.join(similar_levels)}."
            )
    return Results(path.stem, runs.reset_index(drop=True), notes={part: list(notes) for part in runs["part"].unique()})


def _find_header(text: str) -> tuple[list[str], int, str]:
    """Return the column names, line index and separator of the widest line that names one of `_RESULT_COLUMNS`."""
    candidates = []
    for index, line in enumerate(text.split("\n", MAX_TITLE_LINES)[:MAX_TITLE_LINES]):
        for separator in ",;\t|":
            header = list(map(normalize_column_name, next(csv.reader([line], delimiter=separator), [])))
            if _RESULT_COLUMNS.intersection(header):
                candidates.append((header, index, separator))
    if not candidates:
        actual = f"its first line is {text.strip().splitlines()[0][:80]!r}" if text.strip() else "it is empty"
        raise ValueError(f"there is no header with the column solved or final_score, as in task,algo,solved; {actual}")
    return max(candidates, key=lambda candidate: sum(map(bool, candidate[0])))


def _read_fields(text: str) -> pd.DataFrame:
    """Return the named columns as text, by line number."""
    header, header_index, separator = _find_header(text)
    _validate_header(header)
    body = "".join(text.split("\n", header_index + 1)[header_index + 1 :])
    reader = csv.reader(io.StringIO(body), delimiter=separator, skipinitialspace=True)
    rows = {}
    for row in reader:
        if "".join(row).strip():
            rows[header_index + 1 + reader.line_num] = row
    if not 0 < len(rows) <= MAX_RUNS:
        raise ValueError(f"it has {len(rows):,} rows, but needs 1 to {MAX_RUNS:,} rows")
    indices = {name: index for index, name in enumerate(header) if name}
    for line_number, row in rows.items():
        if len(row) <= max(indices.values()) or "".join(row[len(header) :]).strip():
            raise ValueError(
                f"line {line_number}: {len(row)} fields under {len(header)} columns; "
                "is the file truncated, is this line no run, or does a value contain the separator?"
            )
    columns = {name: [row[index].strip().removeprefix("'") for row in rows.values()] for name, index in indices.items()}
    return pd.DataFrame(columns, index=list(rows))


def _validate_header(header: list[str]) -> None:
    if len(header) > MAX_COLUMNS:
        raise ValueError(f"it has {len(header):,} columns, and the limit is {MAX_COLUMNS}")
    names = ["tf" if _NAMED_TF.fullmatch(name) else name for name in header if name]
    known_names = (*DEFAULT_FACTORS, "solved", "tf24", "steps_to_threshold", "finished")
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"it has {names.count(name)} columns named {name}; keep one")
        closest = difflib.get_close_matches(name, [known for known in known_names if known not in header], 1, 0.75)
        if closest and name not in (*known_names, *RESERVED_COLUMNS):
            raise ValueError(f"it has a column {name!r} but no {closest[0]!r}; correct it, or rename it clearly")


def _parse_runs(fields: pd.DataFrame, required_factors: Collection[str]) -> tuple[pd.DataFrame, list[str]]:
    """Return the table of runs, and the columns of `fields` that are not in it."""
    for match in filter(None, map(_NAMED_TF.fullmatch, fields.columns)):
        fields = fields.rename(columns={match[0]: "tf"}).assign(threshold=fields.get("threshold", match[1]))
    runs = pd.DataFrame({"run": fields.get("run", "line " + fields.index.astype(str))}, index=fields.index)
    runs["part"] = fields["part"].replace("", DEFAULT_PART) if "part" in fields else DEFAULT_PART
    ignored_columns = []
    for name in [*list_factors(fields), *fields.columns.intersection(["seed"])]:
        if name in (*DEFAULT_FACTORS, "seed", *required_factors) or _is_factor(fields, name):
            runs[name] = _parse_levels(fields[name])
        else:
            ignored_columns.append(name)
    for name, default in (("finished", True), ("failed", False)):
        runs[name] = _parse_booleans(fields[name]) == 1 if name in fields else default
    fields = fields[get_done_mask(runs)]
    if "metric" in fields:
        runs["metric"] = fields["metric"].mask(fields["metric"] == "")
    for name in (name for name in NUMBER_COLUMNS if name in fields):
        if name != "solved":
            runs[name] = _parse_numbers(fields[name])
        else:  # A run without a threshold has no verdict.
            runs[name] = _parse_booleans(fields[name][(fields[name] != "") | (fields.get("threshold") != "")])
    return runs.assign(solved=runs.get("solved", np.nan)), ignored_columns


def _is_factor(fields: pd.DataFrame, name: str) -> bool:
    """Comments and identifiers must not split the cells. Only a report's `runs.csv` has both part and finished."""
    if (fields[name] == "").any():
        return False
    if {"part", "finished"} <= set(fields):
        return True
    return not set(DEFAULT_FACTORS) <= set(fields) and not (len(fields) > 4 and fields[name].is_unique)


def _parse_levels(column: pd.Series) -> pd.Series:
    """Return text as it is, and the agents' own task names, algos, weights and booleans in one spelling."""
    column = column.replace("", UNSET)
    if column.name == "icm_weight":
        weights = _parse_numbers(column[column != UNSET])
        return weights.map(lambda weight: format_level("", None if np.isnan(weight) else weight)).reindex(
            column.index, fill_value=UNSET
        )
    if column.name == "seed":
        return column.str.replace(r"(?<=\d)[.,]0+$", "", regex=True)
    normalized = column.str.lower().str.translate(_MINUS_SIGNS)
    if column.name == TASK:
        normalized = normalized.str.replace(r"^exp\.? ?(?=\d$)", "exp", regex=True)
    pattern = {TASK: r"exp\d", "algo": r"s?g?[+-]?|none|her|uniform"}.get(str(column.name), "true|false")
    column = column.mask(normalized.str.fullmatch(pattern), normalized)
    return column.map({text: format_level(str(column.name), text) for text in column.unique()})


def _parse_booleans(column: pd.Series) -> pd.Series:
    numbers = pd.to_numeric(column.str.lower().replace(_BOOLEANS).str.replace(",", "."), errors="coerce")
    _require_valid(column, numbers.isin([0, 1]), "1 or 0, true or false, yes or no")
    return numbers.astype(float)


def _parse_numbers(column: pd.Series) -> pd.Series:
    """Return the numbers in `column`, which may have a decimal comma, grouped digits or a percent sign."""
    text = column.str.translate(_MINUS_SIGNS).str.replace("[ \u00a0\u202f'_](?=[0-9]{3}|%)", "", regex=True)
    # A separator groups digits where the other one follows as the decimal mark, or where the number is an integer.
    is_count = column.name in _COUNT_COLUMNS
    for separator, decimal_mark in (",.", ".,"):
        pattern = rf"[+-]?[1-9]\d{{0,2}}(?:[{separator}]\d{{3}})+(?:[{decimal_mark}]\d+){'?' * is_count}"
        text = text.mask(text.str.fullmatch(pattern), text.str.replace(separator, ""))
    is_ambiguous = text.str.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}")
    _require_valid(column, ~is_ambiguous, "a decimal point, and no thousands separator")
    numbers = pd.to_numeric(text.str.removesuffix("%").str.replace(",", "."), errors="coerce").astype(float)
    numbers = numbers.mask(text.str.endswith("%"), numbers / 100)
    is_valid, expected = np.isfinite(numbers), "a number like 1234.5"
    if is_count:
        is_valid, expected = is_valid & (numbers > 0), "a positive count"
    elif column.name == "tf":
        is_valid, expected = numbers.between(0, 1), "a fraction from 0 to 1"
    _require_valid(column, is_valid | text.str.lower().isin(_MISSING_VALUES), f"{expected}, or nothing")
    return numbers


def _require_valid(column: pd.Series, is_valid: pd.Series, expected: str) -> None:
    for line_number, value in column[~is_valid].items():
        raise ValueError(f"line {line_number}: {column.name} is {value[:40]!r}; write {expected}")


def truncate_table(results: Results, budget: int) -> None:
    """Judge the runs of a table at a smaller `budget`, as far as its columns allow, and add a note on the limits."""
    runs, is_done = results.runs.copy(), get_done_mask(results.runs)
    if "first_hit" not in runs and "steps_to_threshold" not in runs:
        raise ValueError("--budget needs the column first_hit or steps_to_threshold, or else the runs' directory")
    steps = runs.get("steps_to_threshold", runs.get("first_hit"))
    if "first_hit" in runs:  # One epoch at the threshold solves only where the score is the training return.
        steps = steps.mask(
            runs.reindex(columns=["metric"])["metric"].isin(["primary_return", np.nan]), runs["first_hit"]
        )
    if "transitions" in runs and (shortest := runs["transitions"][steps.isna() & runs["finished"]].min()) < budget:
        raise ValueError(f"--budget {budget:,} is more than the {shortest:,.0f} transitions that some runs had")
    runs["solved"] = (steps <= budget).astype(float).where(runs["solved"].notna())
    for name in runs.columns.intersection(["first_hit", "steps_to_threshold"]):
        runs[name] = runs[name].where(runs[name] <= budget)
    if "seconds_to_threshold" in runs:
        runs["seconds_to_threshold"] = runs["seconds_to_threshold"].where(
            runs.get("steps_to_threshold", steps) <= budget
        )
    runs["transitions"] = pd.Series(float(budget), runs.index).where(is_done)
    results.runs = runs.drop(columns=["tf", "final_score", "seconds"], errors="ignore")
    for notes in results.notes.values():
        notes.append(
            f"Runs are truncated at {budget:,} transitions, and solve if they reached the threshold by then. "
            "A table cannot tell their final score or their TF at that point; the runs' directory can."
        )
