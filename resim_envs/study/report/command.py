"""The command line of `resim report`."""

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

from resim_envs.study.command_line import CommandParser, parse_count
from resim_envs.study.factors import normalize_column_name
from resim_envs.study.statistics.scoring import Scoring


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. Returns 0, or 2 for bad input, in which case an earlier report is unchanged."""
    parser = CommandParser(prog="resim report", description="Analyze runs, or a CSV table with a row for each run.")
    add = parser.add_argument
    add("source", type=Path, help="a sweep's directory, a directory of runs, or a CSV table")
    add("--out", type=Path, metavar="DIR", help="where to write (default: DIRECTORY/report, or TABLE-report)")
    add("--budget", type=parse_count, metavar="N", help="truncate all runs at N transitions")
    add("--score", metavar="NAME", help="return, success, or a column of progress.csv (default: that of the target)")
    add("--threshold", type=float, metavar="X", help="the score that a solving run reaches (default: its target)")
    add("--floor", type=float, metavar="X", help="the score that it ends above (default: 0 for a positive threshold)")
    add("--window", type=parse_count, metavar="N", help="episodes in a mean score (default: 100, or 20 if evaluated)")
    add("--score-range", type=float, nargs=2, metavar=("LOW", "HIGH"), help="the scores that normalize to 0 and 1")
    add("--where", type=_parse_levels, action="append", default=[], metavar="COLUMN=A,B", help="use only these runs")
    add("--factors", type=_parse_columns, metavar="A,B", help="the columns to group by (default: all factors)")
    add("--baseline", type=_parse_levels, action="append", default=[], metavar="FACTOR=A", help="compare with level A")
    add("--analysis", metavar="STUDY", help="take baselines, models and contrasts from this study's [analysis]")
    add("--solve-model", metavar="FORMULA", help="terms of the logistic model, such as 'algo * task'")
    add("--speed-model", metavar="FORMULA", help="terms of the linear models")
    add("--no-figures", action="store_true", help="write only the tables, which is faster")
    return parser.run_command(_run_report, argv)


def _parse_columns(text: str) -> list[str]:
    return list(dict.fromkeys(map(normalize_column_name, text.split(","))))


def _parse_levels(text: str) -> tuple[str, str]:
    column, _, levels = text.partition("=")
    if not (column and levels):
        raise argparse.ArgumentTypeError(f"{text!r} is not like algo=sg")
    return normalize_column_name(column), levels


def _run_report(args: argparse.Namespace) -> int:
    if not args.source.exists():
        raise ValueError(f"there is no directory or table at {args.source}")
    # The statistics take seconds to import, which --help and a mistyped path should not wait for.
    from resim_envs.study.report import output, page
    from resim_envs.study.report.design import ReportOptions
    from resim_envs.study.report.sections import build_sections
    from resim_envs.study.report.source import read_source

    settings = {field.name: getattr(args, field.name) for field in dataclasses.fields(Scoring)}
    settings = {name: value for name, value in settings.items() if value is not None}
    where = {column: [levels for name, levels in args.where if name == column] for column, _ in args.where}
    results = read_source(args.source, settings, args.budget, where, args.factors or ())
    options = ReportOptions(args.factors, dict(args.baseline), args.analysis, args.solve_model, args.speed_model)
    parts = build_sections(results, options)
    output_directory = args.out or _get_default_output_directory(args.source, args.budget)
    output.write_report(results, parts, output_directory, args.source, has_figures=not args.no_figures)
    text = f"{page.render_text(results, parts)}\n\nThe page: {output_directory / output.PAGE}"
    # Piped output on Windows cannot encode every name.
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding))
    return 0


def _get_default_output_directory(source: Path, budget: int | None) -> Path:
    name = f"report-{budget}" if budget else "report"
    return source / name if source.is_dir() else source.with_name(f"{source.stem}-{name}")
