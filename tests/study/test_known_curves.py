"""A sweep whose curves are known, with every number of its report worked out here."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from statsmodels.stats.anova import anova_lm
from statsmodels.stats.proportion import confint_proportions_2indep

from resim_envs.study import load_results, report
from resim_envs.study.definition import load_study
from resim_envs.study.jobs import JobDirectory
from resim_envs.study.report import figures
from resim_envs.study.sweep.plan import write_plan

STUDY = """
command = ["true"]
seeds = 8
grid = { algo = ["old", "new"] }
tasks.near.report = { threshold = 10, score_range = [0, 20] }
tasks.far.report = { threshold = 100, score_range = [0, 200] }
"""
SCALES, SECONDS_PER_EPOCH, EPOCH_COUNT = {"near": 1, "far": 10}, {"old": 1, "new": 2}, 10
# By seed: the epoch at which the score rises from 0 to its final value, and that value, before scaling.
# Seeds 1 to 6 finish. In the cell (near, new), seed 7 fails after 3 epochs and seed 8 is unfinished after 4.
# No other run has started.
RUNS = {
    ("near", "old"): [(5, 11), (6, 12), (8, 13), (9, 14), (4, 2), (7, 5)],
    ("near", "new"): [(2, 15), (3, 16), (3, 18), (4, 19), (5, 14), (6, 12), (2, 4), (3, 17)],
    ("far", "old"): [(7, 12), (9, 11), (3, 1), (5, 3), (6, 6), (8, 8)],
    ("far", "new"): [(3, 13), (4, 17), (6, 11), (7, 20), (8, 12), (2, 7)],
}
EPOCH_COUNTS = [EPOCH_COUNT] * 6 + [3, 4]
ENDED_RUNS = {cell: runs[:7] for cell, runs in RUNS.items()}


@pytest.fixture(scope="module")
def sweep_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("known")
    (directory / "known.toml").write_text(STUDY)
    write_plan(study := load_study(str(directory / "known.toml")), directory)
    for job in study.list_jobs():
        task, algo = job.factors.values()
        if job.seed <= len(RUNS[task, algo]):
            rise_epoch, final_score = RUNS[task, algo][job.seed - 1]
            epochs = np.arange(1, EPOCH_COUNTS[job.seed - 1] + 1)
            log = {"global_step": 1000 * epochs, "seconds": SECONDS_PER_EPOCH[algo] * epochs, "primary_episodes": 100}
            log["primary_return"] = SCALES[task] * final_score * (epochs >= rise_epoch)
            (job_directory := JobDirectory(directory / job.key)).run.mkdir(parents=True)
            pd.DataFrame(log).to_csv(job_directory.progress, index=False)
            if job.seed < 8:
                (job_directory.failed if job.seed == 7 else job_directory.done).touch()
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(figures, "MAX_ROWS", 0)  # Only the figures' data are needed.
        monkeypatch.setattr(figures, "MAX_LINES", 0)
        assert report.main([str(directory)]) == 0
    return directory


@pytest.fixture
def read_numbers(sweep_directory):
    """Returns all numeric columns of a file of the report."""
    return lambda name: pd.read_csv(sweep_directory / f"report/{name}.csv").select_dtypes("number").to_numpy()


def assert_close(actual, expected, atol=1e-9):
    np.testing.assert_allclose(actual, np.array(expected, float), rtol=1e-6, atol=atol)


def get_steps(cell):
    return np.array([1000 * epoch if score >= 10 else math.inf for epoch, score in ENDED_RUNS[cell]])


def get_tf(cell):
    return np.array([(EPOCH_COUNT - epoch + 1) / EPOCH_COUNT for epoch, score in ENDED_RUNS[cell] if score >= 10])


def get_final_scores(cell):
    return np.array([SCALES[cell[0]] * score for _, score in ENDED_RUNS[cell]])


def get_normalized_scores(algo):
    return [get_final_scores((task, algo)) / (20 * scale) for task, scale in SCALES.items()]


def compute_iqm(values):
    trimmed_count = (count := values.shape[-1]) // 4
    return np.sort(values)[..., trimmed_count : count - trimmed_count].mean(axis=-1)


def assert_bootstrapped(actual, statistic, strata):
    """The value must be exact, and each bound at its percentile of an independent resampling, within its noise."""
    value, low, high = actual
    assert_close(value, statistic(*strata))
    if sum(map(len, strata)) < 6:
        assert np.isnan([low, high]).all()
        return
    rng = np.random.default_rng(1)
    distribution = statistic(*(rng.choice(stratum, (20_000, len(stratum))) for stratum in strata))
    for bound, level in ((low, 0.025), (high, 0.975)):
        minimum, maximum = np.quantile(distribution, [level - 0.008, level + 0.008], method="inverted_cdf")
        assert minimum - 1e-9 <= bound <= maximum + 1e-9


def test_runs(read_numbers):
    expected = []
    for (task, algo), runs in RUNS.items():
        scale, rate = SCALES[task], SECONDS_PER_EPOCH[algo]
        for seed in range(1, 9):
            if seed == 8 or seed > len(runs):
                expected.append([seed, 0, 0, *[math.nan] * 11])
                continue
            (epoch, score), length = runs[seed - 1], EPOCH_COUNTS[seed - 1]
            measures = [1, (11 - epoch) / 10, 1000 * epoch, 1000 * epoch, rate * epoch]
            if score < 10:
                measures = [0, math.nan if seed == 7 else 0, math.nan, math.nan, math.nan]
            row = [seed, seed < 7, seed == 7, 1000 * length, rate * length, 10 * scale]
            expected.append([*row, *measures, score * scale, 0, 20 * scale])
    assert_close(read_numbers("runs"), expected)


def test_solve_rates(read_numbers):
    expected = []
    for counts in ([6, 0, 2, 4], [7, 1, 1, 6], [6, 0, 2, 2], [6, 0, 2, 5]):
        interval = stats.binomtest(counts[3], counts[0]).proportion_ci(method="wilson")
        expected.append([*counts, counts[3] / counts[0], *interval])
    assert_close(read_numbers("solve-rates"), expected)
    assert_close(read_numbers("figures/solve-rates"), np.array(expected)[:, 4:])


def test_steps_and_seconds(read_numbers):
    table = read_numbers("steps")
    assert_close(table[:, :3], [[6, 4, 8500], [7, 6, 4000], [6, 2, math.inf], [6, 5, 6500]])
    for cell, row in zip(RUNS, table, strict=True):
        assert_bootstrapped(row[2:5], lambda steps: np.median(steps, axis=-1), [get_steps(cell)])
        assert_close(row[5:], row[2:5] / 1000 * SECONDS_PER_EPOCH[cell[1]])
    assert_close(np.c_[read_numbers("figures/steps"), read_numbers("figures/seconds")], table[:, 2:])


def test_interquartile_means(read_numbers):
    for cell, row in zip(RUNS, read_numbers("interquartile-means"), strict=True):
        assert_bootstrapped(row[:3], compute_iqm, [get_tf(cell)])
        assert_bootstrapped(row[3:], compute_iqm, [get_final_scores(cell)])


@pytest.mark.parametrize(("task", "unit"), list(itertools.product(SCALES, ["transitions", "seconds"])))
def test_curves_include_unsolved_failed_and_unfinished_seeds(task, unit, read_numbers):
    expected = []
    for algo, epoch in itertools.product(SECONDS_PER_EPOCH, range(1, EPOCH_COUNT + 1)):
        runs = RUNS[task, algo] if epoch <= 4 else ENDED_RUNS[task, algo]
        scores = np.array([SCALES[task] * score * (epoch >= rise_epoch) for rise_epoch, score in runs])
        margin = stats.t.ppf(0.975, len(scores) - 1) * stats.sem(scores)
        position = epoch * (1000 if unit == "transitions" else SECONDS_PER_EPOCH[algo])
        expected.append([position, len(runs), *scores.mean() + np.array([0, -margin, margin]), scores.var(ddof=1)])
    assert_close(read_numbers(f"figures/curves-{unit}-{task}"), expected)


def test_aggregates_across_tasks(read_numbers):
    assert_close(read_numbers("score-ranges"), [[0, 20], [0, 200]])
    profiles = read_numbers("figures/performance-profiles").reshape(2, 101, 4)
    for algo, row, profile in zip(SECONDS_PER_EPOCH, read_numbers("aggregates"), profiles, strict=True):
        strata = get_normalized_scores(algo)
        assert_close(row[:2], [2, sum(map(len, strata))])
        assert_bootstrapped(row[2:], lambda *tasks: compute_iqm(np.concatenate(tasks, axis=-1)), strata)
        assert_close(profile[:, 0], np.arange(101) / 100)
        for threshold, *estimate in profile[2::5]:  # between the scores, which are multiples of 0.05
            assert_bootstrapped(
                estimate, lambda *tasks, at=threshold: sum((task > at).mean(axis=-1) for task in tasks) / 2, strata
            )

    def compute_probability(*samples):
        signs = [np.sign(new[..., None] - old[..., None, :]) for new, old in zip(samples[:2], samples[2:], strict=True)]
        return sum((1 + sign.mean(axis=(-1, -2))) / 4 for sign in signs)

    ((task_count, *estimate),) = read_numbers("improvement")
    assert task_count == 2
    assert_bootstrapped(estimate, compute_probability, get_normalized_scores("new") + get_normalized_scores("old"))


def test_comparisons(read_numbers):
    def compute_welch(new, old):
        return [new.mean() - old.mean(), *stats.ttest_ind(new, old, equal_var=False).confidence_interval()]

    for task, row in zip(SCALES, read_numbers("comparisons"), strict=True):
        cells = (task, "new"), (task, "old")
        counts = [count for cell in cells for count in (len(get_tf(cell)), len(ENDED_RUNS[cell]))]
        rates = [counts[0] / counts[1] - counts[2] / counts[3], *confint_proportions_2indep(*counts, method="newcomb")]
        ratio = np.exp(compute_welch(*(np.log(np.minimum(get_steps(cell), 10_000)) for cell in cells)))
        assert_close(
            row, [*rates, *compute_welch(*map(get_tf, cells)), *ratio, *compute_welch(*map(get_final_scores, cells))]
        )


def test_models(sweep_directory):
    data = pd.DataFrame(
        {"far": 1 * (task == "far"), "new": 1 * (algo == "new"), "solved": 1 * (score >= 10), "epoch": epoch}
        for (task, algo), runs in ENDED_RUNS.items()
        for epoch, score in runs
    )
    estimate_columns = ["effect", "effect_low", "effect_high", "std_error"]
    table = pd.read_csv(sweep_directory / "report/solve-model.csv")
    fit, *reduced_fits = (smf.logit(f"solved ~ {terms}", data).fit(disp=0) for terms in ("far + new", "new", "far"))
    assert_close(table[estimate_columns], np.c_[fit.params, fit.conf_int(), fit.bse])
    ratios = [2 * (fit.llf - reduced_fit.llf) for reduced_fit in reduced_fits]
    assert_close(table[["df", "lr_chi2", "p_value"]][1:], np.c_[[1, 1], ratios, stats.chi2.sf(ratios, 1)])

    tables = pd.read_csv(sweep_directory / "report/speed-models.csv").groupby("model", sort=False)
    for (_, table), response in zip(tables, ["I((11 - epoch) / 10)", "np.log2(1000 * epoch)"], strict=True):
        fit = smf.ols(f"{response} ~ far + new", data.query("solved == 1")).fit()
        assert_close(table[estimate_columns][:3], np.c_[fit.params, fit.conf_int(), fit.bse])
        assert_close(table[["sum_sq", "df", "f_value", "p_value"]], anova_lm(fit, typ=3))


def test_the_table_of_runs_gives_the_same_tables(sweep_directory, run_report):
    expected = {path.stem: pd.read_csv(path) for path in sweep_directory.glob("report/*.csv")}
    actual = run_report(sweep_directory / "report/runs.csv")
    assert actual.keys() == expected.keys()
    for name, table in actual.items():
        pd.testing.assert_frame_equal(table, expected[name])


def test_a_smaller_budget_from_the_directory_and_from_the_table(sweep_directory, run_report, get_error):
    for source in (sweep_directory, sweep_directory / "report/runs.csv"):
        assert run_report(source, "--budget", "5000")["solve-rates"]["solved"].tolist() == [1, 5, 0, 2]
    assert "more than the 10,000" in get_error(report.main, source, "--budget", "1e5")


def test_data_frames(sweep_directory):
    runs, curves = load_results(sweep_directory, budget=6000, where={"task": "far", "seed": [1, 2]})
    assert runs[["algo", "final_score"]].to_numpy().tolist() == [["old", 0], ["old", 0], ["new", 130], ["new", 170]]
    assert len(curves) == 4 * 6
    first_curve = curves.query("algo == 'new' and seed == '1'")
    assert first_curve["global_step"].tolist() == [1000, 2000, 3000, 4000, 5000, 6000]
    assert first_curve["score"].tolist() == [0, 0, 130, 130, 130, 130]


def test_a_studys_threshold_applies_only_to_its_own_score(sweep_directory):
    assert load_results(sweep_directory, score="primary_return").runs["threshold"].max() == 100
    runs = load_results(sweep_directory, score="primary_episodes").runs
    assert runs["failed"].any()
    assert runs[["threshold", "solved", "score_max"]].isna().all(axis=None)
