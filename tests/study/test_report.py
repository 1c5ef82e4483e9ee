import base64
import itertools
import re
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text

from resim_envs.study import report
from resim_envs.study.report import figures, tables
from resim_envs.study.report.content import CurvePlot, IntervalPlot

MARKUP = "<b>x</b> $y^$"


def test_the_page_links_its_files_and_names_stay_text(write_run, run_report, tmp_path):
    for index, label in enumerate([MARKUP, "=cmd()"]):
        write_run(str(index), [0, 30], {"env_id": "SparseReacher-exp2", "algo": label})
    run_report(tmp_path / "runs", "--threshold", "40", has_figures=True)
    directory, tags, texts = tmp_path / "report", [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed((directory / "report.html").read_text())
    assert not {"script", "link", "b"} & {tag for tag, _ in tags}
    assert MARKUP in texts
    links = {directory / attributes["href"] for tag, attributes in tags if tag == "a"}
    assert links == set(directory.rglob("[!.]*.*")) - {directory / "report.html"}
    images = [base64.b64decode(attributes["src"].partition(",")[2]) for tag, attributes in tags if tag == "img"]
    assert len(images) == len(list(directory.glob("figures/*.pdf"))) == 7
    assert all(MARKUP in "".join(ElementTree.fromstring(image).itertext()) for image in images)
    for path in directory.glob("figures/*.pdf"):
        assert re.search(rb"/MediaBox \[ 0 0 234 ", path.read_bytes())  # 3.25 inches
        assert b"/Type3" not in path.read_bytes()
    assert ",'=cmd()," in (directory / "solve-rates.csv").read_text()

    (directory / "figures/custom.pdf").touch()
    run_report(tmp_path / "runs")
    assert [path.name for path in directory.glob("figures/*")] == ["custom.pdf"]


@pytest.mark.parametrize("scale", [1e-3, 1, 1e7])
@pytest.mark.parametrize("label", ["g", "learning_rate=0.0003, hidden_sizes=[256, 256], wrappers=custom:Wrapper"])
@pytest.mark.parametrize("cls", [IntervalPlot, CurvePlot])
def test_labels_are_inside_the_figure_and_do_not_overlap(cls, label, scale):
    values = scale * np.geomspace(1, 10 if label == "g" else 1000, 12)
    data = pd.DataFrame({"value": values, "low": 0.8 * values, "high": 1.3 * values, "position": values})
    data = data.assign(series=[f"{label} {index % 6}" for index in range(12)], annotation="10/10")
    data["panel"] = np.repeat([label, "second"], 6)
    options = {"is_count": True} if cls is IntervalPlot else {"position_label": "transitions", "title": label}
    plot = cls("name", data, "median transitions to the threshold", **options)
    with mpl.rc_context(figures.RC_PARAMETERS):
        figure = figures.draw_plot(plot, figures.assign_styles([plot]))
        figure.draw_without_rendering()
        drawn_boxes = []
        for text in figure.findobj(
            lambda artist: isinstance(artist, Text) and artist.get_visible() and artist.get_text()
        ):
            text.draw = lambda renderer, text=text: drawn_boxes.append(
                (text.get_text(), text.get_window_extent(renderer))
            )
        figure.set_layout_engine("none")
        figure.draw_without_rendering()
    assert len(drawn_boxes) > 12
    for text, box in drawn_boxes:
        assert figure.bbox.count_contains(box.corners()) == 4, text
    for (first_text, first_box), (second_text, second_box) in itertools.combinations(drawn_boxes, 2):
        assert not first_box.padded(-0.5).overlaps(second_box), (first_text, second_text)


def test_markdown_and_latex_keep_text_as_text():
    names = ["a|b *c* [d](e) <f> $g$\n_h_ i_j", r"[1] \input{x} 50% & #2 a_b ~^ --"]
    table = pd.DataFrame({"name": names, "rate": [0.5, -1234.5], "rate_low": [0.25, np.nan], "rate_high": [1, np.nan]})
    row = tables.render_markdown(table, is_precise=False).splitlines()[2]
    assert row.split(" | ")[0].strip("| ") == r"a\|b \*c\* \[d\](e) \<f\> \$g\$ \_h\_ i_j"
    assert row.endswith("0.500 [0.250, 1.00] |")
    assert tables.render_latex(table, is_precise=False).splitlines()[5] == (
        r"{[}1{]} \textbackslash{}input\{x\} 50\% \& \#2 a\_b \textasciitilde{}\textasciicircum{} {-}{-} & $-$1,234 \\"
    )


def test_cells_that_all_solve_are_compared_by_steps(tmp_path, run_report, capsys):
    steps = {"slow": [380, 400, 420], "fast": [95, 100, 105], "late": [400, 500, ""]}
    rows = [f"{algo},1,{value},500\n" for algo, values in steps.items() for value in values]
    (tmp_path / "t.csv").write_text("".join(["algo,solved,steps_to_threshold,transitions\n", *rows]))
    fast, late = run_report(tmp_path / "t.csv")["comparisons"].itertuples()
    assert (fast.note, late.note) == ("steps_ratio better", "1 of 6 runs count at their budget")
    text = capsys.readouterr().out
    assert "All 9 runs solve" in text
    assert not re.search(r"\b(nan|inf)\b", text, re.IGNORECASE)
    assert run_report(tmp_path / "t.csv", "--baseline", "algo=fast")["comparisons"]["steps_ratio"][0] == pytest.approx(
        4
    )


def test_an_aggregate_covers_only_tasks_that_all_its_methods_ran(tmp_path, run_report, capsys):
    rows = ["a,x,0", "a,y,4", "b,x,10", "b,y,30", "a,z,1"]
    (tmp_path / "t.csv").write_text("task,algo,final_score,solved\n" + "".join(f"{row},1\n" for row in rows))
    actual = run_report(tmp_path / "t.csv")
    assert actual["aggregates"][["method", "tasks", "iqm"]].to_numpy().tolist() == [["x", 2, 0], ["y", 2, 1]]
    assert actual["improvement"]["tasks"].tolist() == [2, 1, 1]
    assert "did not run on all of these tasks: z" in capsys.readouterr().out


def test_chosen_factors_pool_the_others_and_say_so(table_4_10, run_report, capsys):
    assert run_report(table_4_10, "--factors", "algo")["solve-rates"]["solved"].tolist() == [34, 22, 33, 23]
    assert "differ in: task, icm_weight" in capsys.readouterr().out


@pytest.mark.parametrize(
    "text",
    [
        "solved\n1\n",
        "runs,solved\n1,1\n1,0\n2,1\n",
        "model,lambda,lambda_low,solved\na,b,x,1\nb,c,y,0\n",
        "1st,note,solve_rate_low,solved\na,b,x,1\nb,c,y,0\n",
    ],
)
def test_tables_with_no_factor_or_with_names_that_the_report_uses(text, tmp_path, run_report):
    (tmp_path / "t.csv").write_text(text)
    assert run_report(tmp_path / "t.csv")["solve-rates"]["solved"].sum() == text.count("1\n")


def test_nothing_to_report(tmp_path, write_run, get_error):
    assert "no directory or table" in get_error(report.main, tmp_path / "absent")
    assert "contains no runs" in get_error(report.main, tmp_path)
    write_run("a", [1], {}, is_finished=False)
    assert "none of the 1 runs" in get_error(report.main, tmp_path)
    (tmp_path / "study.json").write_text('{"format": 1, "parts": []}')
    assert "is damaged" in get_error(report.main, tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--where", "algo=gs"], "unknown level of algo"),
        (["--where", "algo"], "not like algo=sg"),
        (["--factors", "tsak"], "did you mean 'task'"),
        (["--baseline", "task=exp3"], "unknown level"),
        (["--threshold", "20"], "needs the runs' directory"),
        (["--budget", "1000"], "needs the column"),
    ],
)
def test_bad_options(options, message, table_4_10, get_error):
    assert message in get_error(report.main, table_4_10, *options)


def test_a_users_files_are_never_overwritten(table_4_10, tmp_path, get_error):
    shutil.copy(table_4_10, tmp_path / "runs.csv")
    assert "would overwrite" in get_error(report.main, table_4_10, "--out", tmp_path, "--no-figures")
    assert (tmp_path / "runs.csv").read_text() == table_4_10.read_text()


def test_a_failed_write_leaves_the_old_report(table_4_10, tmp_path, run_report, get_error):
    resource = pytest.importorskip("resource")
    run_report(table_4_10)
    expected = {path: path.read_bytes() for path in tmp_path.glob("report/**/*.*")}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        error = get_error(report.main, table_4_10, "--out", tmp_path / "report", "--where", "task=exp1", "--no-figures")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot write" in error
    assert {path: path.read_bytes() for path in tmp_path.glob("report/**/*.*")} == expected
