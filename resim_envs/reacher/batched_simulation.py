"""The batched simulation that backs both the single and the vector environment."""

from __future__ import annotations

import functools
import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from numpy.typing import ArrayLike, NDArray

from resim_envs.reacher import task
from resim_envs.reacher.compiled import CompiledEngine
from resim_envs.reacher.model import load_task, read_geometry, read_substep_count
from resim_envs.reacher.mujoco_engine import MujocoEngine
from resim_envs.reacher.parameters import (
    ELBOW_VELOCITY,
    EPISODE_STEPS,
    GOAL_X,
    GOAL_Y,
    REMAINING_STEPS,
    RNG_PERIOD,
    RNG_STATE,
    STATE_SIZE,
)
from resim_envs.reacher.task import Floats, IndexArray
from resim_envs.reacher.threads import run_ranges, split_ranges
from resim_envs.state.rng import is_valid_seed
from resim_envs.state.sub_env_protocols import Indices

ENGINES: dict[str, type[CompiledEngine | MujocoEngine]] = {"compiled": CompiledEngine, "mujoco": MujocoEngine}
MAX_NUM_ENVS = 2**24
GOAL = slice(GOAL_X, GOAL_Y + 1)
FINGERTIP = slice(task.TIP_X, task.TIP_Y + 1)
# Bounds of the observation space. Full torque for an entire episode reaches a seventh of this speed.
MAX_VELOCITY = 1000.0  # rad/s
MAX_GOAL = 1.0  # m, in either coordinate


class BatchedSimulation:
    """The state of `count` arms, and every operation on it. Returned arrays are always new."""

    def __init__(
        self,
        count: int,
        physics: str,
        difficulty: str = "exp1",
        goal_radius: float | None = None,
        tolerance: float | None = None,
        elbow_friction: float | None = None,
        spring: float | None = None,
        goal_dict: bool = False,
        threads: int | None = None,
    ) -> None:
        if not isinstance(count, int | np.integer) or not 1 <= count <= MAX_NUM_ENVS:
            raise ValueError(f"num_envs must be an integer from 1 to {MAX_NUM_ENVS:,}, got {count!r}")
        if physics not in ENGINES:
            raise ValueError(f"unknown physics {physics!r}; choose one of {', '.join(ENGINES)}")
        model, self.parameters = load_task(
            difficulty, goal_radius=goal_radius, tolerance=tolerance, elbow_friction=elbow_friction, spring=spring
        )
        self.count, self.goal_dict, self.geometry = int(count), bool(goal_dict), read_geometry()
        self.seconds_per_step = model.opt.timestep * read_substep_count(model)
        self.task = {"name": "SparseReacher-v0", **self.parameters._asdict()}
        self.state = np.zeros((task.ROWS, self.count))
        self.done = np.zeros(self.count, np.bool_)
        self.started = False
        self._sizes = np.array([self.geometry.upper_arm, self.geometry.forearm, self.parameters.tolerance])
        self._engine = ENGINES[physics](model)
        self._ranges = split_ranges(self.count, self._engine.min_envs_per_thread, threads)
        self._observation_shape = (self.count, task.GOAL_FREE_SIZE if goal_dict else task.OBSERVATION_SIZE)
        self.state[RNG_STATE] = np.random.default_rng(secrets.randbits(128)).integers(RNG_PERIOD, size=self.count)

    def make_spaces(self) -> tuple[spaces.Space[Any], spaces.Box]:
        """Return one sub-environment's observation and action space."""
        angles, velocities, goal, offset = [1.0] * 4, [MAX_VELOCITY] * 2, [MAX_GOAL] * 2, [2 * MAX_GOAL] * 2
        bounds = angles + velocities if self.goal_dict else angles + goal + velocities + offset
        low, high = np.array([[*np.negative(bounds), 0], [*bounds, EPISODE_STEPS]], np.float32)
        observations: spaces.Space[Any] = spaces.Box(low, high)
        if self.goal_dict:
            goals = {
                key: spaces.Box(-MAX_GOAL, MAX_GOAL, (2,), np.float64) for key in ("achieved_goal", "desired_goal")
            }
            observations = spaces.Dict({"observation": observations, **goals})
        return observations, spaces.Box(-1.0, 1.0, (2,), np.float32)

    def reset(self, env_indices: IndexArray, goals: Floats | None) -> Any:
        """Begin new episodes for `env_indices`, and return all observations."""
        task.sample_starts(self.state, env_indices, self.parameters.goal_radius)
        return self._refresh_state(env_indices, goals)

    def step(self, actions: Floats, values: Floats, flags: NDArray[np.bool_]) -> Any:
        """Step the envs that are not done, fill `values` and `flags` as in `finish_steps`, and return observations."""
        if not task.is_all_finite(actions):
            raise ValueError(f"actions must be finite, got {actions[~np.isfinite(actions).all(axis=1)][0]}")
        observations = np.empty(self._observation_shape, np.float32)
        if len(self._ranges) == 1:
            self._step_range(actions, observations, values, flags, 0, self.count)
        else:
            run_ranges(functools.partial(self._step_range, actions, observations, values, flags), self._ranges)
        return self._format_observations(observations) if self.goal_dict else observations

    def get_rows(self, indices: Indices) -> Floats:
        """Return the sub-environments' episode states, as a view if `indices` is a slice."""
        self.require_started()
        return self.state[:STATE_SIZE, indices].T

    def require_started(self) -> None:
        """Raise before the first reset."""
        if not self.started:
            raise ResetNeeded("the environment has no state yet; call reset() first")

    def get_fields(self, fields: slice, indices: Indices) -> Floats:
        """Return `fields` of the state, one row per sub-environment, as a view if `indices` is a slice."""
        return self.state[fields, indices].T

    def set_rows(self, env_indices: IndexArray, rows: Floats, seeds: NDArray[np.uint64] | None, goals: Any) -> Any:
        """Overwrite the episode states of `env_indices` with `rows`, and return all observations."""
        if not self.started and len(np.unique(env_indices)) < self.count:
            raise ResetNeeded("call reset() before restoring only some of the sub-environments")
        if goals is not None:
            goals = validate_goals(goals, len(env_indices))
        self.state[:STATE_SIZE, env_indices] = rows.T
        if seeds is not None:
            task.seed_rngs(self.state, np.array(env_indices, np.intp), np.array(seeds, np.uint64))
        return self._refresh_state(env_indices, goals)

    def compute_reward(self, achieved_goal: ArrayLike, desired_goal: ArrayLike, info: Any) -> Any:
        """Return the reward of steps that end at `achieved_goal`; `info` contains their action costs."""
        offset = np.asarray(achieved_goal, np.float64) - np.asarray(desired_goal, np.float64)
        if offset.shape[-1:] != (2,):
            raise ValueError(f"goals must have 2 coordinates on their last axis, got shape {offset.shape}")
        try:
            control = info["reward_ctrl"] if isinstance(info, Mapping) else [each["reward_ctrl"] for each in info]
        except (KeyError, TypeError):
            raise ValueError(
                "compute_reward needs the action cost, info['reward_ctrl']; "
                "with Stable-Baselines3's HER, pass replay_buffer_kwargs={'copy_info_dict': True}"
            ) from None
        return task.compute_goal_reward(offset[..., 0], offset[..., 1], self.parameters.tolerance)[1] + np.asarray(
            control
        )

    def _step_range(
        self,
        actions: Floats,
        observations: NDArray[np.float32],
        values: Floats,
        flags: NDArray[np.bool_],
        first: int,
        last: int,
    ) -> None:
        self._engine.advance(self.state, actions, first, last)
        task.finish_steps(self.state, actions, self._sizes, observations, values, flags, self.done, first, last)

    def _refresh_state(self, env_indices: IndexArray, goals: Floats | None) -> Any:
        if goals is not None:
            self.state[GOAL, env_indices] = goals.T
        self.started = True
        observations = np.empty(self._observation_shape, np.float32)
        task.refresh_observations(
            self.state, np.ascontiguousarray(env_indices, np.intp), self._sizes, observations, self.done
        )
        return self._format_observations(observations) if self.goal_dict else observations

    def _format_observations(self, observations: NDArray[np.float32]) -> dict[str, Any]:
        achieved, desired = self.state[FINGERTIP].T.copy(), self.state[GOAL].T.copy()
        return {"achieved_goal": achieved, "desired_goal": desired, "observation": observations}


