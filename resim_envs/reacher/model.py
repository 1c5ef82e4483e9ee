"""The MuJoCo model of the arm, and the constants that the rest of the task reads from it."""

from __future__ import annotations

import functools
from importlib.resources import files
from typing import NamedTuple

import mujoco
import numpy as np
from numpy.typing import NDArray

from resim_envs.reacher.parameters import DIFFICULTIES, ELBOW, Parameters, validate_parameter


class Geometry(NamedTuple):
    """The arm's dimensions, in metres."""

    upper_arm: float
    forearm: float
    radius: float


def _load_specification() -> mujoco.MjSpec:
    return mujoco.MjSpec.from_string(files(__package__).joinpath("arm.xml").read_text(encoding="utf-8"))


def load_task(difficulty: str, **overrides: float | None) -> tuple[mujoco.MjModel, Parameters]:
    """Return the model and parameters of a difficulty, with the overrides that are not None."""
    if not isinstance(difficulty, str) or difficulty not in DIFFICULTIES:
        raise ValueError(f"unknown difficulty {difficulty!r}; choose one of {', '.join(DIFFICULTIES)}")
    specification = _load_specification()
    specification.compiler.discardvisual = True  # the geoms still contribute their inertia, and cost no step time
    model = specification.compile()
    friction, spring = model.joint("elbow").frictionloss, model.numeric("spring").data
    values = {**DIFFICULTIES[difficulty], "elbow_friction": float(friction[0]), "spring": float(spring[0])}
    values.update({name: validate_parameter(name, value) for name, value in overrides.items() if value is not None})
    friction[0], spring[0] = values["elbow_friction"], values["spring"]
    return model, Parameters(**values)


@functools.cache
def read_geometry() -> Geometry:
    """Read the arm's dimensions."""
    model = _load_specification().compile()
    fingertip = model.geom("fingertip")
    return Geometry(float(model.body("forearm").pos[0]), float(fingertip.pos[0]), float(fingertip.size[0]))


def read_drive(model: mujoco.MjModel) -> NDArray[np.float64]:
    """Read the gears of both motors, and the spring's strength."""
    return np.array([model.numeric(name).data[0] for name in ("shoulder_gear", "elbow_gear", "spring")])


def read_substep_count(model: mujoco.MjModel) -> int:
    """Read the number of physics steps in one step of the task."""
    return int(model.numeric("substeps").data[0])


def compute_mass_matrix(model: mujoco.MjModel, elbow: float) -> NDArray[np.float64]:
    """Return MuJoCo's joint-space inertia at an elbow angle."""
    data = mujoco.MjData(model)
    data.qpos[ELBOW] = elbow
    mujoco.mj_forward(model, data)
    matrix = np.empty((model.nv, model.nv))
    for column, unit in zip(matrix, np.eye(model.nv), strict=True):
        mujoco.mj_mulM(model, data, column, unit)
    return matrix
