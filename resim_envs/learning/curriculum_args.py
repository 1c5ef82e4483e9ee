"""The flags that choose an agent's curriculum, and the vector environment that they describe."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from resim_envs.curriculum import BackwardCurriculum, ResimulationVectorEnv, Strategy, make_algo
from resim_envs.curriculum.algos import list_algo_items
from resim_envs.runs import AgentArgs, PythonOnly, TrainingRun, require_within
from resim_envs.runs.global_rngs import isolate_global_rngs
from resim_envs.search import choose_action_repeat, probe_task, read_action_repeat
from resim_envs.tasks.task import MAX_DECISIONS

MAX_PROBE_STEPS = 2000
MIN_EXPLORE_STEPS = 2000
MAX_FIRST_SEARCH_STEPS = 100_000


@dataclass
class CurriculumArgs(AgentArgs):
    """Base of the `Args` of an agent that trains on a `ResimulationVectorEnv`."""

    algo: str | PythonOnly[Any] = "sg"
    """explore (search first; the default on a sparse task without goals), backward (from --demos), none (the default
    on other tasks without goals), sg (replay goals, mistakes and successes; the default with goals) or its parts g, s,
    s+, s-, sg+ and sg-, uniform, her, or module:Class; combine them with commas"""
    strategy_kwargs: str | PythonOnly[dict] = "{}"
    """keyword arguments of your own strategy, as JSON"""
    resim_share: float = 2 / 3
    """the fraction of the sub-environments that resimulate"""
    repeats: int | None = None
    """episodes run from each chosen start; None repeats it all epoch"""
    swing_length: bool = False
    """replay only a swing event's length, and bootstrap from the value there"""
    time_cut: float = 0.0
    """the fraction of resimulating sub-environments that replay a success in no more steps than it took"""
    num_envs: int = 18
    """the number of sub-environments"""
    gamma: float = 0.98
    """the discount"""
    demos: str | None = None
    """for backward: a Trajectory file, a directory of them, or a Minari dataset's directory"""
    cell_fn: str | PythonOnly[Callable[[Any], Any]] | None = None
    """for explore: your own function from an observation to its cell, as module:function"""
    search_first: bool = False
    """for explore: search before learning, instead of only when learning stalls; by default if rewards are sparse"""
    first_search_steps: int | None = None
    """with --search-first: begin to learn after this many steps even without a trajectory"""
    search_on_stall: bool = True
    """for explore: return to the search when learning stalls"""
    is_explore_automatic: PythonOnly[bool] = False
    """whether the probe chose explore, which the run then says"""
    probe_steps: PythonOnly[int] = 0
    """the steps of the probe that chose the defaults, which count as training steps"""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_within(self, 1, 10**6, "num_envs repeats")
        require_within(self, 1, 10**12, "first_search_steps")
        require_within(self, 0, 1, "gamma")

    def validate(self) -> None:
        """Raise `ValueError` for an unknown `algo`, and for flags that it would ignore."""
        condition = f"with --algo {self.algo}"
        if not self.make_strategies(has_goals=True):
            self.reject_flags("repeats", condition)
        if not self.has_algo("explore"):
            self.reject_flags("cell_fn first_search_steps search_on_stall", condition)
        if not self.has_algo("explore", "backward"):
            self.reject_flags("demos search_first", condition)
        if self.has_algo("backward") and not self.demos:
            raise ValueError("--algo backward needs --demos; --algo explore finds its own trajectories")
        if not self.search_first:
            self.reject_flags("first_search_steps", "without --search-first")

    def has_algo(self, *names: str) -> bool:
        """Return whether `algo` is one of `names`, or combines one with others."""
        return any(item in names for item, _ in list_algo_items(self.algo, self.resim_share))

    def choose_exploration(self, max_decisions: int = MAX_DECISIONS) -> dict[str, Any]:
        """Return the defaults that follow from a probe of random actions: whether to explore, and the action repeat.

        Without an explicit `algo`, a task without goals gets explore if its rewards are sparse.
        """
        task, is_explicit = self.make_task(), "algo" in self._explicit_names or self.swing_length or self.time_cut
        if self.demos:
            with isolate_global_rngs(self.seed):
                stored_repeat = read_action_repeat(self.demos)
                repeat, steps = (stored_repeat, 0) if stored_repeat else choose_action_repeat(task, max_decisions)
            return {"algo": "backward", "search_first": True, "action_repeat": repeat, "probe_steps": steps}
        if not self.has_algo("explore") and (is_explicit or task.has_goals):
            return {}
        if self.total_timesteps < MIN_EXPLORE_STEPS and not is_explicit:
            return {"algo": "none"}
        with closing(task.make_vector_env(1)) as envs, isolate_global_rngs(self.seed):
            options: dict[str, Any] = {"success_criterion": task.success_criterion, "action_repeat": self.action_repeat}
            probe = probe_task(envs, 1, seed=self.seed, **options)
            needs_search = self.search_first or (is_explicit and probe.reports_success)
            if not needs_search:
                probe = probe_task(envs, min(MAX_PROBE_STEPS, self.total_timesteps // 4), seed=self.seed, **options)
                probe = probe._replace(step_count=probe.step_count + self.action_repeat)
            if not (needs_search or probe.is_sparse):
                return {"algo": "none", "probe_steps": probe.step_count}
            repeat, steps = choose_action_repeat(task, max_decisions, seed=self.seed)
        defaults = {"algo": "explore", "search_first": True, "action_repeat": repeat}
        if probe.rewards_vary and not probe.reports_success:  # avoiding the costs may be all that the task asks
            defaults["first_search_steps"] = min(MAX_FIRST_SEARCH_STEPS, max(1, self.total_timesteps // 4))
        return defaults | {"probe_steps": probe.step_count + steps, "is_explore_automatic": not is_explicit}

    def make_strategies(self, has_goals: bool) -> dict[Strategy, float]:
        """Return the curriculum's strategies, each with its fraction of the sub-environments."""
        return make_algo(
            self.algo,
            aliases={"her": "none", "explore": BackwardCurriculum, "backward": BackwardCurriculum},
            share=self.resim_share,
            swing_length=self.swing_length,
            time_cut=self.time_cut,
            strategy_kwargs=self.strategy_kwargs,
            has_goals=has_goals,
        )

    def make_curriculum(self, run: TrainingRun, steps_per_update: int) -> ResimulationVectorEnv:
        """Return the training environments, which `run` closes. Call their `update` every `steps_per_update` steps.

        Autoreset is disabled, so every step is a transition and returns its true final observation.
        """
        if self.algo == "her" and not run.task.has_goals:
            raise ValueError(f"--algo her needs a GoalEnv's dict observations, which {self.env_id} lacks")
        return ResimulationVectorEnv(
            run.close_on_exit(run.task.make_vector_env(self.num_envs)),
            self.make_strategies(run.task.has_goals),
            repeats=self.repeats,
            self_refresh=False,
            success_criterion=run.task.success_criterion,
            history_limit=steps_per_update,
        )