def validate_goals(goals: Any, count: int) -> Floats:
    """Return one goal, or one for each of `count` sub-environments, as a matrix; raise if `goals` is invalid."""
    try:
        matrix = np.asarray(goals, np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"a goal must be 2 numbers, got {goals!r}") from None
    if matrix.shape not in ((2,), (count, 2)):
        raise ValueError(f"a goal must have shape (2,){f' or ({count}, 2)' * (count > 1)}, got {matrix.shape}")
    matrix = matrix.reshape(-1, 2)
    if matrix.size and not np.abs(matrix).max() <= MAX_GOAL:
        invalid_goal = matrix[~(np.abs(matrix) <= MAX_GOAL).all(axis=1)][0]
        raise ValueError(f"a goal must be finite and within ±{MAX_GOAL:g} m, got {invalid_goal}")
    return matrix


def read_goal_option(options: Mapping[str, Any] | None, count: int) -> Floats | None:
    """Return the goals that the options of a `reset` ask for, if any."""
    if not options:
        return None
    if unknown := set(options) - {"goal"}:
        raise ValueError(f"unknown reset options {sorted(map(str, unknown))}; the sparse reacher takes 'goal'")
    return None if options["goal"] is None else validate_goals(options["goal"], count)


def check_rows(rows: NDArray[Any]) -> None:
    """Raise `ValueError` unless `rows` are valid episode states."""
    if rows.dtype != np.float64 or rows.ndim != 2 or rows.shape[1] != STATE_SIZE:
        raise ValueError(f"a reacher state is {STATE_SIZE} float64 values, got {rows.dtype} of shape {rows.shape}")
    if not np.isfinite(rows).all():
        raise ValueError("the snapshot contains a NaN or an infinity")
    if (np.abs(rows[:, : ELBOW_VELOCITY + 1]) > MAX_VELOCITY).any():
        raise ValueError(f"the snapshot contains an angle or a velocity beyond ±{MAX_VELOCITY:g}")
    validate_goals(rows[:, GOAL], len(rows))
    for name, field, highest in (("clock", REMAINING_STEPS, EPISODE_STEPS), ("RNG state", RNG_STATE, RNG_PERIOD - 1)):
        values = rows[:, field]
        if ((values < 0) | (values > highest) | (values % 1 != 0)).any():
            raise ValueError(f"the snapshot's {name} must be an integer from 0 to {highest}")


def validate_seed(seed: Any) -> int:
    """Return a seed as 64 bits."""
    if not is_valid_seed(seed):
        raise ValueError(f"a seed must be a non-negative integer, got {seed!r}")
    return int(seed) % 2**64
