"""Which layouts are open, which sub-environment works on which, and the findings of those that are complete."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from resim_envs.search.explorers import ExplorerFactory
from resim_envs.search.layout import Finding, Layout
from resim_envs.search.rollout import Explorer, Rollout
from resim_envs.search.tree import Node, walk_nodes

MAX_FINDINGS = 20
FIRST_LAYOUT_STEPS = 15_000
MIN_LAYOUT_STEPS = 2000
MIN_FALLBACK_STEPS = 4000
MAX_COARSE_IDLE_STEPS = 1500
PERSISTENT_FRACTION = 0.25
RETAINED_FRACTION = 0.75


@dataclass(slots=True, eq=False)
class Job:
    """What one sub-environment is doing."""

    layout: Layout
    explorer: Explorer
    rollout: Rollout


@dataclass(eq=False)
class Schedule:
    """Step counts are calls of `step` on one sub-environment. `jobs` has None for an idle one."""

    rng: np.random.Generator
    factory: ExplorerFactory
    jobs: list[Job | None]
    layouts: list[Layout] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    layout_step_limit: float = math.inf
    layout_count: int = 0
    exhausted_count: int = 0
    result_count: int = 0
    unrewarded_steps: int = 0
    """The steps since the last finding."""

    def choose_layout(self, has_guide: bool) -> Layout | None:
        """Return the layout that needs another sub-environment most, or None if it is time for a new one."""
        busy_jobs, candidates = [job for job in self.jobs if job], []
        for layout in self.layouts:
            if layout.shortener:
                if layout.shortener.is_parallel or all(job.explorer is not layout.shortener for job in busy_jobs):
                    return layout
            elif layout.is_persistent and layout.reported and has_guide:
                if self.rng.random() < PERSISTENT_FRACTION:
                    return layout
            elif not layout.has_goal:
                candidates.append(layout)
        # One layout at a time gives the first trajectories soonest. A good guide needs no help from other rollouts.
        layout_count = min(len(self.jobs), 1 + self.result_count // 2) if has_guide else 1
        if sum(not layout.is_fallback for layout in candidates) < layout_count or self._needs_view_fallback():
            return None
        if len(self.jobs) == 1:
            return candidates[int(self.rng.random() * len(candidates))]
        return min(candidates, key=[job.layout for job in busy_jobs].count)

    def open_layout(
        self, root: Node, features: Any, cell: Any, has_guide: bool, layouts_vary: bool, is_persistent: bool
    ) -> Job:
        """Add the layout of the reset state `root`, and return its first job."""
        is_fallback = self._needs_view_fallback()
        archive = self.factory.make_archive(root, features, cell, is_fallback)
        if self.layout_step_limit == math.inf and self.factory.profile.is_symbolic and layouts_vary:
            self.layout_step_limit = FIRST_LAYOUT_STEPS
        step_limit = math.inf if is_persistent else self.layout_step_limit
        layout = Layout(root, archive, step_limit, has_guide, is_persistent, is_fallback, is_unaided_running=has_guide)
        self.layouts.append(layout)
        self.layout_count += 1
        return Job(layout, archive, archive.start_unaided_rollout(root) if has_guide else archive.start_rollout(False))

    def end_jobs(self, condition: Callable[[Job], bool]) -> None:
        """Make the sub-environments idle whose jobs meet `condition`."""
        for index, job in enumerate(self.jobs):
            if job and condition(job):
                job.layout.is_unaided_running &= not job.rollout.is_unaided
                self.jobs[index] = None

    def review_layouts(self) -> list[tuple[Finding, bool]]:
        """Close the layouts that are done or hopeless. Return the complete findings, each with `is_solved_unaided`."""
        results = []
        for layout in self.layouts.copy():
            if layout.archive.idle_steps > MAX_COARSE_IDLE_STEPS and self.factory.quantizer.narrow_bins():
                layout.archive.idle_steps = 0  # the search goes on from the stored states, with finer cells
            is_due = layout.step_count >= min(layout.report_step, layout.step_limit) or layout.is_stalled
            if is_due and (finding := self._review_layout(layout)):
                results.append((finding, layout.is_solved_unaided))
        return results

    def list_findings(self) -> list[Finding]:
        """Return the best finding of each layout, the best first."""
        superseded = [layout.reported for layout in self.layouts]
        findings = [finding for finding in self.findings if finding not in superseded]
        findings += [layout.best for layout in self.layouts if layout.best]
        return sorted(findings, key=lambda finding: finding.rank, reverse=True)

    def evict_nodes(self, max_bytes: int, node_bytes: float) -> float:
        """Drop states until the nodes that are still referenced take 75% of `max_bytes`, and return their bytes."""
        while True:
            leaves = [node for layout in self.layouts for node in layout.list_nodes()]
            nodes = walk_nodes([*leaves, *(finding.node for finding in self.findings)])
            byte_count = sum(len(node.data) + node_bytes for node in nodes)
            if byte_count <= RETAINED_FRACTION * max_bytes:
                return byte_count
            self.end_jobs(lambda job: True)
            if archives := [layout.archive for layout in self.layouts if len(layout.archive) > 2]:
                max(archives, key=len).evict_nodes()
            elif len(self.findings) > 1:
                self.findings.pop()
            else:
                raise MemoryError(
                    f"max_bytes={max_bytes:,} is too small: single trajectories of this task take "
                    f"{byte_count:,.0f} bytes"
                )

    def _needs_view_fallback(self) -> bool:
        is_slow = self.factory.has_view_fallback and self.unrewarded_steps > MIN_FALLBACK_STEPS
        return is_slow and not any(layout.is_fallback for layout in self.layouts)

    def _review_layout(self, layout: Layout) -> Finding | None:
        if layout.shortener and layout.shortener.remaining_steps <= 0:
            layout.shortener = None
        if layout.has_goal:
            self.end_jobs(
                lambda job: job.layout is layout and job.explorer is not layout.shortener and not job.rollout.is_unaided
            )
        if layout.shortener or layout.is_unaided_running:
            return None
        result = layout.best if layout.report_step < math.inf else None
        if layout.best and layout.best is not layout.reported:
            findings = [layout.best, *(finding for finding in self.findings if finding is not layout.reported)]
            self.findings = sorted(findings, key=lambda finding: finding.rank, reverse=True)[:MAX_FINDINGS]
            layout.reported, layout.report_step = layout.best, math.inf
        self.result_count += result is not None
        if layout.is_stalled or not layout.is_persistent or self.factory.profile.has_success:
            self._close_layout(layout, result is not None)
        return result

    def _close_layout(self, layout: Layout, has_result: bool) -> None:
        self.layouts.remove(layout)
        self.end_jobs(lambda job: job.layout is layout)
        if has_result:
            previous_limit = 0 if self.layout_step_limit == math.inf else self.layout_step_limit
            self.layout_step_limit = max(MIN_LAYOUT_STEPS, 2 * layout.step_count, 0.8 * previous_limit)
        elif not layout.is_stalled:
            self.layout_step_limit = max(self.layout_step_limit, 1.5 * layout.step_limit)
        else:
            self.exhausted_count += 1
            self.factory.quantizer.refine_cells()
