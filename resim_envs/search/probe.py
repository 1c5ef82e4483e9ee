"""Short runs of random actions that show what type of task an environment is."""

from __future__ import annotations

import dataclasses
import math
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import VectorEnv
from numpy.typing import NDArray

from resim_envs.search.actions import ActionSampler
from resim_envs.search.features import FeatureExtractor, find_stack_axis
from resim_envs.search.stepping import MAX_SEED, Simulator
from resim_envs.tasks import SuccessCriterion, Task, list_leaves
from resim_envs.tasks.task import MAX_DECISIONS

PROBE_ACTION_COUNT = 16
MAX_REWARDS_PER_ACTION = 3
PROFILE_ROLLOUT_LENGTH = 24
MIN_PROFILE_GROUPS = 2
MIN_RESET_COUNT = 8
ACTION_CHANGE_PROBABILITY = 0.5
NOISE_LAG = 8
MIN_NOISE_CHANGE_RATE = 0.3
MIN_NOISE_RATIO = 0.75
MIN_REVISIT_RATE = 0.1
HIGH_REVISIT_RATE = 0.5
MIN_RETURN_RATE = 0.06
RESOLUTION = 2.0**-12  # real values that round to the same multiple are one symbol


class ProbeResult(NamedTuple):
    """What `probe_task` saw."""

    is_sparse: bool
    """Whether no step succeeded, and the rewards show no way to a goal."""
    step_count: int
    """The simulator steps that the probe took."""
    reports_success: bool
    """Whether the task defines success: by its criterion, or by a key in some step's info."""
    rewards_vary: bool
    """Whether steps differed in their reward, if only by costs."""


