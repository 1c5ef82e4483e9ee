"""Estimates with 95% intervals, as pure functions. NaN stands for what the data cannot tell.

The interquartile mean, the performance profile and the probability of improvement are those of Agarwal et al., "Deep
reinforcement learning at the edge of the statistical precipice" (2021). They take one array of scores for each task.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats
from statsmodels.stats.proportion import proportion_confint

RESAMPLE_COUNT = 5000
MIN_BOOTSTRAP_RUNS = 6
"""With fewer runs, even their full range contains the true median less than 95% of the time."""


class Estimate(NamedTuple):
    """A value and the bounds of its 95% interval. All three are arrays in a performance profile."""

    value: Any = math.nan
    low: Any = math.nan
    high: Any = math.nan

    def to_columns(self, name: str) -> dict[str, Any]:
        """Return the estimate as the columns `NAME`, `NAME_low` and `NAME_high`."""
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


def estimate_rate(outcomes: np.ndarray) -> Estimate:
    """Return the fraction of ones with Wilson's interval, which has a width at 0 of n and at n of n too."""
    if not len(outcomes):
        return Estimate()
    low, high = proportion_confint(outcomes.sum(), len(outcomes), method="wilson")
    return Estimate(float(outcomes.mean()), float(low), float(high))


def estimate_median(values: np.ndarray) -> Estimate:
    """Return the median. Infinite values rank above all others."""
    return _bootstrap([values], lambda sample: np.median(sample, axis=-1))


def estimate_interquartile_mean(task_scores: Sequence[np.ndarray]) -> Estimate:
    """Return the mean of the middle half of all runs."""
    return _bootstrap(task_scores, lambda *samples: stats.trim_mean(np.concatenate(samples, axis=-1), 0.25, axis=-1))


def estimate_performance_profile(task_scores: Sequence[np.ndarray], thresholds: np.ndarray) -> Estimate:
    """Return the fraction of runs that score above each of `thresholds`. All tasks have the same weight."""

    def compute_profile(*samples: np.ndarray) -> np.ndarray:
        return np.mean([np.less.outer(thresholds, sample).mean(axis=-1) for sample in samples], axis=0)

    return _bootstrap(task_scores, compute_profile)


def estimate_improvement_probability(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> Estimate:
    """Return the probability that a run of `first` beats one of `second` on a random task. A tie counts as half."""

    def compute_task_probability(first_sample: np.ndarray, second_sample: np.ndarray) -> np.ndarray:
        first_count, second_count = first_sample.shape[-1], second_sample.shape[-1]
        ranks = stats.rankdata(np.concatenate([first_sample, second_sample], axis=-1), axis=-1)
        return (ranks[..., :first_count].mean(axis=-1) - (first_count + 1) / 2) / second_count

    def compute_probability(*samples: np.ndarray) -> np.ndarray:
        return np.mean(list(map(compute_task_probability, samples[: len(first)], samples[len(first) :])), axis=0)

    return _bootstrap([*first, *second], compute_probability, min_runs=2 * MIN_BOOTSTRAP_RUNS)


def _bootstrap(
    strata: Sequence[np.ndarray], statistic: Callable[..., np.ndarray], min_runs: int = MIN_BOOTSTRAP_RUNS
) -> Estimate:
    """Return `statistic(*strata)` with its percentile interval. Each stratum is resampled separately."""
    sizes = [len(stratum) for stratum in strata]
    if min(sizes) == 0:
        return Estimate()
    # Sorted and seeded, so that the same runs give the same interval in any order.
    strata = [np.sort(stratum) for stratum in strata]
    if min(sizes) < 2 or sum(sizes) < min_runs:
        return Estimate(statistic(*strata))
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        distribution = stats.bootstrap(
            strata,
            lambda *samples, axis: statistic(*samples),
            n_resamples=RESAMPLE_COUNT,
            batch=max(1, 200_000 // sum(sizes)),
            vectorized=True,
            method="percentile",
            rng=np.random.default_rng(0),
        ).bootstrap_distribution
    # SciPy interpolates its bounds, which gives NaN beside an infinite value.
    return Estimate(statistic(*strata), *np.quantile(distribution, [0.025, 0.975], axis=-1, method="inverted_cdf"))


def estimate_rate_contrast(groups: Sequence[np.ndarray], weights: np.ndarray) -> Estimate:
    """Return a weighted sum of rates. Its interval is recovered from their Wilson intervals; for two, Newcombe's."""
    values, lows, highs = np.array([estimate_rate(group) for group in groups]).T
    total = float(weights @ values)
    lower_margins = np.where(weights > 0, values - lows, highs - values)
    upper_margins = np.where(weights > 0, highs - values, values - lows)
    return Estimate(total, total - math.hypot(*weights * lower_margins), total + math.hypot(*weights * upper_margins))


def estimate_mean_contrast(groups: Sequence[np.ndarray], weights: np.ndarray) -> Estimate:
    """Return a weighted sum of means with Welch's interval, which needs two values in each group and some variance."""
    sizes = np.array([len(group) for group in groups])
    if sizes.min() == 0:
        return Estimate()
    total = float(weights @ [group.mean() for group in groups])
    if sizes.min() == 1 or not any(np.ptp(group) for group in groups):
        return Estimate(total)
    variances = weights**2 * np.array([group.var(ddof=1) for group in groups]) / sizes
    degrees_of_freedom = variances.sum() ** 2 / (variances**2 / (sizes - 1)).sum()
    margin = float(stats.t.ppf(0.975, degrees_of_freedom) * math.sqrt(variances.sum()))
    return Estimate(total, total - margin, total + margin)
