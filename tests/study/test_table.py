import pandas as pd
import pytest

from resim_envs.study import report
from resim_envs.study.report.table_loader import read_table
from resim_envs.study.report.tables import render_csv

CLEAN = "task,algo,icm_weight,solved,tf24\nexp1,sg-,0.1,1,0.25\nexp2,g,0,0,\n"
SAVED = {
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons": "task;algo;icm_weight;solved;tf24\nexp1;sg-;0,10;1;0,25\nexp2;g;0,00;0;\n",
    "tabs": "sep=\t\n" + CLEAN.replace(",", "\t"),
    "title and gaps": "Results, May\n,,,,\n" + CLEAN.replace("\n", ",,\n\n"),
    "title that mentions the header": "Solved\nruns, by task\n" + CLEAN,
    "typed": "Task, Algorithm, ICM weight, Solved?, TF_24\nExp. 1, SG\u2212, 10%, TRUE, 25%\nEXP2, G, 0, no, N/A",
    "ids and order": 'algo,env_id,solved,tf24,icm_weight\n"sg-",SparseReacher-exp1,1.0,.25,1e-1\ng,exp2,0,NaN,0.0\n',
}


def read_runs(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text.encode())
    return read_table(tmp_path / "t.csv").runs


@pytest.mark.parametrize("form", SAVED)
def test_saved_forms_give_the_same_table(form, tmp_path):
    clean = read_runs(tmp_path, CLEAN).drop(columns="run")
    assert clean.loc[0, ["task", "algo", "icm_weight", "solved", "tf"]].tolist() == ["exp1", "sg-", "0.1", 1, 0.25]
    pd.testing.assert_frame_equal(read_runs(tmp_path, SAVED[form]).drop(columns="run"), clean, check_like=True)


def test_numbers_with_both_separators_and_a_table_without_verdicts(tmp_path, run_report):
    runs = read_runs(tmp_path, "seed;final_score\n1,0;1,234.5\n2.0;1.234,5\n3;1234,5\n")
    assert runs[["seed", "final_score"]].to_numpy().tolist() == [[seed, 1234.5] for seed in "123"]
    assert run_report(tmp_path / "t.csv")["interquartile-means"]["iqm_final_score"].tolist() == [1234.5]


def test_text_levels_are_not_merged(tmp_path):
    runs = read_runs(tmp_path, "version,solved\n" + "1.1,1\n1.10,0\n" * 3)
    assert runs.groupby("version")["solved"].sum().to_dict() == {"1.1": 3, "1.10": 0}
    assert "differ only in spelling: 1.1, 1.10" in read_table(tmp_path / "t.csv").notes["main"][0]


def test_counts_may_have_grouped_digits(tmp_path):
    runs = read_runs(tmp_path, "solved;steps_to_threshold\n1;120,000\n1;120.000\n1;120 000\n1;1.2E+05\n")
    assert set(runs["steps_to_threshold"]) == {120_000}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"task,algo,solved\n", "0 rows"),
        (CLEAN.replace("solved", "sovled").encode(), "no header with the column solved"),
        (CLEAN.replace("icm_weight", "icm_wieght").encode(), "'icm_wieght' but no 'icm_weight'"),
        (CLEAN.replace("tf24", "Solved").encode(), "2 columns named solved"),
        (CLEAN[:-6].encode(), "line 3: 2 fields"),
        (CLEAN.replace("0.1", "0,1").encode(), "line 2: 6 fields"),
        (CLEAN.replace("0.1", "1:9").encode(), "line 2: icm_weight is '1:9'"),
        (CLEAN.replace(",1,", ",2,").encode(), "line 2: solved is '2'"),
        (CLEAN.replace(",1,", ",,").encode(), "line 2: solved is ''"),
        (CLEAN.replace("0.25", "25").encode(), "from 0 to 1"),
        (b"solved;final_score\n1;1,500\n", "line 2: final_score is '1,500'"),
        (CLEAN.encode("utf-16"), "save it as UTF-8"),
        (b"PK\x03\x04\x00\x00", "save it as UTF-8"),
        (b"solved\n" + b"1\n" * 100_001, "100,000 rows"),
        (b"solved,x\n" + b"".join(b"1,%d\n0,%d\n" % (n, n) for n in range(501)), "501 cells"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_tables(content, message, tmp_path, get_error):
    (tmp_path / "t.csv").write_bytes(content)
    assert message in get_error(report.main, tmp_path / "t.csv")
    assert not (tmp_path / "t-report").exists()


def test_a_huge_file_is_rejected(tmp_path, get_error):
    with (tmp_path / "t.csv").open("wb") as file:
        file.truncate(2**30)
    assert "larger than 50 MB" in get_error(report.main, tmp_path / "t.csv")


def test_text_that_a_spreadsheet_would_run_is_quoted_and_read_back(tmp_path):
    runs = read_runs(tmp_path, "run,algo,bias,solved\n=1+1,@x,-0.5,1\n")
    assert render_csv(runs).splitlines()[1] == "'=1+1,main,'@x,-0.5,True,False,1"
    pd.testing.assert_frame_equal(read_runs(tmp_path, render_csv(runs)), runs)


def test_other_columns_are_factors_only_if_they_look_it_or_are_asked_for(tmp_path):
    assert "host" not in read_runs(tmp_path, "task,algo,icm_weight,solved,host\nexp1,g,0,1,a\nexp1,g,0,1,b\n")
    assert "host" in read_table(tmp_path / "t.csv", ["host"]).runs
    assert list(read_runs(tmp_path, "part,finished,solved,lr,comment\na,1,1,3,\na,1,1,4,odd\n"))[2:4] == [
        "lr",
        "finished",
    ]
    assert "url" not in read_runs(tmp_path, "url,algo,solved\n" + "".join(f"u{n},g,1\n" for n in range(6)))
