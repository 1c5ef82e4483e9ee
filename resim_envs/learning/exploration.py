"""Where an agent's trajectories come from with `--algo explore` and `--algo backward`, and when it searches again."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tqdm import tqdm

from resim_envs.curriculum import BackwardCurriculum, ResimulationVectorEnv
from resim_envs.learning.curriculum_args import CurriculumArgs
from resim_envs.learning.normalizers import ObservationNormalizer
from resim_envs.runs import TrainingRun
from resim_envs.search import Search, SearchResult, load_demonstrations
from resim_envs.state.trajectory import Trajectory
from resim_envs.tasks import compute_success_rate, read_lives
from resim_envs.tasks.importing import import_object

SEARCH_ENV_COUNT = 8
SEARCH_EPOCH_DECISIONS = 1024
# Where layouts vary, a search ends with this many trajectories, or when the policy found 5 of the last 10 alone.
LAYOUT_TRAJECTORY_COUNT, UNAIDED_COUNT, UNAIDED_WINDOW = 20, 5, 10
# A phase of learning or of renewed search lasts this many decisions, or this fraction of all steps so far.
MIN_PHASE_DECISIONS, PHASE_FRACTION = 10_000, 1 / 3
MIN_GAIN = 0.1
LEARNED_FRACTION = 0.5
SUFFICIENT_SCORE = 0.9
SUFFICIENT_FIXED_LAYOUT_SUCCESS = 0.25  # on one layout, more trajectories teach little to a policy that often succeeds


@dataclass
class _Phase:
    """A period of searching or of learning."""

    is_searching: bool
    end_step: float = math.inf
    frontier_sum: int = 0
    """Of the curriculum's frontiers when the phase began."""
    returns: list[float] = field(default_factory=list)
    """Of the episodes that began with the task's own reset."""
    successes: list[float] = field(default_factory=list)
    were_unaided: list[bool] = field(default_factory=list)
    """For each new trajectory, whether the policy found it alone."""


@dataclass
class _State:
    phase: _Phase
    previous_return: float = -math.inf
    """What a new trajectory must exceed: the policy's last mean return, or the best return if it often earns that."""
    previous_score: float = -math.inf
    trajectory_count: int = 0
    demonstration_steps: int = 0
    counted_steps: int = 0
    """The steps of the probe, the search and replayed demonstrations that `global_step` already contains."""
    reward_unit: float = 1.0
    clips_rewards: bool = False
    rewards_success: bool = False
    has_search: bool = False
    lives: Any = 0
    """Each sub-environment's `info["lives"]` at the previous step of its episode."""


