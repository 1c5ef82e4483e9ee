"""The search from one reset, and the best trajectory that it has found."""

from __future__ import annotations

import math
from dataclasses import dataclass

from resim_envs.search.rollout import Archive
from resim_envs.search.shortening import Shortener
from resim_envs.search.tree import Node

MIN_IMPROVEMENT_STEPS = 2000
MIN_STALL_STEPS = 2000


@dataclass(eq=False)
class Finding:
    """The last node of a trajectory that the search stores as a result."""

    node: Node
    success: float
    terminated: bool
    is_goal: bool
    """Whether it succeeded, or terminated with an unusual reward: there is nothing to add but a shorter way."""
    is_rewarded: bool
    """Whether it ends with a success or a reward. Otherwise it is a complete episode of a task with dense costs."""

    @property
    def rank(self) -> tuple[bool, bool, float, int]:
        """Higher is better."""
        return self.success == 1, self.is_rewarded, self.node.score, -self.node.depth


@dataclass(eq=False)
class Layout:
    """Step counts are calls of `step` on one sub-environment."""

    root: Node
    archive: Archive
    step_limit: float
    """The steps after which it is abandoned if it has found nothing."""
    is_guided: bool
    is_persistent: bool
    """Whether the search goes on for a higher return after each result."""
    is_fallback: bool
    """Whether it uses views, beside the layouts that use the task's fixed cells."""
    step_count: int = 0
    best: Finding | None = None
    reported: Finding | None = None
    report_step: float = math.inf
    """The `step_count` at which `best` becomes a result, if no shortener is at work."""
    shortener: Shortener | None = None
    is_unaided_running: bool = False
    is_solved_unaided: bool = False

    @property
    def is_stalled(self) -> bool:
        """Whether the later half of its steps found no new cell."""
        return self.archive.idle_steps > max(MIN_STALL_STEPS, self.step_count // 2)

    @property
    def has_goal(self) -> bool:
        """Whether `best` is a goal that was not reported yet."""
        return self.best is not self.reported and self.best is not None and self.best.is_goal

    def set_best(self, finding: Finding, improves_returns: bool) -> None:
        """Store a better finding, and schedule its report: with `improves_returns`, only after further steps."""
        self.best = finding
        if finding.is_goal or (finding.is_rewarded and not improves_returns):
            self.report_step = self.step_count
        elif finding.is_rewarded and self.report_step == math.inf:
            self.report_step = self.step_count + max(MIN_IMPROVEMENT_STEPS, self.step_count)

    def list_nodes(self) -> list[Node]:
        """Return the nodes that it refers to."""
        findings = [finding.node for finding in (self.best, self.reported) if finding]
        return [*self.archive.list_nodes(), *findings, *(self.shortener.list_nodes() if self.shortener else ())]
