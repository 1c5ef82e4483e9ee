"""Fill the docs' figures and tables from `resim report`.

    python benchmarks/result_pages.py [SWEEP_DIRECTORY ...]

A page refers to a figure as `images/STUDY/NAME.svg`, and to a table by the lines `<!-- report: STUDY/NAME -->` and
`<!-- end -->`. NAME is a file of the report on `benchmarks/results/STUDY.csv`. A sweep's directory, named STUDY, first
replaces that table of runs, and it alone can give learning curves. With arguments, only those studies are renewed.
"""

import contextlib
import io
import re
import shutil
import sys
import tempfile
from pathlib import Path

from resim_envs.study import report

ROOT = Path(__file__).parents[1]
RESULTS, IMAGES = ROOT / "benchmarks" / "results", ROOT / "docs" / "images"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TABLE_PATTERN = re.compile(r"(<!-- report: ([\w-]+)/([\w-]+) -->\n).*?(?=<!-- end -->)", re.DOTALL)
FIGURE_PATTERN = re.compile(r"images/([\w-]+)/([\w-]+\.svg)")
OPTIONS = {"dense-tasks.csv": ["--factors", "task,agent"]}


def run_report(source: Path, output_directory: Path, *options: str) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        if status := report.main(
            [str(source), "--out", str(output_directory), *OPTIONS.get(source.name, ()), *options]
        ):
            sys.exit(status)


def fill_tables(text: str, reports: Path) -> str:
    """Return `text` with the tables of each study that has a report in `reports / STUDY`."""

    def get_table(match: re.Match[str]) -> str:
        marker, study, name = match.groups()
        if not (reports / study).exists():
            return match[0]
        return f"{marker}\n{(reports / study / 'tables' / f'{name}.md').read_text('utf-8')}\n"

    return TABLE_PATTERN.sub(get_table, text)


def main(sweep_directories: list[Path]) -> None:
    text = "".join(page.read_text("utf-8") for page in PAGES)
    figures = FIGURE_PATTERN.findall(text)
    studies = {study for study, _ in figures} | {study for _, study, _ in TABLE_PATTERN.findall(text)}
    sources = {path.resolve().name: path for path in sweep_directories} or {
        study: RESULTS / f"{study}.csv" for study in studies
    }
    with tempfile.TemporaryDirectory() as temporary_directory:
        reports = Path(temporary_directory)
        for study, source in sources.items():
            run_report(source, reports / study)
            if source.is_dir():
                shutil.copy(reports / study / "runs.csv", RESULTS / f"{study}.csv")
        for study, name in figures:
            if study in sources and (sources[study].is_dir() or "curves-" not in name):
                (IMAGES / study).mkdir(exist_ok=True)
                shutil.copy(reports / study / "figures" / name, IMAGES / study / name)
        for page in PAGES:
            page.write_text(fill_tables(page.read_text("utf-8"), reports), "utf-8")


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
