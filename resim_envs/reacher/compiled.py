"""The arm's dynamics in closed form, compiled by numba. They follow MuJoCo's equations, soft constraints included."""

from __future__ import annotations

import math
from typing import NamedTuple

import mujoco
import numpy as np
from numba import njit
from numpy.typing import NDArray

from resim_envs.reacher import model as arm_model
from resim_envs.reacher.parameters import ELBOW, REMAINING_STEPS, SHOULDER
from resim_envs.reacher.task import Floats, compute_torques
from resim_envs.reacher.trigonometry import approximate_sin_cos
from resim_envs.state.compilation import compile_cached

# Sub-environments advance in blocks of a fixed size. The loops over a block then compile to vector instructions alone,
# so a sub-environment's results do not depend on its index in the batch, or on the batch's size.
_LANES = 32
# A block's scratch space, in rows: two torques; the four coordinates at the substep's start, at the Runge-Kutta probe,
# and their weighted slopes; and the intermediate values between a stage's loops. Short loops pipeline better.
_TORQUE, _START, _PROBE, _SLOPES = (row * _LANES for row in (0, 2, 6, 10))
_SINE, _COSINE, _FREE, _MOBILITY, _DRIFT, _DRAG, _ACCELERATION, _SCRATCH = (row * _LANES for row in range(14, 22))
_ELBOW, _SHOULDER_VELOCITY, _ELBOW_VELOCITY = (_PROBE + row * _LANES for row in (1, 2, 3))
_WEIGHTS = (1 / 6, 1 / 3, 1 / 3, 1 / 6)
_NEXT_PROBE = (0.5, 0.5, 1.0, 0.0)


class Constants(NamedTuple):
    """The model's constants, in the form that the equations use."""

    timestep: float
    substeps: float
    shoulder_damping: float
    elbow_damping: float
    shoulder_inertia: float  # the mass matrix at a right angle ...
    cross_inertia: float
    elbow_inertia: float
    coupling: float  # ... and what cos(elbow) adds to its off-diagonal entry
    inverse_weight: float  # MuJoCo's estimate of the elbow's inverse inertia, which scales both constraints
    friction: float
    friction_damping: float
    friction_softness: float
    limit: float
    limit_damping: float
    limit_stiffness: float
    limit_impedance: float
    limit_impedance_rise: float
    limit_inverse_width: float


def read_constants(model: mujoco.MjModel) -> Constants:
    """Derive the constants from a model, as the "Computation" chapter of MuJoCo's documentation defines them."""
    bent, straight = arm_model.compute_mass_matrix(model, math.pi / 2), arm_model.compute_mass_matrix(model, 0.0)
    inverse_weight = model.dof_invweight0[ELBOW]
    friction_low, friction_high = model.dof_solimp[ELBOW, :2]
    limit_low, limit_high, limit_width = model.jnt_solimp[ELBOW, :3]
    limit_time, limit_ratio = model.jnt_solref[ELBOW]
    return Constants(
        timestep=model.opt.timestep,
        substeps=arm_model.read_substep_count(model),
        shoulder_damping=model.dof_damping[SHOULDER],
        elbow_damping=model.dof_damping[ELBOW],
        shoulder_inertia=bent[0, 0],
        cross_inertia=bent[0, 1],
        elbow_inertia=bent[1, 1],
        coupling=straight[0, 1] - bent[0, 1],
        inverse_weight=inverse_weight,
        friction=model.dof_frictionloss[ELBOW],
        friction_damping=2 / (friction_high * model.dof_solref[ELBOW, 0]),
        friction_softness=(1 - friction_low) / friction_low * inverse_weight,
        limit=model.jnt_range[ELBOW, 1],
        limit_damping=2 / (limit_high * limit_time),
        limit_stiffness=1 / (limit_high * limit_time * limit_ratio) ** 2,
        limit_impedance=limit_low,
        limit_impedance_rise=limit_high - limit_low,
        limit_inverse_width=1 / limit_width,
    )


_inline = njit(fastmath={"contract"}, error_model="numpy", forceinline=True)


@_inline
def _solve_unconstrained(c: Constants, block: Floats, lane: int) -> None:
    """Find the elbow's free acceleration and its gain per torque. The shoulder's is drift - drag * the elbow's."""
    shoulder_velocity, elbow_velocity = block[_SHOULDER_VELOCITY + lane], block[_ELBOW_VELOCITY + lane]
    coriolis, coupling = c.coupling * block[_SINE + lane], c.coupling * block[_COSINE + lane]
    on_shoulder = block[_TORQUE + lane] - c.shoulder_damping * shoulder_velocity
    on_shoulder += coriolis * elbow_velocity * (2 * shoulder_velocity + elbow_velocity)
    on_elbow = block[_TORQUE + _LANES + lane] - c.elbow_damping * elbow_velocity
    on_elbow -= coriolis * shoulder_velocity * shoulder_velocity
    inertia, cross = c.shoulder_inertia + 2 * coupling, c.cross_inertia + coupling
    determinant = inertia * c.elbow_inertia - cross * cross
    inverse = 1 / (inertia * determinant)  # one division serves for both
    shoulder_mobility, mobility = inverse * determinant, inverse * inertia * inertia
    drag = cross * shoulder_mobility
    block[_FREE + lane], block[_MOBILITY + lane] = mobility * (on_elbow - drag * on_shoulder), mobility
    block[_DRIFT + lane], block[_DRAG + lane] = on_shoulder * shoulder_mobility, drag


