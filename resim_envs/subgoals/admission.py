"""The rules that admit a candidate as a subgoal, or reject it."""

import math
from typing import NamedTuple

from resim_envs.subgoals.settings import SubgoalSettings

Z_95 = 1.959963984540054
MAX_TRIAL_EPISODES = 100
"""The episodes after which the observed visit rate decides, whatever its interval."""


class Evidence(NamedTuple):
    """The statistics of a candidate."""

    tail: float
    """The probability of a distance at least as great as the candidate's, in the partition of its nearest subgoal."""
    episodes: int = 0
    """The episodes that began and ended since its nomination."""
    visits: int = 0
    """Those in which some state was nearer to it than to any subgoal."""
    neighbor_visits: int = 0
    """Those that entered the partition of its nearest subgoal."""


class Verdict(NamedTuple):
    """A decision and its explanation."""

    admitted: bool
    reason: str


def get_visit_rate_threshold(subgoal_count: int) -> float:
    """Return the visit rate below which a candidate is admitted."""
    return max(0.5, 1 - 0.02 * subgoal_count**2)


def compute_adjusted_wald_interval(visits: int, episodes: int) -> tuple[float, float]:
    """Return the 95% adjusted Wald (Agresti-Coull) interval of `visits / episodes`."""
    total = episodes + Z_95**2
    center = (visits + Z_95**2 / 2) / total
    margin = Z_95 * math.sqrt(center * (1 - center) / total)
    return max(0.0, center - margin), min(1.0, center + margin)


def compute_tail_probability(distance: float, count: float, total: float, total_of_squares: float) -> float:
    """Return P(X >= distance) for the normal distribution fitted to a sample's sums; 1 if its variance is 0."""
    mean = total / max(count, 1)
    variance = total_of_squares / max(count, 1) - mean**2
    if variance <= 1e-12 * mean**2:
        return 1.0
    return math.erfc((distance - mean) / math.sqrt(2 * variance)) / 2


def judge_candidate(evidence: Evidence, subgoal_count: int, settings: SubgoalSettings) -> Verdict | None:
    """Return the verdict of the rule `settings.admission`, or None if it needs more episodes."""
    if settings.admission == "schedule":
        return Verdict(True, "the farthest state when the period ended")
    if settings.admission == "distance":
        return _judge_distance(evidence.tail, settings.tail_threshold)
    first = _judge_visit_rate(evidence, subgoal_count, settings.relative_visit_rate)
    if settings.admission == "visit-rate" or first is None or not first.admitted:
        return first
    second = _judge_distance(evidence.tail, settings.tail_threshold)
    return Verdict(second.admitted, f"{first.reason}; {second.reason}")


def _judge_distance(tail: float, threshold: float) -> Verdict:
    admitted = tail < threshold
    return Verdict(admitted, f"tail probability {tail:.2g} is {'' if admitted else 'not '}below {threshold:g}")


def _judge_visit_rate(evidence: Evidence, subgoal_count: int, relative: bool) -> Verdict | None:
    _, episodes, visits, neighbor_visits = evidence
    if episodes == 0:
        return None
    threshold = neighbor_visits / episodes / 2 if relative else get_visit_rate_threshold(subgoal_count)
    low, high = compute_adjusted_wald_interval(visits, episodes)
    # A threshold of 0 means that the nearest subgoal has no visit yet, which is no evidence against the candidate.
    if episodes < MAX_TRIAL_EPISODES and (low <= threshold <= high or threshold == 0):
        return None
    admitted = visits / episodes < threshold
    return Verdict(
        admitted,
        f"visited in {visits} of {episodes} episodes (interval {low:.2f} to {high:.2f}), "
        f"{'' if admitted else 'not '}below the threshold {threshold:.2f}",
    )
