"""Open-loop rollouts of many action sequences from one snapshot, for planners."""

from __future__ import annotations

import dataclasses
import secrets
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import iterate
from numpy.typing import NDArray

from resim_envs.state.batching import batch_observations
from resim_envs.state.functions import restore_state
from resim_envs.state.snapshot import Snapshot
from resim_envs.state.trajectory import list_arrays, map_batch
from resim_envs.state.vector_access import Access


@dataclasses.dataclass(frozen=True, eq=False)
class Rollout:
    """The result of `rollout_actions`. Every array begins with the axes (horizon, num_envs)."""

    observations: Any
    """The observation after each step. An episode's final observation repeats after its end."""
    rewards: NDArray[np.float64]
    """Zero where `mask` is false, so that `rewards.sum(0)` is each sequence's return."""
    terminated: NDArray[np.bool_]
    """True at the step that terminated the episode."""
    truncated: NDArray[np.bool_]
    """True at the step that truncated the episode."""
    mask: NDArray[np.bool_]
    """True up to and including the last step of the restored episode."""


def rollout_actions(
    envs: VectorEnv,
    snapshot: Snapshot,
    actions: Any,
    *,
    seed: Any = None,
    branch_rng: bool = True,
    restore_parameters: bool = True,
) -> Rollout:
    """Restore `snapshot` into every sub-environment, and apply `actions` of shape (horizon, num_envs, ...).

    Each sub-environment gets new RNG states, from `seed` or else from the operating system, so that a plan cannot
    exploit the real future. `branch_rng=False` replays the saved RNG states instead. `snapshot`, `seed` and
    `restore_parameters` are as for `restore_state`. Actions of a `Dict` or `Tuple` space are a dict or tuple of arrays.
    """
    if not isinstance(envs, VectorEnv):
        raise TypeError(f"envs must be a vector environment, got a {type(envs).__name__}; use resim_envs.make_vec")
    if seed is not None and not branch_rng:
        raise ValueError(f"seed={seed!r:.40} branches the RNGs, which contradicts branch_rng=False")
    step_actions = _split_steps(envs, actions)
    if branch_rng and seed is None:
        seed = secrets.randbits(64)
    initial, _ = restore_state(envs, snapshot, seed=seed, learned=False, restore_parameters=restore_parameters)
    is_running = ~Access(envs).group.get_done(np.arange(envs.num_envs))
    mode = envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    if mode is AutoresetMode.NEXT_STEP and getattr(envs.unwrapped, "copy", True):
        steps = [envs.step(action)[:4] for action in step_actions]
    else:
        if mode is not AutoresetMode.NEXT_STEP and not is_running.all():
            envs.reset(options={"reset_mask": ~is_running})
        steps = [_step_with_final_observations(envs, action, mode) for action in step_actions]
    observations, *columns = zip(*steps, strict=True)
    rewards, terminated, truncated = map(np.array, columns)
    mask = np.logical_and.accumulate(np.vstack([is_running, ~(terminated | truncated)[:-1]]))
    observations = _stack_observations([initial, *observations], mask)
    return Rollout(observations, np.where(mask, rewards, 0.0), terminated & mask, truncated & mask, mask)


def _split_steps(envs: VectorEnv, actions: Any) -> Any:
    """Return the batch of actions of each step. Raises `ValueError` for a wrong shape."""
    if envs.action_space.shape is not None:
        actions = np.asarray(actions)
    shapes = [np.shape(part) for part in list_arrays(actions)]
    is_valid = envs.action_space.shape is None or shapes[0][1:] == envs.action_space.shape
    if not is_valid or any(shape[1:2] != (envs.num_envs,) or not 0 < shape[0] == shapes[0][0] for shape in shapes):
        expected = ", ".join(map(str, envs.action_space.shape or (envs.num_envs, "...")))
        raise ValueError(f"actions must have shape (horizon, {expected}) with horizon >= 1, got {shapes}")
    if isinstance(actions, np.ndarray):
        return actions
    return [map_batch(lambda part, step=step: part[step], actions) for step in range(shapes[0][0])]  # type: ignore[misc]


def _step_with_final_observations(envs: VectorEnv, actions: Any, mode: AutoresetMode) -> tuple[Any, ...]:
    """Step `envs`, and return new arrays in which an episode that is done shows its final observation."""
    observations, rewards, terminated, truncated, info = envs.step(actions)
    observations, done = deepcopy(observations), terminated | truncated
    if mode is AutoresetMode.SAME_STEP and done.any():
        current = iterate(envs.observation_space, observations)
        rows = [info["final_obs"][index] if done[index] else row for index, row in enumerate(current)]
        observations = batch_observations(envs.single_observation_space, rows)
    elif mode is AutoresetMode.DISABLED and done.any():
        envs.reset(options={"reset_mask": done})
    return observations, rewards, terminated, truncated


def _stack_observations(batches: list[Any], mask: NDArray[np.bool_]) -> Any:
    """Stack `batches[1:]`, and where `mask` is false repeat the last valid observation, which may be `batches[0]`."""
    if isinstance(first := batches[0], dict):
        return {key: _stack_observations([batch[key] for batch in batches], mask) for key in first}
    if isinstance(first, tuple) and not isinstance(first[0], str):  # A batch of `Text` is a tuple too.
        return tuple(_stack_observations(list(parts), mask) for parts in zip(*batches, strict=True))
    stacked = np.array(batches)
    return stacked[1:] if mask[-1].all() else stacked[mask.cumsum(0), np.arange(mask.shape[1])]
