import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from statsmodels.stats.anova import anova_lm

from resim_envs.study import report
from resim_envs.study.statistics.formula import build_design
from resim_envs.study.statistics.models import fit_linear, fit_logistic

S_EXP1 = "s_plus:task[exp1 vs exp2]"
# Scholte 2022: the options that select each table's data and model, then effect, standard error and likelihood ratio.
TABLES = {
    "4.2": (
        ["--where", "task=exp1", "--solve-model", "s_minus + s_plus + icm_weight"],
        {
            "(constant)": (1.9754, 0.7170, None),
            "s_minus": (3.1202, 1.0939, 15.3303),
            "s_plus": (-1.3519, 0.7133, 3.9345),
            "icm_weight[0.2 vs 0.1]": (-0.9141, 0.6956, 1.8023),
        },
    ),
    "4.5": (
        ["--where", "icm_weight=0.1"],
        {
            "(constant)": (-1.5187, 0.6840, None),
            "s_minus": (2.0097, 0.7392, 9.3088),
            "s_plus": (2.5859, 0.8911, 10.7220),
            "task[exp1 vs exp2]": (3.8653, 1.2127, 17.7503),
            S_EXP1: (-4.2531, 1.5067, 10.0448),
        },
    ),
    "4.8": (
        ["--where", "task=exp2"],
        {
            "(constant)": (-1.0515, 0.5576, None),
            "s_minus": (1.2161, 0.5131, 5.9612),
            "s_plus": (2.3054, 0.8094, 9.7590),
            "icm_weight[0 vs 0.1]": (0.8869, 0.6772, 1.7588),
            "s_plus:icm_weight[0 vs 0.1]": (-2.9686, 1.0581, 8.7294),
        },
    ),
    "4.11": (
        [],
        {
            "(constant)": (-1.3465, 0.5607, None),  # The thesis misprints this without its sign.
            "s_minus": (1.7252, 0.4364, 18.0804),
            "s_plus": (2.4705, 0.8344, 10.4769),
            "task[exp1 vs exp2]": (3.7365, 1.1660, 17.5098),
            "icm_weight": (None, None, 3.1311),
            S_EXP1: (-4.1158, 1.4599, 9.8103),
            "s_plus:icm_weight": (None, None, 9.5861),
            "icm_weight[0 vs 0.1]": (0.9678, 0.7076, 1.9191),
            "icm_weight[0.2 vs 0.1]": (-1.2660, 1.2252, 1.2137),
            "s_plus:icm_weight[0 vs 0.1]": (-3.1945, 1.0995, 9.3699),
            "s_plus:icm_weight[0.2 vs 0.1]": (0.6591, 1.4557, 0.2126),
        },
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_table_4_10_gives_the_thesis_tables(name, table_4_10, tmp_path):
    options, expected = TABLES[name]
    assert report.main([str(table_4_10), "--out", str(tmp_path / "out"), "--no-figures", *options]) == 0
    actual = pd.read_csv(tmp_path / "out" / "solve-model.csv", index_col="term")
    assert set(actual.index) == set(expected)
    values = actual.loc[list(expected), ["effect", "std_error", "lr_chi2"]]
    np.testing.assert_allclose(values, np.array(list(expected.values()), float), rtol=0, atol=5e-4)


def test_rows_outside_the_thesis_cells_are_listed_but_not_pooled(table_4_10, tmp_path):
    with table_4_10.open("a") as table:
        table.write("exp0,g,0.1,1\nexp2,uniform,0.1,0\nexp1,none,0.1,0\n" * 5)
    assert report.main([str(table_4_10), "--out", str(tmp_path / "out"), "--no-figures"]) == 0
    model = pd.read_csv(tmp_path / "out" / "solve-model.csv", index_col="term")
    assert model.loc["s_minus", "lr_chi2"] == pytest.approx(18.0804, abs=5e-4)
    assert model.loc["s_plus:icm_weight", "p_value"] == pytest.approx(0.008287, abs=1e-6)
    assert len(pd.read_csv(tmp_path / "out" / "solve-rates.csv")) == 19


def test_type_three_anova_matches_the_sas_manual():
    # SAS/STAT User's Guide, "PROC GLM for Unbalanced ANOVA". The type I sum of squares of A is 80.05.
    data = pd.DataFrame({"a": list("1111222"), "b": list("1122112")})
    fit = fit_linear(build_design("Sum(a) * Sum(b)", data, {}), np.array([12.0, 14, 11, 9, 20, 18, 17]))
    np.testing.assert_allclose(fit.table["sum_sq"][1:], [67.6, 10.0, 0.4, 6.0])
    np.testing.assert_allclose(fit.table["f_value"][1:4], [33.8, 5.0, 0.2])
    np.testing.assert_allclose(fit.table["p_value"][1:4], [0.0101, 0.1114, 0.6850], atol=5e-5)


def test_the_thesis_speed_models_match_statsmodels(table_4_10, run_report, capsys):
    runs = pd.read_csv(table_4_10).assign(tf=np.random.default_rng(1).random(160))
    runs.to_csv(table_4_10, index=False)
    data = runs.query("solved == 1").assign(
        s_minus=1 * runs["algo"].isin(["sg-", "sg"]),
        s_plus=1 * runs["algo"].isin(["sg+", "sg"]),
        s_any=1 * (runs["algo"] != "g"),
        icm=10 * runs["icm_weight"] - 1,
    )
    models = run_report(table_4_10)["speed-models"].groupby("model")
    text = capsys.readouterr().out
    assert len(models) == 2
    for formula, table in models:
        reference = smf.ols(formula.lower().replace("task", "C(task, Treatment('exp2'))"), data).fit()
        np.testing.assert_allclose(sorted(table["sum_sq"]), sorted(anova_lm(reference, typ=3)["sum_sq"]))
        np.testing.assert_allclose(sorted(table["effect"].dropna()), sorted(reference.params))
        assert f"Shapiro-Wilk (normality): p = {stats.shapiro(reference.resid).pvalue:.4f}" in text


@pytest.mark.parametrize(
    "formula", ["a * b", "a / b", "a + a:b", "a:b", "a / b / c", "(a + b) / c", "(a + b + c) ** 2", "a * b - b"]
)
def test_a_formula_fits_the_model_that_statsmodels_fits(formula):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {name: rng.choice(list(levels), 200) for name, levels in {"a": "xy", "b": "pqr", "c": "uv"}.items()}
    )
    response = rng.normal(size=200)
    table = fit_linear(build_design(formula, data, dict(data.min())), response).table
    reference = smf.ols(f"y ~ {formula}", data.assign(y=response)).fit()
    assert table[["df", "sum_sq"]].iloc[-1].tolist() == pytest.approx([reference.df_resid, reference.ssr])
    np.testing.assert_allclose(sorted(table["effect"].dropna()), sorted(reference.params))


def test_the_thesis_conclusions_follow_from_table_4_10(table_4_10, run_report):
    actual = run_report(table_4_10)["conclusions"].set_index("contrast")
    assert actual["effect"].to_dict() == pytest.approx(
        {
            "S+ on exp2 at ICM 0.1": (9 + 8 - 6 - 2) / 20,
            "that vs S+ on exp1": 0.45 - (10 + 6 - 10 - 9) / 20,
            "that vs S+ without ICM": 0.45 - (6 + 3 - 7 - 5) / 20,
            "S+ over all cells": (34 + 22 - 33 - 23) / 80,
            "S- over all cells": (34 + 33 - 22 - 23) / 80,
            "S's gain at 0.1 more ICM": np.mean([(23 / 3 - 2) - (16 / 3 - 5), (24 / 3 - 7) - (26 / 3 - 9)]) / 10,
            "sg vs sg+": (34 - 22) / 40,
            "sg vs sg-": (34 - 33) / 40,
        }
    )
    assert actual.loc[["S- over all cells", "sg vs sg-"], "here"].tolist() == ["better", "unclear"]


def test_a_study_defines_a_custom_analysis(table_4_10, tmp_path, run_report):
    (tmp_path / "s.toml").write_text("""
        command = ["true"]
        seeds = 1
        [analysis]
        solve_model = "is_full"
        variables.is_full.algo = { sg = 1 }
        contrasts = [{ name = "tasks", weights.task = { exp1 = 1, exp2 = -1 } }]
    """)
    tables = run_report(table_4_10, "--analysis", str(tmp_path / "s.toml"))
    assert tables["conclusions"]["effect"].tolist() == pytest.approx([(35 - 25) / 40])
    assert tables["solve-model"]["model"][0] == "solved ~ is_full + task + icm_weight"
    table = run_report(table_4_10, "--analysis", str(tmp_path / "s.toml"), "--solve-model", "is_full")["solve-model"]
    assert table["effect"][1] == pytest.approx(np.log(34 / 6) - np.log(78 / 42))


def test_separation_hides_only_the_unbounded_effects():
    data = pd.DataFrame({"algo": np.repeat(["a", "b", "c"], 10)})
    solved = np.r_[np.arange(10) < 2, np.arange(10) < 5, np.ones(10)]
    fit = fit_logistic(build_design("algo", data, {}), solved)
    table = fit.table.set_index("term")
    assert table.loc["algo[c vs a]", ["effect", "effect_low", "std_error"]].isna().all()
    assert table.loc["algo[b vs a]", "effect"] == pytest.approx(np.log(4))
    g_test = stats.chi2_contingency([[2, 8], [5, 5], [10, 0]], lambda_="log-likelihood")
    assert table.loc["algo", "lr_chi2"] == pytest.approx(g_test.statistic)
    assert "Perfect separation" in fit.notes[0]


def test_complete_separation_and_constant_outcomes():
    design = build_design("algo", pd.DataFrame({"algo": list("aaabbb")}), {})
    table = fit_logistic(design, np.array([0.0, 0, 0, 1, 1, 1])).table
    assert table["effect"].isna().all()
    assert table["lr_chi2"][1] == pytest.approx(12 * np.log(2))
    assert fit_logistic(design, np.ones(6)).table is None
    assert fit_linear(design, np.array([1.0, 1, 1, 2, 2, 2])).table is None


def test_terms_that_the_data_cannot_identify_are_dropped_and_named():
    data = pd.DataFrame({"a": list("xxyy"), "copy": list("ppqq"), "fixed": list("kkkk"), "w": ["0", "1", "0", "3"]})
    design = build_design("a + copy + fixed + Linear(w)", data, {"a": "y"})
    assert design.matrix.to_dict("list") == {"(constant)": [1] * 4, "a[x vs y]": [1, 1, 0, 0], "w": [0, 1, 0, 3]}
    assert design.dropped == ["copy", "fixed"]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("algo + tsak", "did you mean 'task'"),
        ("algo +", "cannot read"),
        ("(algo", "cannot read"),
        ("algo - 1", "constant"),
        ("Linear(algo)", "needs numbers"),
        ("np.log(icm_weight)", "cannot stand in a formula"),
    ],
)
def test_bad_formulas(formula, message, table_4_10, get_error):
    assert message in get_error(report.main, table_4_10, "--solve-model", formula)
