"""The report as terminal text, and as an HTML page that runs no script and loads no other file."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from resim_envs.study.report.content import Section
from resim_envs.study.report.results import Results
from resim_envs.study.report.tables import format_table, get_alignments, render_plain_text, replace_control_characters


class RenderedFigure(NamedTuple):
    """A figure's path without a suffix, relative to the page. `svg` is None if only its data is written."""

    stem: str
    description: str
    svg: bytes | None


class RenderedSection(NamedTuple):
    """A section with the path of its table's files, without a suffix, and its figures."""

    content: Section
    table_stem: str
    figures: list[RenderedFigure]


def render_text(results: Results, parts: Mapping[str, Sequence[Section]]) -> str:
    """Return everything but the figures."""
    lines = [f"# {results.title}", results.description]
    for name, sections in parts.items():
        lines += ["", f"## {name}"] if len(parts) > 1 else []
        for section in sections:
            if section.table is not None or not section.plots:
                lines += ["", f"### {section.title}", *section.notes]
                lines += [] if section.table is None else render_plain_text(section.table).split("\n")
    return "\n".join(map(replace_control_characters, lines))


def render_html(results: Results, parts: Mapping[str, Sequence[RenderedSection]]) -> str:
    """Return the page. All text is escaped."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.globals.update(format_table=format_table, get_alignments=get_alignments)
    return environment.get_template("page.html").render(results=results, parts=parts)
