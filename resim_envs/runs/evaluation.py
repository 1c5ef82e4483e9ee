"""A policy's return and success on seeded episodes of the unaltered task."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from numpy.typing import NDArray

from resim_envs.runs.flags import AgentArgs
from resim_envs.runs.global_rngs import isolate_global_rngs
from resim_envs.tasks import SuccessCriterion, Task, compute_success_rate, read_success
from resim_envs.tasks.known_tasks import get_facts
from resim_envs.tasks.success import SUCCESS_KEYS

Policy = Callable[[Any], Any]
"""Maps a batch of observations to a batch of actions.

One with memory, or one that samples, also has a method `reset(indices, seeds)`. It is called for all rows before the
first step, and then for the rows that begin an episode. Rows whose actions are ignored may be part of a batch.
"""
EVALUATION_SEED = 2_000_000_000  # training uses reset seeds below it, and periodic evaluation from 3,000,000,000 on
MAX_EPISODE_STEPS = 108_000  # Atari's limit, for tasks that have none: a policy may never end an episode
MAX_EPISODES = 1_000_000
BATCH_SIZE, NATIVE_BATCH_SIZE = 8, 100


@dataclass(frozen=True)
class Evaluation:
    """One entry an episode. The 95% intervals cover the variance of the episodes, not that of the training seed."""

    returns: NDArray[np.float64]
    lengths: NDArray[np.int64]
    successes: NDArray[np.float64]
    """1 or 0 by the success criterion, or NaN where the task reported no outcome."""
    capped_count: int = 0
    """The number of episodes that were truncated at the evaluation's `max_steps`."""

    @property
    def mean_return(self) -> float:
        """The mean of the returns."""
        return float(self.returns.mean()) if len(self.returns) else math.nan

    @property
    def success_rate(self) -> float:
        """The fraction of episodes that ended in success, or NaN if the task never reported any outcome."""
        return compute_success_rate(self.successes)

    @property
    def return_interval(self) -> tuple[float, float]:
        """Student's interval for the mean return; NaN for a single episode."""
        from scipy import stats

        count = len(self.returns)
        margin = float(stats.t.ppf(0.975, count - 1) * stats.sem(self.returns)) if count > 1 else math.nan
        return self.mean_return - margin, self.mean_return + margin

    @property
    def success_interval(self) -> tuple[float, float]:
        """Wilson's interval for the success rate; NaN where that is."""
        from scipy import stats

        low, high = stats.binomtest(int(np.sum(self.successes == 1)), len(self.returns)).proportion_ci(method="wilson")
        return (math.nan, math.nan) if math.isnan(self.success_rate) else (float(low), float(high))

    def __add__(self, other: "Evaluation") -> "Evaluation":
        *arrays, counts = zip(vars(self).values(), vars(other).values(), strict=True)
        returns, lengths, successes = map(np.concatenate, arrays)
        return Evaluation(returns, lengths, successes, sum(counts))

    def __str__(self) -> str:
        count, parts = len(self.returns), [f"return {self.mean_return:.2f}"]
        if count > 1:
            parts.append("(95% interval {:.2f} to {:.2f})".format(*self.return_interval))
        if not math.isnan(self.success_rate):
            parts.append("and success {:.1%} ({:.1%} to {:.1%})".format(self.success_rate, *self.success_interval))
        cap = f", {self.capped_count} of them truncated at the cap of {self.lengths.max():,} steps"
        return " ".join([*parts, f"over {count} episode{'s' * (count > 1)}{cap * bool(self.capped_count)}"])


def evaluate(
    policy: Policy,
    make_env: Callable[[], gym.Env],
    episodes: int = 100,
    seed: int = EVALUATION_SEED,
    max_steps: int = MAX_EPISODE_STEPS,
    success_criterion: SuccessCriterion | None = None,
) -> Evaluation:
    """Run `episodes` episodes in one `make_env()`, reset with `seed`, `seed + 1` and so on, and close it.

    Every policy thus meets the same starts and goals. An episode that reaches `max_steps` counts as it stands. The
    default `success_criterion` is that of the environment's class.
    """
    seeds = list_seeds(seed, episodes, max_steps)
    with closing(make_batch(make_env, 1)) as envs:
        criterion = success_criterion or get_facts(envs.envs[0]).success_criterion
        return run_episodes(policy, envs, seeds, criterion, max_steps)


