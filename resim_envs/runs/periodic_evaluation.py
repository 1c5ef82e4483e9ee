"""Evaluation during training: when it runs, on how many episodes, and when a target counts as reached.

Every decision follows from step counts, so the same seed gives the same run. Costs are in training steps.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from resim_envs.runs import evaluation
from resim_envs.runs.episode_statistics import Outcomes
from resim_envs.runs.evaluation import BATCH_SIZE, Evaluation, Policy
from resim_envs.runs.flags import AgentArgs
from resim_envs.tasks import Task

FIRST_SEED, SEED_COUNT = 3_000_000_000, 1_000_000_000
FULL_EPISODES = 100  # of a complete evaluation, and of a confirmation
CLEAR_MARGIN = 2.0  # standard errors between a mean and a target
GROWTH, GROWTH_NEAR_TARGET = 1.1, 1.03  # the ratio between the steps of successive evaluations
PLANNED_FRACTION = 0.8  # of the budget; the rest absorbs episodes that are longer than expected
NEAR_TARGET_BUDGET = 1.0  # for each step: waiting for an evaluation then wastes about as much as it costs
MAX_OVERRUN = 2000  # the cost above the budget at which episodes are aborted; later evaluations compensate for it
MIN_BATCH_COST = 3.5  # of a step of few rows, where the overhead of the policy call dominates
NATIVE_STEP_COST = 0.05  # of one row of a native vector environment
FINAL_BUDGET_RANGE = (2000, 20_000)  # within it, the final evaluation may cost as much as the run so far
NO_EPISODES = Evaluation(np.zeros(0), np.zeros(0, np.int64), np.zeros(0))


class _Aborted(Exception):
    """The evaluation has exceeded its budget, or the run was interrupted."""


@dataclass
class _State:
    next_seed: int
    episode_cost: float
    next_step: float = 0.0
    total_cost: float = 0.0
    free_episodes: int = 2 * FULL_EPISODES
    """Episodes of a promising policy that are not yet charged, so that a failed confirmation delays nothing."""
    step: int = 0
    results: tuple[Any, ...] = tuple(vars(NO_EPISODES).values())
    confirmed_targets: tuple[float | None, ...] = ()


class PeriodicEvaluator:
    """Evaluates a policy at growing intervals within `args.eval_fraction` of the time, and confirms the targets."""

    def __init__(
        self, args: AgentArgs, task: Task, step_cost: float, stack: ExitStack, should_abort: Callable[[], bool]
    ) -> None:
        self._args, self._task, self._stack, self._should_abort = args, task, stack, should_abort
        self._targets, self._step_cost = (args.target_return, args.target_success), step_cost * task.action_repeat
        self._budget_per_step = args.eval_fraction / (1 - args.eval_fraction)
        self._is_native = evaluation.uses_native_env(args, task)
        self._row_cost, self._min_count = (NATIVE_STEP_COST, FULL_EPISODES) if self._is_native else (1.0, 2)
        first_seed = FIRST_SEED + int(np.random.default_rng([args.seed, 1]).integers(SEED_COUNT))
        self.state = _State(first_seed, self._step_cost * self._row_cost * min(task.max_episode_steps or 10, 100))

    @property
    def last_evaluation(self) -> Evaluation:
        """The result of the latest evaluation, which was at `state.step`."""
        return Evaluation(*self.state.results)

    @property
    def is_solved(self) -> bool:
        """Whether the latest evaluation confirmed the targets."""
        return self.state.confirmed_targets == self._targets

    def evaluate_if_due(self, policy: Policy, step: int, epoch_steps: int, training: Outcomes) -> None:
        """Evaluate if another epoch would pass the scheduled step, and the budget allows it.

        The budget grows faster while the latest evaluation or the `training` episodes are near the targets.
        """
        state = self.state
        if self._is_near_targets(self.last_evaluation) or self._is_near_targets(training):
            state.total_cost -= max(0, NEAR_TARGET_BUDGET - self._budget_per_step) * epoch_steps
        budget = PLANNED_FRACTION * self._budget_per_step * step - state.total_cost
        if step + epoch_steps <= state.next_step or budget < self._min_count * state.episode_cost:
            return
        max_cost = self._budget_per_step * step - state.total_cost + MAX_OVERRUN
        result = self._evaluate(policy, step, budget, max_cost, -CLEAR_MARGIN)
        state.next_step = step * (GROWTH_NEAR_TARGET if self._compute_margin(result) > -CLEAR_MARGIN else GROWTH)

    def evaluate_final(self, policy: Policy, step: int) -> None:
        """Evaluate on 100 episodes, or on as many as the remaining budget allows."""
        is_complete = self.state.step == step and len(self.last_evaluation.returns) >= FULL_EPISODES
        if self._budget_per_step and not is_complete:
            budget = max(self._budget_per_step * step - self.state.total_cost, np.clip(step, *FINAL_BUDGET_RANGE))
            self._evaluate(policy, step, budget, 1.5 * budget, -math.inf)

    def _evaluate(self, policy: Policy, step: int, budget: float, max_cost: float, min_margin: float) -> Evaluation:
        """Add rounds of episodes while `budget` lasts and the margin to the targets is at least `min_margin`."""
        state, self._result, is_confirmed = self.state, NO_EPISODES, False
        planned_cost, max_cost = state.total_cost + budget, state.total_cost + max_cost
        with suppress(_Aborted):
            while True:
                count, margin = len(self._result.returns), self._compute_margin(self._result)
                affordable_count = int((planned_cost - state.total_cost) / state.episode_cost)
                if margin >= 0 and count >= BATCH_SIZE:
                    is_confirmed = self._confirm_targets(policy)
                    break
                if margin >= 0:
                    self._run_round(policy, min(2 * count, BATCH_SIZE - count))
                elif count and (count >= FULL_EPISODES or affordable_count < self._min_count or margin < min_margin):
                    break
                else:
                    count = min(affordable_count // 2 + 1, max(count, BATCH_SIZE), FULL_EPISODES - count)
                    self._run_round(policy, count, max_cost)
        if len(self._result.returns):
            state.step, state.results = step, tuple(vars(self._result).values())
            state.confirmed_targets = self._targets if is_confirmed else ()
        return self._result

    def _confirm_targets(self, policy: Policy) -> bool:
        """Require the targets on 100 fresh episodes, and unless the margin is clear, on 100 more with a margin."""
        for _ in range(2):
            fresh = NO_EPISODES
            while (count := len(fresh.returns)) < FULL_EPISODES:
                fresh += self._run_round(policy, min(max(count, 2 * BATCH_SIZE), FULL_EPISODES - count))
                if self._compute_margin(fresh) < (-CLEAR_MARGIN if len(fresh.returns) < FULL_EPISODES else 0):
                    return False
            if self._compute_margin(self._result) >= CLEAR_MARGIN:
                break
        return self._compute_margin(self._result) >= CLEAR_MARGIN / 2

    def _is_near_targets(self, result: Evaluation | Outcomes) -> bool:
        return len(result.returns) >= BATCH_SIZE and self._compute_margin(result) > -CLEAR_MARGIN

    def _compute_margin(self, result: Evaluation | Outcomes) -> float:
        """Return the standard errors by which `result` exceeds the hardest target; NaN without targets or episodes."""
        (target_return, target_success), count, margins = self._targets, len(result.returns), []
        if count and target_return is not None:
            margins.append((float(result.returns.mean()) - target_return, float(result.returns.std())))
        if count and target_success is not None:
            deviation = math.sqrt(target_success * (1 - target_success))
            margins.append((float(np.mean(result.successes == 1)) - target_success, deviation))
        # Without variance, a mean that equals its target exceeds it clearly.
        return min(((gap + 1e-9) * math.sqrt(count) / max(std, 1e-12) for gap, std in margins), default=math.nan)

    @cached_property
    def _envs(self) -> VectorEnv:
        return self._stack.enter_context(closing(evaluation.make_eval_envs(self._args, self._task, self._is_native)))

    def _run_round(self, policy: Policy, count: int, max_cost: float = math.inf) -> Evaluation:
        state, count, initial_cost = self.state, max(count, self._min_count), self.state.total_cost

        def charge_step(running_count: int) -> None:
            state.total_cost += self._step_cost * max(MIN_BATCH_COST, 1 + self._row_cost * running_count)
            if state.total_cost > max_cost:
                state.episode_cost = 2 * max(state.episode_cost, (state.total_cost - initial_cost) / count)
            if state.total_cost > max_cost or self._should_abort():
                raise _Aborted

        seeds, state.next_seed = range(state.next_seed, state.next_seed + count), state.next_seed + count
        criterion, max_steps = self._task.success_criterion, evaluation.get_step_cap(self._task)
        result = evaluation.run_episodes(policy, self._envs, seeds, criterion, max_steps, charge_step)
        state.episode_cost = (state.total_cost - initial_cost) / count
        if max_cost == math.inf and state.free_episodes > 0:
            state.total_cost, state.free_episodes = initial_cost, state.free_episodes - count
        self._result += result
        return result
