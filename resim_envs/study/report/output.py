"""Writing the report's files."""

import itertools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from resim_envs.study.files import encode_record, read_record, write_files
from resim_envs.study.report import tables
from resim_envs.study.report.content import Section
from resim_envs.study.report.criteria import BENCHMARK_THRESHOLD
from resim_envs.study.report.page import RenderedFigure, RenderedSection, render_html
from resim_envs.study.report.results import Results

PAGE = "report.html"
MANIFEST = ".report-files.json"
"""The list of the files that a report wrote, so that the next one removes exactly those that it does not renew."""
_FORMAT_1_FILES = [
    f"{name}.csv"
    for name in (
        "solve-rates",
        "steps",
        "interquartile-means",
        "conclusions",
        "comparisons",
        "solve-model",
        "speed-models",
    )
]


def write_report(
    results: Results, parts: Mapping[str, Sequence[Section]], output_directory: Path, source: Path, has_figures: bool
) -> None:
    """Write all of the report's files or none. Raises `ValueError` rather than overwrite a file of the user's."""
    files = _render_files(results, parts, has_figures)
    previous_names = set(_list_previous_files(output_directory))
    for name in {*files, *previous_names}:
        if (path := output_directory / name).exists() and (name not in previous_names or path.samefile(source)):
            raise ValueError(f"the report would overwrite {path}; choose another --out")
    files[MANIFEST] = encode_record({"files": list(files)})
    write_files(
        {output_directory / name: data.encode() if isinstance(data, str) else data for name, data in files.items()}
    )
    for name in previous_names - files.keys():
        (output_directory / name).unlink(missing_ok=True)


def _list_previous_files(output_directory: Path) -> list[str]:
    if not (output_directory / MANIFEST).exists():
        return [PAGE, "runs.csv", *_FORMAT_1_FILES] if (output_directory / PAGE).exists() else []
    names = read_record(output_directory / MANIFEST).get("files", ())
    return [name for name in map(str, names) if re.fullmatch(r"(figures/|tables/)?[a-z0-9-]+\.[a-z]+", name)]


def _render_files(
    results: Results, parts: Mapping[str, Sequence[Section]], has_figures: bool
) -> dict[str, str | bytes]:
    files: dict[str, str | bytes] = {"runs.csv": _render_runs(results.runs)}
    labeled_tables, rendered_parts = defaultdict(list), defaultdict(list)
    for part, sections in parts.items():
        prefix = part if len(parts) > 1 else ""
        figures = _render_figures(files, sections, prefix) if has_figures else [[] for _ in sections]
        for section, section_figures in zip(sections, figures, strict=True):
            stem = ""
            if section.table is not None:
                stem = _choose_stem(files, "tables", f"{prefix} {section.name}", "md")
                files[f"{stem}.md"] = tables.render_markdown(section.table, is_precise=bool(section.model))
                files[f"{stem}.tex"] = tables.render_latex(section.table, is_precise=bool(section.model))
                labels = {"part": part, "model": section.model} if section.model else {"part": part}
                labeled_tables[section.name].append(pd.DataFrame(labels, section.table.index).join(section.table))
            rendered_parts[part].append(RenderedSection(section, stem, section_figures))
    for name, part_tables in labeled_tables.items():
        table = pd.concat(part_tables)
        # Each part adds its own factors, which belong before the numbers.
        columns = sorted(table, key=lambda column: column == "note" or pd.api.types.is_numeric_dtype(table[column]))
        files[f"{name}.csv"] = tables.render_csv(table[columns])
    return files | {PAGE: render_html(results, rendered_parts)}


def _render_figures(
    files: dict[str, str | bytes], sections: Sequence[Section], prefix: str
) -> list[list[RenderedFigure]]:
    """Add the figures of one part to `files`, and return those of each section."""
    # Imported here, so that a report without figures does not load matplotlib.
    from resim_envs.study.report.figures import assign_styles, is_drawable, render_plot

    styles = assign_styles([plot for section in sections for plot in section.plots])
    figures: list[list[RenderedFigure]] = [[] for _ in sections]
    for section, section_figures in zip(sections, figures, strict=True):
        for plot in section.plots:
            stem = _choose_stem(files, "figures", f"{prefix} {plot.name}", "csv")
            images = render_plot(plot, styles) if is_drawable(plot) else {}
            files[f"{stem}.csv"] = tables.render_csv(plot.data)
            files.update({f"{stem}.{suffix}": data for suffix, data in images.items()})
            section_figures.append(RenderedFigure(stem, plot.value_label, images.get("svg")))
    return figures


def _choose_stem(files: Mapping[str, object], directory: str, name: str, suffix: str) -> str:
    """Return a path for `name` that is safe in a shell and in LaTeX, and that `files` does not have with `suffix`."""
    stem = f"{directory}/{re.sub('[^a-z0-9]+', '-', name.lower()).strip('-')[:100]}"
    candidates = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(candidate for candidate in candidates if f"{candidate}.{suffix}" not in files)


def _render_runs(runs: pd.DataFrame) -> str:
    """Return `runs.csv`. Where all runs have the benchmark's threshold, the name of the column `tf` includes it."""
    is_benchmark = "threshold" in runs and list(runs["threshold"].dropna().unique()) == [BENCHMARK_THRESHOLD]
    names = {"tf": f"tf{BENCHMARK_THRESHOLD:g}"} if is_benchmark else {}
    return tables.render_csv(runs.astype({"finished": int, "failed": int}).rename(columns=names))