class Exploration:
    """Supplies trajectories to an agent and to the `BackwardCurriculum` of its `envs`. Other algos never search.

    While `is_searching`, call `search` instead of stepping `envs`. After each `envs.update` call `review_progress`.
    Pass `take_step_count()` to every `run.end_epoch` as `search_steps`. An agent that `is_off_policy` gets the first
    reward's trajectory at once, because it raises a return in fewer steps than the search does.
    """

    def __init__(
        self,
        args: CurriculumArgs,
        run: TrainingRun,
        envs: ResimulationVectorEnv,
        normalizer: ObservationNormalizer,
        is_off_policy: bool = False,
    ) -> None:
        self._is_off_policy = is_off_policy
        self._args, self._run, self._envs, self._normalizer = args, run, envs, normalizer
        self._curriculum: Any = envs.strategies.get(BackwardCurriculum.name)
        self._state = _State(_Phase(args.search_first or bool(args.demos), args.first_search_steps or math.inf))
        if args.is_explore_automatic and not run.global_step:
            evidence = f"{args.probe_steps:,} random steps saw no success and no reward that leads to one"
            print(f"{evidence}, so this run uses --algo explore", file=sys.stderr)
        run.register_state(exploration=self._state)
        self._search = self._make_search() if self._state.has_search else None
        run.close_on_exit(self)

    @property
    def is_searching(self) -> bool:
        """Whether the next epoch belongs to the search, or to loading the demonstrations."""
        return self._state.phase.is_searching

    @property
    def trajectory_count(self) -> int:
        """The number of trajectories that `search` has returned."""
        return self._state.trajectory_count

    @property
    def layouts_vary(self) -> bool:
        """Whether resets differ so much that one trajectory does not serve them all."""
        return self._search.layouts_vary if self._search else self.trajectory_count > 1

    @property
    def has_complete_trajectory(self) -> bool:
        """Whether restarts have succeeded from the first step of some trajectory."""
        return bool(self.trajectory_count and self._curriculum.is_complete.any())

    def take_step_count(self) -> int:
        """Return the simulator steps of the probe, the search and the demonstrations since the previous call."""
        step_count = self._count_pending_steps()
        self._state.counted_steps += step_count
        return step_count

    def search(self, guide: Callable[[Any], Any]) -> list[SearchResult]:
        """Search for one epoch, and return the new trajectories that succeed or are better than the policy's episodes.

        `guide` is the policy, as `Search.run` takes it. With `search_first`, the first trajectories also set the
        normalizer's statistics and the unit of `convert_rewards`.
        """
        args, state, is_first = self._args, self._state, self._args.search_first and not self.trajectory_count
        if args.demos and not self.trajectory_count:
            demonstrations, state.demonstration_steps = load_demonstrations(args.demos, self._run.task)
            results = [SearchResult(trajectory, is_unaided=False) for trajectory in demonstrations]
        else:
            self._search = self._search or self._make_search()
            remaining_steps = self._run.remaining_steps - self._count_pending_steps()
            max_steps = min(SEARCH_EPOCH_DECISIONS * args.action_repeat, remaining_steps)
            results = [
                result
                for result in self._search.run(max_steps, None if is_first else guide)
                if result.trajectory.success == 1 or result.trajectory.episode_return > state.previous_return
            ]
        is_overdue = self._run.global_step >= state.phase.end_step
        self._curriculum.add_trajectories([result.trajectory for result in results])
        if is_first and (results or is_overdue):
            self._set_scales([result.trajectory for result in results])
        state.trajectory_count += len(results)
        were_unaided = state.phase.were_unaided = state.phase.were_unaided + [each.is_unaided for each in results]
        has_enough = len(were_unaided) >= (LAYOUT_TRAJECTORY_COUNT if self._search and self.layouts_vary else 1)
        is_reliable = sum(were_unaided[-UNAIDED_WINDOW:]) >= UNAIDED_COUNT
        if has_enough or is_reliable or is_overdue:
            self._begin_phase(is_searching=False)
            self._announce(f"learning from {state.trajectory_count} trajectory(s)")
        return results

    def end_attempts(self, rewards: Any, terminated: Any, truncated: Any, info: dict[str, Any]) -> Any:
        """Return where a step is terminal for the critic. Call it after every step of `envs`.

        While trajectories are learned in stages, a lost life is terminal, and it or a reward ends a restart.
        """
        if not (self.trajectory_count and self._curriculum.has_stages):
            return terminated
        lives = np.array(read_lives(info, len(rewards)))
        has_lost_life, self._state.lives = lives < self._state.lives, lives * ~(terminated | truncated)
        self._envs.truncate_restarts(has_lost_life | (rewards > 0))
        return terminated | has_lost_life

    def review_progress(self) -> None:
        """Record the latest episodes. At the end of a phase of learning that gained little, return to the search."""
        state, history = self._state, self._envs.last_history
        if history is None or not self._args.search_on_stall or not self._args.has_algo("explore"):
            return
        if state.phase.end_step == math.inf:
            self._begin_phase(is_searching=False)
        episodes, phase = history.all_episodes, state.phase
        phase.returns += episodes.returns[episodes.from_task_reset].tolist()
        phase.successes += episodes.success[episodes.from_task_reset].tolist()
        if self._run.global_step < phase.end_step or not phase.returns:
            return
        score, unit, is_sufficient = self._score_phase()
        has_improved = score > state.previous_score + MIN_GAIN * unit or self._sum_frontiers() < phase.frontier_sum
        mean_return = float(np.mean(phase.returns))
        best_return = max((each.episode_return for each in self._curriculum.trajectories), default=-math.inf)
        is_learned = not self.layouts_vary and best_return > mean_return > LEARNED_FRACTION * best_return
        state.previous_score, state.previous_return = score, best_return if is_learned else mean_return
        has_stages_left = self._curriculum.has_stages and not self._curriculum.is_complete.all()
        self._begin_phase(is_searching=not (has_improved or is_sufficient or has_stages_left))
        if self.is_searching:
            self._announce("learning has stalled, so the search continues")

    def convert_rewards(self, rewards: Any, successes: Any, terminated: Any) -> Any:
        """Return the rewards to learn from, scaled so that the values along the first trajectory are about 1.

        If that trajectory's rewards were constant until its success, success itself is the reward. If it is learned in
        stages and has no costs, which would outweigh clipped rewards, they are clipped to the size of its first.
        """
        if self._state.clips_rewards:
            return (rewards / self._state.reward_unit).clip(-1, 1)
        if not self._state.rewards_success:
            return rewards / self._state.reward_unit
        return (successes == 1) * np.where(terminated, 1.0, 1 / self._state.reward_unit)

    def close(self) -> None:
        """Report a search that has used the run's budget without a result."""
        if self._search and self.is_searching and not self.trajectory_count and self._run.should_stop:
            has_finding = self._search.first_finding_step is not None
            outcome = "a reward, but was still improving the way to it" if has_finding else "no reward to learn from"
            print(
                f"The search saved {self._search.state_count:,} states and found {outcome}. Raise --total-timesteps, "
                "or run `resim explore` on the task to see what it covers.",
                file=sys.stderr,
            )

    def _announce(self, message: str) -> None:
        if not self._args.quiet:
            tqdm.write(f"Step {self._run.global_step + self._count_pending_steps():,}: {message}", sys.stderr)

    def _count_pending_steps(self) -> int:
        search_steps = self._search.step_count if self._search else 0
        return self._args.probe_steps + self._state.demonstration_steps + search_steps - self._state.counted_steps

    def _score_phase(self) -> tuple[float, float, bool]:
        """Return the success rate or else the mean return, its unit, and whether it makes a search needless."""
        phase, trajectories = self._state.phase, self._curriculum.trajectories
        if not math.isnan(rate := compute_success_rate(phase.successes)):
            return rate, 1.0, rate >= (SUFFICIENT_SCORE if self.layouts_vary else SUFFICIENT_FIXED_LAYOUT_SUCCESS)
        mean_return = float(np.mean(phase.returns))
        best_return = max([mean_return, *(trajectory.episode_return for trajectory in trajectories)])
        is_near_best = best_return - mean_return <= (1 - SUFFICIENT_SCORE) * abs(best_return)
        return mean_return, abs(best_return), is_near_best and any(each.terminated for each in trajectories)

    def _sum_frontiers(self) -> int:
        """Return 0 where layouts vary: progress on the trajectories' own layouts then says little about others."""
        return 0 if self.layouts_vary else int(self._curriculum.frontiers.sum())

    def _begin_phase(self, is_searching: bool) -> None:
        step = self._run.global_step
        duration = max(MIN_PHASE_DECISIONS * self._args.action_repeat, PHASE_FRACTION * step)
        self._state.phase = _Phase(is_searching, step + duration, self._sum_frontiers())

    def _set_scales(self, trajectories: list[Trajectory]) -> None:
        batches = [trajectory.observations for trajectory in trajectories]
        batches += [self._search.get_observation_sample()] if self._search else []
        self._normalizer.update(np.concatenate([self._normalizer.flatten(batch) for batch in batches]))
        if trajectories:
            self._set_reward_unit(trajectories[0])

    def _set_reward_unit(self, first: Trajectory) -> None:
        state, gamma = self._state, self._args.gamma
        state.rewards_success = first.success == 1 and len(np.unique(first.rewards[:-1].round(9))) <= 1
        is_rewarded = first.rewards > first.rewards.min()
        if self._curriculum.has_stages and first.rewards.min() >= 0:
            state.clips_rewards, state.reward_unit = True, float(first.rewards[first.rewards > 0][0])
        elif state.rewards_success or (not first.terminated and (is_rewarded[1:] & is_rewarded[:-1]).any()):
            # A reward that recurs at every step adds up over the discount's horizon.
            largest_reward = 1.0 if state.rewards_success else float(np.abs(first.rewards).max())
            state.reward_unit = largest_reward * max(1.0, 1 / (3 * (1 - gamma) + 1e-3)) or 1.0
        else:
            values = itertools.accumulate(first.rewards[::-1].tolist(), lambda value, reward: reward + gamma * value)
            state.reward_unit = max(map(abs, values)) or 1.0

    def _make_search(self) -> Search:
        args, run, task = self._args, self._run, self._run.task
        search = Search(
            run.close_on_exit(task.make_vector_env(SEARCH_ENV_COUNT)),
            seed=args.seed,
            success_criterion=task.success_criterion,
            cell_fn=import_object(args.cell_fn) if isinstance(args.cell_fn, str) else args.cell_fn,
            max_episode_steps=task.max_episode_steps,
            action_repeat=args.action_repeat,
            improves_returns=not self._is_off_policy,
        )
        run.register_state(search=search)
        self._state.has_search = True
        return search
