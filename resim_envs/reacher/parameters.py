"""The parameters of one sparse reacher task, and the layout of its state."""

from __future__ import annotations

import math
from numbers import Real
from typing import NamedTuple

EPISODE_STEPS = 50
START_ANGLE = 0.1  # rad
START_VELOCITY = 0.005  # rad/s

DIFFICULTIES = {
    "exp0": {"goal_radius": 0.15, "tolerance": 0.01},
    "exp1": {"goal_radius": 0.15, "tolerance": 0.005},
    "exp2": {"goal_radius": 0.135682, "tolerance": 0.005},
}

# A sub-environment's complete episode state. Stored snapshots contain these fields in this order.
SHOULDER, ELBOW, SHOULDER_VELOCITY, ELBOW_VELOCITY, GOAL_X, GOAL_Y, REMAINING_STEPS, RNG_STATE = range(8)
STATE_SIZE = 8
RNG_PERIOD = 2**53  # the RNG state is a counter that a float64 represents exactly

_LIMITS = {"goal_radius": 1.0, "tolerance": 1.0, "elbow_friction": 1000.0, "spring": 1000.0}


class Parameters(NamedTuple):
    """A task: two lengths in metres, and two torques in newton metres."""

    goal_radius: float
    tolerance: float
    elbow_friction: float
    spring: float


def validate_parameter(name: str, value: object) -> float:
    """Return `value` as a float; raise unless it is a number in the range of the parameter `name`."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    number = float(value)
    if math.isnan(number) or not 0 <= number <= _LIMITS[name] or (name == "tolerance" and number == 0):
        lowest = "above 0" if name == "tolerance" else "at least 0"
        raise ValueError(f"{name} must be {lowest} and at most {_LIMITS[name]:g}, got {value!r}")
    return number