def probe_task(
    envs: VectorEnv,
    max_steps: int = 1000,
    *,
    seed: int = 0,
    success_criterion: SuccessCriterion = "info",
    action_repeat: int = 1,
) -> ProbeResult:
    """Take random actions from resets of `envs`, until the task turns out not to be sparse, or for `max_steps`.

    Costs leave a task sparse: rewards of at most 0 that take up to 3 values for each action, as an action cost and a
    penalty for collisions do. So do such rewards of any sign, if the task defines success. A positive reward on every
    step of episodes that terminate does not: it rewards survival, as in CartPole.
    """
    rng, sampler = np.random.default_rng(seed), ActionSampler(envs.single_action_space)
    actions = [sampler.to_action(index) for index in range(sampler.action_count)]
    actions = actions or [sampler.sample(rng) for _ in range(PROBE_ACTION_COUNT)]
    simulator = Simulator(envs, success_criterion, action_repeat)
    simulator.reset(range(envs.num_envs), rng)
    rewards_by_action: list[set[float]] = [set() for _ in actions]
    seen_rewards: set[float] = set()
    is_sparse, reports_success, max_reward_count = True, False, MAX_REWARDS_PER_ACTION * action_repeat
    for _ in range(max(1, max_steps // (envs.num_envs * action_repeat))):
        indices = rng.integers(len(actions), size=envs.num_envs)
        simulator.actions[:] = [actions[index] for index in indices]
        _, rewards, terminated, truncated, successes, _ = simulator.step()
        reports_success |= not np.isnan(successes).all()
        rewards_survival = terminated.any() and min(seen_rewards, default=0) > 0
        is_complete = ~truncated | (action_repeat == 1)  # the last repeat of an episode may have fewer steps
        for index, reward in zip(indices[is_complete], rewards[is_complete].astype(np.float32).tolist(), strict=True):
            rewards_by_action[index].add(reward)
            seen_rewards.add(reward)
        has_gains = not reports_success and len(seen_rewards) > 1 and max(seen_rewards) > 0
        is_shaped = max(map(len, rewards_by_action)) > max_reward_count
        if not (is_sparse := not (rewards_survival or has_gains or is_shaped or (successes == 1).any())):
            break
        if (done := terminated | truncated).any():
            simulator.reset(np.flatnonzero(done).tolist(), rng)
    return ProbeResult(is_sparse, simulator.step_count, reports_success, len(seen_rewards) > 1)


def choose_action_repeat(task: Task, max_decisions: int = MAX_DECISIONS, *, seed: int = 0) -> tuple[int, int]:
    """Return the action repeat with which to search `task`, and the simulator steps that it took to choose it.

    It is `task.choose_action_repeat(max_decisions)`, but 1 for a grid world that reports its position in real numbers:
    repeated moves would pass its junctions.
    """
    action_repeat, sampler = task.choose_action_repeat(max_decisions), ActionSampler(task.action_space)
    if action_repeat == 1 or not sampler.action_count:
        return action_repeat, 0
    with closing(dataclasses.replace(task, action_repeat=1).make_vector_env(1)) as envs:
        simulator = Simulator(envs, task.success_criterion, 1)
        profile = measure_profile(simulator, sampler, np.random.default_rng(seed))
    return 1 if profile.is_symbolic else action_repeat, simulator.step_count


@dataclass
class TaskProfile:
    """What the search assumes of a task. The arrays have one entry for each feature."""

    stack_axes: list[int | None]
    has_success: bool
    """Whether steps report success or failure."""
    usual_reward: float
    """A reward that 90% of random steps do not exceed."""
    has_dense_reward: bool
    is_symbolic: bool
    """Whether observations repeat exactly, so that each can be a cell."""
    is_real: NDArray[np.bool_]
    """Features that are neither pixels nor noise, and take values other than integers."""
    is_noise: NDArray[np.bool_]
    """Features whose value at one step says nothing about the next."""
    is_exogenous: NDArray[np.bool_]
    """Features that keep changing, and alike whatever the actions: a clock, or a drifting distractor."""
    step_sizes: NDArray[np.float64]
    """The mean absolute change in one step."""
    reset_spreads: NDArray[np.float64]
    """The standard deviation across resets."""
    features: NDArray[np.float64]
    """The rows that were measured."""

    @property
    def is_relevant(self) -> NDArray[np.bool_]:
        """Features that are neither noise nor exogenous."""
        return ~(self.is_noise | self.is_exogenous)


def measure_profile(simulator: Simulator, sampler: ActionSampler, rng: np.random.Generator) -> TaskProfile:
    """Run groups of three rollouts from one state: a reference, one with other actions, and one with another seed."""
    envs = simulator.envs
    all_indices = range(envs.num_envs)
    roots: list[Any] = []
    reset_batches = []
    while len(roots) < MIN_RESET_COUNT:
        simulator.reset(all_indices, rng)
        roots += simulator.save(all_indices)
        reset_batches.append(simulator.copy_observations())
    wave_count = math.ceil(3 * MIN_PROFILE_GROUPS / envs.num_envs)
    rollout_count = wave_count * envs.num_envs
    groups, roles = np.divmod(np.arange(rollout_count), 3)
    action_lists = [[_sample_actions(sampler, rng) for _ in range(2)] for _ in range(groups[-1] + 1)]
    seeds = rng.integers(MAX_SEED, size=(groups[-1] + 1, 2), dtype=np.uint64)[groups, (roles == 2).astype(np.intp)]
    waves = [
        _run_rollouts(
            simulator,
            [roots[group] for group in groups[wave]],
            [action_lists[groups[index]][int(roles[index] == 1)] for index in wave],
            seeds[wave],
        )
        for wave in np.arange(rollout_count).reshape(wave_count, -1)
    ]
    rewards, successes, done = (np.concatenate([wave[part] for wave in waves], axis=1) for part in (1, 2, 3))
    stack_axes, is_binary = [], True
    for leaf in list_leaves(envs.single_observation_space):
        values = np.concatenate([[leaf.select(batch) for batch in wave[0]] for wave in waves], axis=1)
        stack_axes.append(find_stack_axis(leaf, values[:-1][~done], values[1:][~done]))
        is_binary &= bool(np.isin(values, (0, 1)).all())
    extractor = FeatureExtractor(envs.single_observation_space, stack_axes)
    features = np.concatenate([[extractor.extract(batch) for batch in wave[0]] for wave in waves], axis=1)
    step_sizes, is_noise, is_exogenous = _analyze_changes(features, done)
    is_ignored = (is_noise | is_exogenous) & ~extractor.is_pixel
    is_integer = (features == np.rint(features)).all(axis=(0, 1))
    is_real = ~(is_integer | is_ignored | extractor.is_pixel)
    revisit_rate, return_rate = _measure_revisits(features[:, :, ~is_ignored], done)
    if is_binary and sampler.action_count:  # also where no move can be undone, so that no rollout has a revisit
        is_symbolic = True
    elif is_real.any():
        is_symbolic = sampler.action_count > 0 and (return_rate >= MIN_RETURN_RATE or revisit_rate >= HIGH_REVISIT_RATE)
    else:
        is_symbolic = revisit_rate >= (HIGH_REVISIT_RATE if extractor.is_pixel.any() else MIN_REVISIT_RATE)
    running_rewards = rewards[~done] if not done.all() else np.zeros(1)
    low_reward, usual_reward = np.quantile(running_rewards, [0.4, 0.9], method="lower")
    return TaskProfile(
        stack_axes=stack_axes,
        has_success=not np.isnan(successes).all(),
        usual_reward=float(usual_reward),
        has_dense_reward=bool(usual_reward > 0 or not np.isclose(low_reward, usual_reward)),
        is_symbolic=is_symbolic,
        is_real=is_real,
        is_noise=is_noise,
        is_exogenous=is_exogenous,
        step_sizes=step_sizes,
        reset_spreads=np.concatenate([extractor.extract(batch) for batch in reset_batches]).std(axis=0),
        features=features.reshape(-1, features.shape[2]),
    )


def _sample_actions(sampler: ActionSampler, rng: np.random.Generator) -> list[Any]:
    actions = [sampler.sample(rng)]
    while len(actions) < PROFILE_ROLLOUT_LENGTH:
        actions.append(sampler.sample(rng) if rng.random() < ACTION_CHANGE_PROBABILITY else actions[-1])
    return actions


def _run_rollouts(
    simulator: Simulator, roots: list[Any], action_lists: list[list[Any]], seeds: NDArray[np.uint64]
) -> tuple[list[Any], Any, Any, Any]:
    """Return the batches of observations, and the rewards, successes and done flags by step and sub-environment."""
    simulator.restore(range(len(roots)), roots, seeds)
    batches, results = [simulator.copy_observations()], []
    for step, actions in enumerate(zip(*action_lists, strict=True)):
        simulator.actions[:] = actions
        result = simulator.step()
        done = result.terminated | result.truncated
        results.append((result.rewards.copy(), result.successes, done))
        if indices := np.flatnonzero(done).tolist():
            simulator.restore(indices, [roots[index] for index in indices], seeds[indices] + np.uint64(step + 1))
        batches.append(simulator.copy_observations())
    rewards, successes, done = map(np.array, zip(*results, strict=True))
    return batches, rewards, successes, done


def _measure_revisits(features: NDArray[np.float64], done: NDArray[np.bool_]) -> tuple[float, float]:
    """Return the fraction of steps that repeat an observation of their rollout: of all, and of those that change it."""
    symbols = np.rint(features / RESOLUTION).astype(np.int64)
    is_revisit = np.zeros(symbols.shape[:2], np.bool_)
    for rollout in range(symbols.shape[1]):
        first_steps: dict[bytes, int] = {}
        for step, row in enumerate(symbols[:, rollout]):
            is_revisit[step, rollout] = first_steps.setdefault(row.tobytes(), step) < step
    has_changed = (symbols[1:] != symbols[:-1]).any(axis=2) & ~done
    return float(is_revisit.mean()), float(is_revisit[1:][has_changed].sum() / max(1, has_changed.sum()))


def _analyze_changes(features: NDArray[np.float64], done: NDArray[np.bool_]) -> tuple[Any, Any, Any]:
    """Return `step_sizes`, `is_noise` and `is_exogenous` for `features` by step, rollout and feature."""

    def average(differences: NDArray[Any], mask: NDArray[np.bool_]) -> NDArray[np.float64]:
        return np.abs(differences[mask]).sum(axis=0) / max(1, np.count_nonzero(mask))

    steps = np.diff(features, axis=0)
    step_sizes, changes_often = average(steps, ~done), average(steps != 0, ~done) >= MIN_NOISE_CHANGE_RATE
    lagged_sizes = np.abs(features[NOISE_LAG:] - features[:-NOISE_LAG]).mean(axis=(0, 1))
    # Rollouts of a group are comparable until one of them is done.
    grouped_count = features.shape[1] // 3 * 3
    groups = features[1:, :grouped_count].reshape(len(done), -1, 3, features.shape[2])
    is_aligned = np.cumsum(done[:, :grouped_count], axis=0).reshape(len(done), -1, 3).sum(axis=2) == 0
    action_effects = average(groups[:, :, 0] - groups[:, :, 1], is_aligned)
    seed_effects = average(groups[:, :, 0] - groups[:, :, 2], is_aligned)
    is_noise = changes_often & (np.minimum(step_sizes, seed_effects) >= MIN_NOISE_RATIO * lagged_sizes)
    is_exogenous = changes_often & (action_effects == 0) & (np.count_nonzero(is_aligned) >= NOISE_LAG)
    if not (step_sizes > 0)[~(is_noise | is_exogenous)].any():
        # Nothing else changed, so the actions may act on these features in a way that the probe was too short for.
        is_noise, is_exogenous = is_noise & is_exogenous, is_noise & is_exogenous
    return step_sizes, is_noise, is_exogenous
