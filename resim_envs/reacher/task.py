"""The rules of the task, for every engine and for one sub-environment or many: start, torques, reward and observation.

`state` has one row per field of `parameters.py` and one column per sub-environment.
"""

import math
from typing import Any

import numpy as np
from numba import njit
from numba.extending import register_jitable
from numpy.typing import NDArray

from resim_envs.reacher.parameters import (
    ELBOW,
    ELBOW_VELOCITY,
    EPISODE_STEPS,
    GOAL_X,
    GOAL_Y,
    REMAINING_STEPS,
    RNG_PERIOD,
    RNG_STATE,
    SHOULDER,
    SHOULDER_VELOCITY,
    START_ANGLE,
    START_VELOCITY,
)
from resim_envs.reacher.trigonometry import compute_sin_cos
from resim_envs.state.compilation import compile_cached

Floats = NDArray[np.float64]
IndexArray = NDArray[np.intp]
Mask = NDArray[np.bool_]
Drive = tuple[float, float, float]
"""The gears of both motors, and the spring's strength."""

# The values that are derived from the angles. They are cached in the rows below the episode state.
COS_SHOULDER, COS_ELBOW, SIN_SHOULDER, SIN_ELBOW, TIP_X, TIP_Y = range(8, 14)
ROWS = 14
OBSERVATION_SIZE = 11
GOAL_FREE_SIZE = 7

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


@njit(forceinline=True)
def clip_action(action: float) -> float:
    """Limit one motor command to the action space."""
    return min(max(action, -1.0), 1.0)


@njit(forceinline=True)
def compute_torques(drive: Drive, state: Floats, actions: Floats, index: Any) -> tuple[float, float]:
    """Return what the motors and the straightening spring apply to shoulder and elbow, all through a step."""
    shoulder_gear, elbow_gear, spring = drive
    straightening = math.copysign(spring * (1.0 - state[COS_ELBOW, index]), -state[ELBOW, index])
    return shoulder_gear * clip_action(actions[index, 0]), elbow_gear * clip_action(actions[index, 1]) + straightening


@register_jitable
def compute_goal_reward(offset_x: Any, offset_y: Any, tolerance: float) -> tuple[Any, Any]:
    """Return the fingertip's distance to the goal, and the reward for it. Takes scalars or arrays."""
    distance = np.sqrt(offset_x * offset_x + offset_y * offset_y)
    return distance, (distance < tolerance) * 1.0


@compile_cached()
def is_all_finite(values: Floats) -> bool:
    """Return whether `values` has neither NaN nor infinity, in a tenth of NumPy's time for small ones."""
    finite: Any = True
    for value in values.ravel():
        finite &= abs(value) < math.inf
    return finite


@njit(error_model="numpy")
def _update_kinematics(state: Floats, upper_arm: float, forearm: float, first: int, last: int) -> None:
    """Recompute the rows that are derived from the angles, for the sub-environments in `range(first, last)`."""
    shoulder, elbow = state[SHOULDER, first:last], state[ELBOW, first:last]
    cos_shoulder, sin_shoulder = state[COS_SHOULDER, first:last], state[SIN_SHOULDER, first:last]
    cos_elbow, sin_elbow = state[COS_ELBOW, first:last], state[SIN_ELBOW, first:last]
    tip_x, tip_y = state[TIP_X, first:last], state[TIP_Y, first:last]
    for i in range(last - first):
        sin_shoulder[i], cos_shoulder[i] = compute_sin_cos(shoulder[i])
    for i in range(last - first):
        sin_elbow[i], cos_elbow[i] = compute_sin_cos(elbow[i])
    for i in range(last - first):
        along, across = upper_arm + forearm * cos_elbow[i], forearm * sin_elbow[i]
        tip_x[i] = along * cos_shoulder[i] - across * sin_shoulder[i]
        tip_y[i] = along * sin_shoulder[i] + across * cos_shoulder[i]


@njit(error_model="numpy")
def _write_step_results(
    state: Floats, actions: Floats, tolerance: float, values: Floats, flags: Mask, first: int, last: int
) -> None:
    """Decrement `REMAINING_STEPS`, and write `values` and `flags`. Sub-environments that were done get zeros."""
    indices = range(np.uintp(first), np.uintp(last))
    for i in indices:
        offset = state[TIP_X, i] - state[GOAL_X, i], state[TIP_Y, i] - state[GOAL_Y, i]
        distance, bonus = compute_goal_reward(*offset, tolerance)
        stepped = state[REMAINING_STEPS, i] > 0
        values[1, i], values[2, i] = distance if stepped else 0.0, bonus if stepped else 0.0
    for i in indices:
        control = -(clip_action(actions[i, 0]) ** 2 + clip_action(actions[i, 1]) ** 2)
        control = control if state[REMAINING_STEPS, i] > 0 else 0.0
        values[0, i], values[3, i] = values[2, i] + control, control
    for i in indices:
        remaining_steps = state[REMAINING_STEPS, i]
        flags[0, i], flags[1, i], flags[2, i], flags[3, i] = (
            remaining_steps == 1,
            False,
            values[2, i] > 0,
            remaining_steps > 0,
        )
    for i in indices:
        state[REMAINING_STEPS, i] = max(state[REMAINING_STEPS, i] - 1, 0.0)


