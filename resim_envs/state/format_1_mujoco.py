"""The MuJoCo part of a record of format 1."""

from __future__ import annotations

import re
import zlib
from typing import Any

import mujoco
import numpy as np
from numpy.typing import NDArray

from resim_envs.state.errors import SnapshotError
from resim_envs.state.graph.mujoco_structures import INTEGRATION_STATE, ArrayBlock, get_array_fields

_DERIVED = re.compile(
    r"x|(geom|site|cam|light)_x|subtree_|c(dof|inert|vel|acc|frc)|qfrc_|qacc|act_dot|sensordata|energy"
    r"|(ten|actuator)_(length|velocity|force)"
)
_TUNABLE = re.compile(r"(body|jnt|dof|geom|site|cam|light|eq|tendon|actuator|pair|mat|numeric|hfield)_|qpos")
_MASKS = ("geom_contype", "geom_conaffinity", "body_contype", "body_conaffinity", "geom_group", "site_group")
_OPTIONS = ("timestep", "density", "viscosity", "impratio")


def _get_saved_fields(owner: Any, pattern: re.Pattern[str]) -> dict[str, NDArray[Any]]:
    fields = get_array_fields(owner, pattern)
    return {name: array for name, array in fields.items() if array.dtype.kind == "f" or name in _MASKS}


def load_simulation(model: Any, data: Any, saved: Any) -> None:
    """Restore the real-valued parameters of `model`, and the integration state and derived fields of `data`."""
    checksum, state, derived_content, tunable_content, options = saved
    forces = {name: getattr(model.opt, name) for name in ("gravity", "wind", "magnetic")}
    derived = ArrayBlock(_get_saved_fields(data, _DERIVED))
    tunable = ArrayBlock(_get_saved_fields(model, _TUNABLE) | forces)
    layout = mujoco.mj_stateSize(model, INTEGRATION_STATE), derived.layout, tunable.layout
    if checksum != zlib.crc32(repr(layout).encode()):
        raise SnapshotError("the snapshot is of another MuJoCo model, or was made with another version of MuJoCo")
    tunable.write(tunable_content)
    for name, value in zip(_OPTIONS, options, strict=True):
        setattr(model.opt, name, value)
    state = np.frombuffer(state).copy()
    mujoco.mj_setState(model, data, state, INTEGRATION_STATE)
    mujoco.mj_forward(model, data)
    derived.write(derived_content)
    mujoco.mj_setState(model, data, state, INTEGRATION_STATE)
