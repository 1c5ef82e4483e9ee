"""Tables as terminal text, Markdown, LaTeX and CSV. In each format, users' text stays text."""

import math
import re
from collections.abc import Callable

import pandas as pd
from tabulate import tabulate

_COUNT_COLUMNS = {"runs", "failed", "unfinished", "solved", "reached", "tasks", "df", "median_steps"}
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*-`'"}  # options of `\\`, and ligatures
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}"}
)
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|~&$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "'")


def replace_control_characters(text: str) -> str:
    """Return `text` on one line, and without characters that would control a terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def format_table(table: pd.DataFrame, is_precise: bool, escape: Callable[[str], str] = str) -> pd.DataFrame:
    """Return `table` as text, with `NAME`, `NAME_low` and `NAME_high` in one column as `value [low, high]`.

    Numbers have four decimals if `is_precise`, and else three significant digits. `escape` applies to the other values.
    """
    numeric_columns = list(table.select_dtypes("number"))
    bounds = {name: (f"{name}_low", f"{name}_high") for name in numeric_columns if f"{name}_low" in numeric_columns}
    columns = {}
    for name in table.columns.drop([column for pair in bounds.values() for column in pair]):
        if name not in numeric_columns:
            columns[name] = [escape(replace_control_characters(str(value))) for value in table[name]]
            continue
        columns[name] = []
        for values in table[[name, *bounds.get(name, ())]].to_numpy(float):
            value, *interval = (_format_number(name, number, is_precise) for number in values)
            has_interval = interval and math.isfinite(values[1])
            columns[name].append(f"{value} [{', '.join(interval)}]" if has_interval else value)
    return pd.DataFrame(columns)


def _format_number(column: str, value: float, is_precise: bool) -> str:
    if not math.isfinite(value):
        return "-" if math.isnan(value) else "not reached"
    if column == "p_value" and value < 0.00005:
        return "<0.0001"
    if column in _COUNT_COLUMNS:
        return f"{value:,.0f}"
    decimal_count = 4 if is_precise else min(max(2 - math.floor(math.log10(abs(value) + 1e-4)), 0), 3)
    return f"{value:z,.{decimal_count}f}"


def get_alignments(table: pd.DataFrame, formatted_table: pd.DataFrame) -> list[str]:
    """Return "right" for each numeric column of `formatted_table`, which is from `table`, and "left" for the others."""
    return ["right" if pd.api.types.is_numeric_dtype(table[name]) else "left" for name in formatted_table]


def render_plain_text(table: pd.DataFrame) -> str:
    """Return aligned columns for a terminal."""
    text = format_table(table, is_precise=True)
    return tabulate(text.to_numpy().tolist(), list(text), "plain", disable_numparse=True)


def render_markdown(table: pd.DataFrame, is_precise: bool) -> str:
    """Return a GitHub-flavored table."""
    text = format_table(table, is_precise, lambda value: _MARKDOWN_SYNTAX.sub(r"\\\g<0>", value))
    headers, alignments = [name.replace("_", " ") for name in text], get_alignments(table, text)
    return tabulate(text.to_numpy().tolist(), headers, "pipe", disable_numparse=True, colalign=alignments) + "\n"


def render_latex(table: pd.DataFrame, is_precise: bool) -> str:
    """Return a `tabular` environment that needs the package booktabs."""
    text = format_table(table, is_precise, lambda value: value.translate(_LATEX_ESCAPES))
    alignments = get_alignments(table, text)
    for name, alignment in zip(text, alignments, strict=True):
        if alignment == "right":
            text[name] = text[name].str.replace(r"-(?=\d)|<", r"$\g<0>$", regex=True)
    text.columns = [name.replace("_", " ") for name in text]
    return text.to_latex(index=False, column_format="".join(alignment[0] for alignment in alignments))


def render_csv(table: pd.DataFrame) -> str:
    """Return CSV text, in which an apostrophe precedes any text that a spreadsheet would run as a formula."""

    def escape(value: object) -> object:
        is_formula = isinstance(value, str) and value.startswith(_FORMULA_PREFIXES)
        return f"'{value}" if is_formula and not re.fullmatch(r"[+-]?[\d.]+(e[+-]?\d+)?", str(value)) else value

    text_columns = {name: table[name].map(escape) for name in table if not pd.api.types.is_numeric_dtype(table[name])}
    return table.assign(**text_columns).to_csv(index=False, float_format="%.12g", lineterminator="\n")