@_inline
def _solve_with_friction(c: Constants, velocity: float, free: float, mobility: float) -> float:
    """Return the elbow's acceleration under dry friction, given what it would be without, and its gain per torque."""
    sticking = (-c.friction_damping * velocity - free) / (mobility + c.friction_softness)
    return free + mobility * min(max(sticking, -c.friction), c.friction)


@_inline
def _solve_with_limit(c: Constants, block: Floats, lane: int) -> float:
    """Return the elbow's acceleration under friction and the joint limit, for an elbow that is past the limit.

    Both forces fall as the acceleration rises. So the limit pushes in the solution exactly if it would push against
    friction alone; it is then a linear spring, which only changes the system that friction acts on.
    """
    elbow, velocity = block[_ELBOW + lane], block[_ELBOW_VELOCITY + lane]
    free, mobility, unlimited = block[_FREE + lane], block[_MOBILITY + lane], block[_ACCELERATION + lane]
    outward, depth = math.copysign(1.0, elbow), abs(elbow) - c.limit
    x = min(depth * c.limit_inverse_width, 1.0)
    impedance = c.limit_impedance + c.limit_impedance_rise * (2 * x * x if x <= 0.5 else 1 - 2 * (1 - x) * (1 - x))
    reference = -c.limit_damping * velocity - outward * c.limit_stiffness * impedance * depth
    softness = (1 - impedance) * c.inverse_weight
    yielding = softness / (softness + mobility * impedance)
    limited = _solve_with_friction(c, velocity, reference + yielding * (free - reference), yielding * mobility)
    return limited if (depth > 0) & (outward * (unlimited - reference) > 0) else unlimited


@_inline
def _compute_accelerations(c: Constants, block: Floats) -> None:
    """Find the accelerations at a block's probes."""
    for lane in range(_LANES):
        block[_SINE + lane], block[_COSINE + lane] = approximate_sin_cos(block[_ELBOW + lane])
    for lane in range(_LANES):
        _solve_unconstrained(c, block, lane)
    past_limit = 0
    for lane in range(_LANES):
        velocity, free, mobility = block[_ELBOW_VELOCITY + lane], block[_FREE + lane], block[_MOBILITY + lane]
        block[_ACCELERATION + lane] = _solve_with_friction(c, velocity, free, mobility)
        past_limit += abs(block[_ELBOW + lane]) > c.limit
    if past_limit:
        for lane in range(_LANES):
            block[_ACCELERATION + lane] = _solve_with_limit(c, block, lane)


@_inline
def _integrate_substep(c: Constants, block: Floats) -> None:
    """Advance a block by one step of the classic Runge-Kutta method."""
    for k in range(4 * _LANES):
        block[_PROBE + k], block[_SLOPES + k] = block[_START + k], 0.0
    for stage in range(4):
        weight, reach = _WEIGHTS[stage], _NEXT_PROBE[stage] * c.timestep
        _compute_accelerations(c, block)
        for lane in range(_LANES):
            elbow = block[_ACCELERATION + lane]
            shoulder = block[_DRIFT + lane] - block[_DRAG + lane] * elbow
            slopes = block[_SHOULDER_VELOCITY + lane], block[_ELBOW_VELOCITY + lane], shoulder, elbow
            for coordinate in range(4):
                k = coordinate * _LANES + lane
                block[_SLOPES + k] += weight * slopes[coordinate]
                block[_PROBE + k] = block[_START + k] + reach * slopes[coordinate]
    for k in range(4 * _LANES):
        block[_START + k] += c.timestep * block[_SLOPES + k]


@compile_cached(nogil=True, fastmath={"contract"}, error_model="numpy")
def _advance_range(
    constants: NDArray[np.void], drive: Floats, state: Floats, actions: Floats, first: int, last: int
) -> None:
    c, gears = constants[0], (drive[0], drive[1], drive[2])
    block = np.zeros(_SCRATCH)
    for offset in range(first, last, _LANES):
        lanes = min(_LANES, last - offset)
        for lane in range(lanes):
            block[_TORQUE + lane], block[_TORQUE + _LANES + lane] = compute_torques(
                gears, state, actions, np.uintp(offset + lane)
            )
        for coordinate in range(4):
            for lane in range(lanes):
                block[np.uintp(_START + coordinate * _LANES + lane)] = state[coordinate, np.uintp(offset + lane)]
        for _ in range(int(c.substeps)):
            _integrate_substep(c, block)
        for coordinate in range(4):
            for lane in range(lanes):
                i, moved = np.uintp(offset + lane), block[np.uintp(_START + coordinate * _LANES + lane)]
                state[coordinate, i] = moved if state[REMAINING_STEPS, i] > 0 else state[coordinate, i]


class CompiledEngine:
    """Advances sub-environments with the compiled dynamics."""

    min_envs_per_thread = 2048
    """Below this many sub-environments, waking another thread costs more than it saves."""

    def __init__(self, model: mujoco.MjModel) -> None:
        # numba takes a record array in a tenth of the time that it needs for a named tuple.
        self._constants = np.array([read_constants(model)], [(name, np.float64) for name in Constants._fields])
        self._drive = arm_model.read_drive(model)

    def advance(self, state: Floats, actions: Floats, first: int, last: int) -> None:
        """Advance the sub-environments in `range(first, last)` by one step, except those that are done."""
        _advance_range(self._constants, self._drive, state, actions, first, last)