def list_seeds(seed: int, episodes: int, max_steps: int) -> range:
    """Return the reset seeds of an evaluation. Raises `ValueError` if an argument is out of range."""
    if not 1 <= episodes <= MAX_EPISODES:
        raise ValueError(f"episodes is {episodes}; give 1 to {MAX_EPISODES:,}")
    if not 0 <= seed <= 2**63 - MAX_EPISODES or max_steps < 1:
        raise ValueError(f"seed is {seed} and max_steps is {max_steps}; give 0 to 2**62, and at least 1")
    return range(seed, seed + episodes)


def get_step_cap(task: Task) -> int:
    """Return the default `max_steps` of an evaluation, which never precedes the task's time limit."""
    return max(MAX_EPISODE_STEPS, task.max_episode_steps or 0)


def make_batch(make_env: Callable[[], gym.Env], num_envs: int) -> SyncVectorEnv:
    """Return a vector environment for `run_episodes` whose rows without an episode cost no simulator step."""
    with isolate_global_rngs(EVALUATION_SEED):
        return SyncVectorEnv([lambda: _IdleWithoutSeed(make_env())] * num_envs, autoreset_mode=AutoresetMode.DISABLED)


def uses_native_env(args: AgentArgs, task: Task) -> bool:
    """Return whether an agent is evaluated on a task that steps all sub-environments in one compiled call."""
    if type(args).make_eval_env is not AgentArgs.make_eval_env:
        return False
    with isolate_global_rngs(EVALUATION_SEED), closing(task.make_vector_env(1)) as envs:
        kwargs = getattr(envs.unwrapped.spec, "kwargs", {})
        return not isinstance(envs.unwrapped, SyncVectorEnv) and kwargs.get("physics") != "mujoco"


def make_eval_envs(args: AgentArgs, task: Task, is_native: bool) -> VectorEnv:
    """Return the vector environment on which an agent is evaluated."""
    make_env = task.make_env if type(args).make_eval_env is AgentArgs.make_eval_env else args.make_eval_env
    return task.make_vector_env(NATIVE_BATCH_SIZE) if is_native else make_batch(make_env, BATCH_SIZE)


def run_episodes(
    policy: Policy,
    envs: VectorEnv,
    seeds: Sequence[int],
    criterion: SuccessCriterion,
    max_steps: int,
    on_step: Callable[[int], None] | None = None,
) -> Evaluation:
    """Run one episode for each of `seeds` on `envs`, whose autoreset is disabled. The global RNGs are preserved.

    `on_step` is called with the number of running episodes before each step, and may raise to abort.
    """
    results, capped_count, next_index = np.zeros((3, len(seeds))), 0, 0
    indices, returns, lengths = np.zeros(envs.num_envs, np.intp), np.zeros(envs.num_envs), np.zeros(envs.num_envs)
    done = np.ones(envs.num_envs, np.bool_)
    with isolate_global_rngs(seeds[0]):
        while True:
            rows = done.nonzero()[0]
            indices[rows], returns[rows], lengths[rows] = np.arange(next_index, next_index + len(rows)), 0, 0
            next_index, is_running = next_index + len(rows), indices < len(seeds)
            if not (running_count := int(is_running.sum())):
                return Evaluation(results[0], results[1].astype(np.int64), results[2], capped_count)
            is_start = done & is_running
            row_seeds: Any = [seeds[index] if is_start[row] else None for row, index in enumerate(indices.tolist())]
            observations, _ = envs.reset(seed=row_seeds, options=None if done.all() else {"reset_mask": done})
            if hasattr(policy, "reset"):
                policy.reset(rows, np.array([row_seeds[row] or 0 for row in rows]))
            for step_count in range(1, max_steps - int(lengths.max()) + 1):  # noqa: B007
                if on_step is not None:
                    on_step(running_count)
                observations, rewards, terminated, truncated, info = envs.step(policy(observations))
                returns += rewards
                if np.count_nonzero(done := terminated | truncated):
                    break
            lengths += step_count
            capped_count += int(np.sum(is_running & ~done & (lengths >= max_steps)))
            done = done | (lengths >= max_steps)
            successes, is_result = read_success(criterion, rewards, terminated, info), done & is_running
            results[:, indices[is_result]] = returns[is_result], lengths[is_result], successes[is_result]


class _IdleWithoutSeed(gym.Wrapper):
    """After a `reset` without a seed, repeats its observation instead of stepping. Passes on only the success keys."""

    _observation: Any = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._is_idle = seed is None
        if seed is not None or self._observation is None:
            self._observation, _ = self.env.reset(seed=seed or 0)
        return self._observation, {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self._is_idle:
            return self._observation, 0.0, False, False, {}
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, {key: bool(info[key]) for key in SUCCESS_KEYS if key in info}
