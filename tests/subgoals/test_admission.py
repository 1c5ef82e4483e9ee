import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from resim_envs.subgoals import SubgoalSettings
from resim_envs.subgoals.admission import (
    Evidence,
    compute_adjusted_wald_interval,
    compute_tail_probability,
    get_visit_rate_threshold,
    judge_candidate,
)

VISIT_RATE = SubgoalSettings(admission="visit-rate")


def get_outcome(evidence, subgoals=5, **options):
    verdict = judge_candidate(evidence, subgoals, SubgoalSettings(**options))
    return verdict and verdict.admitted


def test_thresholds_are_table_2_of_the_thesis():
    assert [get_visit_rate_threshold(n) for n in (1, 2, 3, 4, 5, 6, 100)] == pytest.approx(
        [0.98, 0.92, 0.82, 0.68, 0.5, 0.5, 0.5]
    )


def test_interval_and_verdicts_follow_statsmodels_for_every_possible_trial():
    from statsmodels.stats.proportion import proportion_confint

    episodes, visits = np.tril_indices(101)[0][1:], np.tril_indices(101)[1][1:]
    lows, highs = proportion_confint(visits, episodes, alpha=0.05, method="agresti_coull")
    for k, n, low, high in zip(visits.tolist(), episodes.tolist(), lows, highs, strict=True):
        assert np.abs(np.subtract(compute_adjusted_wald_interval(k, n), (low, high))).max() < 1e-12
        for subgoals, threshold in enumerate((0.98, 0.92, 0.82, 0.68, 0.5), 1):
            verdict = judge_candidate(Evidence(1.0, n, k), subgoals, VISIT_RATE)
            if high < threshold or low > threshold:
                assert verdict.admitted == (high < threshold)
            else:
                assert (verdict is None) == (n < 100)


@pytest.mark.parametrize(("visits", "admitted"), [(0, True), (20, False), (10, None)])
def test_a_rarely_visited_candidate_is_admitted_and_a_frequent_one_rejected(visits, admitted):
    assert get_outcome(Evidence(1.0, 20, visits), admission="visit-rate") is admitted


@pytest.mark.parametrize(("visits", "admitted"), [(49, True), (50, False), (51, False)])
def test_after_100_episodes_the_rate_itself_decides(visits, admitted):
    assert get_outcome(Evidence(1.0, 100, visits), admission="visit-rate") is admitted


@pytest.mark.parametrize(
    ("episodes", "visits", "neighbor", "admitted"),
    [(100, 9, 20, True), (100, 10, 20, False), (100, 0, 0, False), (30, 0, 0, None), (30, 0, 30, True)],
)
def test_the_relative_threshold_is_half_the_neighbors_rate(episodes, visits, neighbor, admitted):
    evidence = Evidence(1.0, episodes, visits, neighbor)
    assert get_outcome(evidence, admission="visit-rate", relative_visit_rate=True) is admitted


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("schedule", [True, True, True, True, True]),
        ("distance", [True, False, True, False, True]),
        ("visit-rate", [True, True, False, False, None]),
        ("combined", [True, False, False, False, None]),
    ],
)
def test_each_rule_reads_its_own_evidence(rule, expected):
    cases = [Evidence(0.001, 20, 0), Evidence(0.02, 20, 0), Evidence(0.001, 20, 20), Evidence(0.02, 20, 20)]
    assert [get_outcome(case, admission=rule) for case in (*cases, Evidence(0.001))] == expected


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 1000), min_size=2, max_size=30, unique=True), st.integers(0, 2000))
def test_tail_probability_is_that_of_the_fitted_normal(sample, distance):
    from scipy.stats import norm

    sums = len(sample), sum(sample), sum(x * x for x in sample)
    assert compute_tail_probability(distance, *sums) == pytest.approx(norm.sf(distance, *norm.fit(sample)), abs=1e-9)


def test_a_sample_without_variance_makes_nothing_significant():
    assert compute_tail_probability(5.0, 0, 0, 0) == compute_tail_probability(5.0, 3, 6, 12) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"admission": "visitrate"},
        {"pellet_input": "bits"},
        {"max_subgoals": 0},
        {"max_subgoals": 10**9},
        {"schedule_growth": 0.5},
        {"tail_threshold": float("nan")},
        {"pellet_scale": float("inf")},
        {"subgoals_start": -1},
        {"relative_visit_rate": True},
    ],
)
def test_bad_settings_raise_an_error_that_names_them(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SubgoalSettings(**options)
