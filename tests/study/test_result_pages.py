import runpy
from pathlib import Path


def test_the_docs_tables_equal_the_reports(tmp_path):
    script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "result_pages.py"))
    text = "".join(page.read_text("utf-8") for page in script["PAGES"])
    studies = {study for _, study, _ in script["TABLE_PATTERN"].findall(text)}
    assert "headline" in studies
    for study in studies:
        script["run_report"](script["RESULTS"] / f"{study}.csv", tmp_path / study, "--no-figures")
    assert script["fill_tables"](text, tmp_path) == text
