"""The division of the sub-environments among strategies."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from resim_envs.curriculum.history import STEP_FIELDS, HistoryScope
from resim_envs.curriculum.starts import Starts
from resim_envs.curriculum.strategy import PRIMARY, Strategy


@dataclass
class Role:
    """A strategy, its sub-environments, the data that it reads, and its latest starts."""

    strategy: Strategy
    indices: range
    scope: HistoryScope
    starts: Starts | None = None
    first_id: int = 0  # the number of starts that it chose before `starts`
    assigned_count: int = 0  # how many times one of `starts` was assigned to a sub-environment


def allocate_roles(fractions: Mapping[Strategy, float], num_envs: int) -> list[Role]:
    """Give each strategy its fraction of `num_envs`, rounded. The primary sub-environments come first."""
    names = [PRIMARY, *(strategy.name for strategy in fractions)]
    if len(set(names)) < len(names):
        raise ValueError(f"every role needs a unique name, got {names}; set the attribute `name` of each strategy")
    all_fractions = np.array([1 - sum(fractions.values()), *fractions.values()], np.float64)
    if all_fractions[0] < 1e-9:
        raise ValueError(f"the shares add up to {1 - all_fractions[0]:g}, which leaves no primary sub-environment")
    exact_counts = (all_fractions * num_envs).round(9)
    counts = exact_counts.astype(np.intp)
    counts[np.argsort(counts - exact_counts, kind="stable")[: num_envs - counts.sum()]] += 1
    if not counts.all():
        raise ValueError(
            f"num_envs={num_envs} is too few for the shares: {names[counts.argmin()]!r} gets no sub-environment; "
            f"use num_envs={math.ceil(round(1 / all_fractions.min(), 6))} or more"
        )
    bounds, role_names = counts.cumsum().tolist(), np.repeat(names, counts)
    return [
        _make_role(strategy, range(start, stop), role_names)
        for strategy, start, stop in zip(fractions, bounds, bounds[1:], strict=False)
    ]


def _make_role(strategy: Strategy, indices: range, role_names: NDArray[np.str_]) -> Role:
    if isinstance(strategy.reads, str):
        raise TypeError(f"`reads` of the strategy {strategy.name!r} must be a tuple of names, got {strategy.reads!r}")
    if strategy.chooses_per_episode and strategy.needs_advantages:
        raise ValueError(f"the strategy {strategy.name!r} cannot set both chooses_per_episode and needs_advantages")
    fields = {field for field in STEP_FIELDS if getattr(strategy, f"needs_{field}")}
    if strategy.needs_advantages:
        fields.add("steps")
    return Role(strategy, indices, HistoryScope(np.isin(role_names, list(strategy.reads)), frozenset(fields), indices))
