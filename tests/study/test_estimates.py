import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.proportion import confint_proportions_2indep

from resim_envs.study.statistics import estimates

DIFFERENCE = np.array([1.0, -1.0])


def make_outcomes(solved, runs=10):
    return (np.arange(runs) < solved).astype(float)


def test_ten_of_ten_is_not_certainty():
    assert estimates.estimate_rate(make_outcomes(10)) == pytest.approx((1, 10 / (10 + 1.96**2), 1), abs=1e-4)


@pytest.mark.parametrize(("first", "second"), [(9, 2), (10, 10), (0, 10)])
def test_a_difference_of_rates_has_newcombes_interval(first, second):
    actual = estimates.estimate_rate_contrast([make_outcomes(first), make_outcomes(second)], DIFFERENCE)
    assert actual[1:] == pytest.approx(confint_proportions_2indep(first, 10, second, 10, method="newcomb"))


def test_a_difference_of_means_has_welchs_interval():
    rng = np.random.default_rng(0)
    groups = [rng.normal(1, 3, 6), rng.normal(0, 1, 11)]
    expected = stats.ttest_ind(*groups, equal_var=False).confidence_interval()
    assert estimates.estimate_mean_contrast(groups, DIFFERENCE)[1:] == pytest.approx(expected)


def test_no_interval_from_one_run_or_no_variance():
    for groups in ([np.array([2.0]), np.array([0.0, 2])], [np.full(3, 2.0), np.ones(3)]):
        value, low, _ = estimates.estimate_mean_contrast(groups, DIFFERENCE)
        assert value == 1
        assert math.isnan(low)
    assert math.isnan(estimates.estimate_interquartile_mean([np.arange(5.0)]).low)


def test_the_interquartile_mean_does_not_depend_on_the_order_of_runs():
    values = np.array([-100.0, 0, 1, 2, 3, 6, 7, 900])
    actual = estimates.estimate_interquartile_mean([values])
    assert actual.value == 3
    assert actual == estimates.estimate_interquartile_mean([values[::-1]])


# rliable needs an older pandas, so it is installed into a directory of its own.
RLIABLE_DIRECTORY = Path(sys.prefix, "rliable")
RLIABLE_SCRIPT = """
import json, sys
import numpy as np
from rliable import library, metrics

first, second, thresholds = map(np.array, json.load(sys.stdin))
np.random.seed(0)
results = [
    library.get_interval_estimates({"x": first}, lambda x: np.array([metrics.aggregate_iqm(x)]), reps=3000),
    library.create_performance_profile({"x": first}, thresholds, reps=3000),
    library.get_interval_estimates({"x": (first, second)}, metrics.probability_of_improvement, reps=600),
]
print(json.dumps([[np.ravel(value["x"]).tolist(), *interval["x"].tolist()] for value, interval in results]))
"""


@pytest.mark.skipif(not RLIABLE_DIRECTORY.is_dir(), reason="needs rliable")
def test_aggregates_equal_rliables():
    rng = np.random.default_rng(0)
    # Rounding gives ties. The tasks differ widely, so resampling without strata would give much wider intervals.
    first, second = (np.round(rng.normal([0, 1, 2], 0.2, (20, 3)) + shift, 1) for shift in (0.1, 0))
    thresholds = np.array([0.0, 0.5, 1.1, 2.0])
    process = subprocess.run(
        [sys.executable, "-c", RLIABLE_SCRIPT],
        input=json.dumps([first.tolist(), second.tolist(), thresholds.tolist()]),
        env=os.environ | {"PYTHONPATH": str(RLIABLE_DIRECTORY)},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    actual_estimates = [
        estimates.estimate_interquartile_mean(first.T),
        estimates.estimate_performance_profile(first.T, thresholds),
        estimates.estimate_improvement_probability(first.T, second.T),
    ]
    for actual, (value, *bounds) in zip(actual_estimates, json.loads(process.stdout), strict=True):
        np.testing.assert_allclose(np.ravel(actual.value), value, rtol=1e-12)
        # The bounds differ by the resampling's noise; 1 / 60 is one step of the profile.
        np.testing.assert_allclose(np.ravel(actual[1:]), np.ravel(bounds), atol=1.01 / 60)


def test_runs_that_never_reach_the_threshold_rank_last_in_the_median():
    assert estimates.estimate_median(np.array([1, 1, 1, 3, math.inf, math.inf, math.inf])) == (3, 1, math.inf)
    assert estimates.estimate_median(np.array([1, math.inf, math.inf])).value == math.inf