@njit
def _write_observations(state: Floats, observations: NDArray[np.float32], done: Mask, first: int, last: int) -> None:
    """Write `done` and `observations`, which omit the goal's four values if they have `GOAL_FREE_SIZE` columns."""
    for i in range(np.uintp(first), np.uintp(last)):
        observations[i, 0], observations[i, 1] = state[COS_SHOULDER, i], state[COS_ELBOW, i]
        observations[i, 2], observations[i, 3] = state[SIN_SHOULDER, i], state[SIN_ELBOW, i]
        velocities = 4
        if observations.shape[1] == OBSERVATION_SIZE:
            velocities = 6
            observations[i, 4], observations[i, 5] = state[GOAL_X, i], state[GOAL_Y, i]
            observations[i, 8], observations[i, 9] = (
                state[TIP_X, i] - state[GOAL_X, i],
                state[TIP_Y, i] - state[GOAL_Y, i],
            )
        observations[i, velocities], observations[i, velocities + 1] = (
            state[SHOULDER_VELOCITY, i],
            state[ELBOW_VELOCITY, i],
        )
        observations[i, -1] = state[REMAINING_STEPS, i]
        done[i] = state[REMAINING_STEPS, i] == 0


@compile_cached(nogil=True)
def finish_steps(
    state: Floats,
    actions: Floats,
    sizes: Floats,
    observations: NDArray[np.float32],
    values: Floats,
    flags: Mask,
    done: Mask,
    first: int,
    last: int,
) -> None:
    """Complete the step of a range of envs that an engine has moved. `sizes` are both links' and the tolerance.

    The rows of `values` are reward, distance, goal reward and control reward. Those of `flags` are terminated,
    truncated, success, and whether the sub-environment took the step.
    """
    _update_kinematics(state, sizes[0], sizes[1], first, last)
    _write_step_results(state, actions, sizes[2], values, flags, first, last)
    _write_observations(state, observations, done, first, last)


@compile_cached()
def refresh_observations(
    state: Floats, changed_indices: IndexArray, sizes: Floats, observations: NDArray[np.float32], done: Mask
) -> None:
    """Write `observations` and `done` for every sub-environment, after the state of `changed_indices` was set."""
    first: Any = np.intp(0)  # with a literal 0, numba would compile these functions a second time
    if 16 * len(changed_indices) > len(done):
        _update_kinematics(state, sizes[0], sizes[1], first, len(done))
    else:
        for index in changed_indices:
            _update_kinematics(state, sizes[0], sizes[1], index, index + 1)
    _write_observations(state, observations, done, first, len(done))


@njit
def _mix_bits(value: np.uint64) -> np.uint64:
    """Return 53 well-mixed bits: the output function of SplitMix64 (Steele, Lea and Flood 2014)."""
    value = (value + np.uint64(1)) * _GOLDEN_GAMMA
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (value ^ (value >> np.uint64(31))) >> np.uint64(11)


@njit
def _sample_uniform(state: Floats, index: int) -> float:
    """Sample from [-1, 1) with the RNG of the sub-environment `index`."""
    position = np.uint64(state[RNG_STATE, index])
    state[RNG_STATE, index] = (position + np.uint64(1)) % np.uint64(RNG_PERIOD)
    return float(_mix_bits(position)) * (2 / RNG_PERIOD) - 1


@compile_cached()
def seed_rngs(state: Floats, indices: IndexArray, seeds: NDArray[np.uint64]) -> None:
    """Set the RNG state of each of `indices` from its entry in `seeds`."""
    for k in range(len(indices)):
        state[RNG_STATE, indices[k]] = _mix_bits(seeds[k])


@compile_cached()
def sample_starts(state: Floats, indices: IndexArray, goal_radius: float) -> None:
    """Begin new episodes: stretched and nearly still, with goals uniform over the disk."""
    for i in indices:
        for joint in range(2):
            state[SHOULDER + joint, i] = START_ANGLE * _sample_uniform(state, i)
            state[SHOULDER_VELOCITY + joint, i] = START_VELOCITY * _sample_uniform(state, i)
        radius = goal_radius * math.sqrt(abs(_sample_uniform(state, i)))
        sine, cosine = compute_sin_cos(math.pi * _sample_uniform(state, i))
        state[GOAL_X, i], state[GOAL_Y, i] = radius * cosine, radius * sine
        state[REMAINING_STEPS, i] = EPISODE_STEPS
