"""The arm's dynamics on MuJoCo itself."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import mujoco
import numpy as np
from mujoco.rollout import Rollout

from resim_envs.reacher import model as arm_model
from resim_envs.reacher.parameters import REMAINING_STEPS
from resim_envs.reacher.task import Floats, compute_torques
from resim_envs.state.compilation import compile_cached

_PHYSICS_SIZE = 5  # MuJoCo's full physics state: the time, two angles and two velocities
_FORCES = mujoco.mjtState.mjSTATE_QFRC_APPLIED.value


@compile_cached(nogil=True)
def _pack_inputs(
    drive: Floats, state: Floats, actions: Floats, first: int, angles: Floats, speeds: Floats, forces: Floats
) -> None:
    for k in range(len(angles)):
        applied = compute_torques((drive[0], drive[1], drive[2]), state, actions, first + k)
        for joint in range(2):
            angles[k, joint], speeds[k, joint] = state[joint, first + k], state[2 + joint, first + k]
            forces[k, :, joint] = applied[joint]


@compile_cached(nogil=True)
def _unpack_outputs(state: Floats, first: int, angles: Floats, speeds: Floats) -> None:
    for k in range(len(angles)):
        if state[REMAINING_STEPS, first + k] > 0:
            for joint in range(2):
                state[joint, first + k], state[2 + joint, first + k] = angles[k, joint], speeds[k, joint]


class _Range(NamedTuple):
    """The simulator of one range of sub-environments, and its buffers. A range is advanced by one thread at a time."""

    inputs: tuple[Floats, Floats, Floats]
    simulate: Callable[[], object]
    outputs: tuple[Floats, Floats]


def _make_range(model: mujoco.MjModel, count: int) -> _Range:
    data, substeps = mujoco.MjData(model), arm_model.read_substep_count(model)
    if count == 1:  # a rollout costs 3 microseconds to set up
        views = data.qpos[None], data.qvel[None]
        return _Range((*views, data.qfrc_applied[None, None]), partial(mujoco.mj_step, model, data, substeps), views)
    initial, forces = np.zeros((count, _PHYSICS_SIZE)), np.empty((count, substeps, model.nv))
    states = np.empty((count, substeps, _PHYSICS_SIZE))
    options = {"control_spec": _FORCES, "nstep": substeps, "state": states, "skip_checks": True}
    simulate = partial(Rollout().rollout, [model] * count, [data], initial, forces, **options)
    return _Range((initial[:, 1:3], initial[:, 3:], forces), simulate, (states[:, -1, 1:3], states[:, -1, 3:]))


class MujocoEngine:
    """Advances sub-environments with MuJoCo. It stores no episode state."""

    min_envs_per_thread = 24
    """Below this many sub-environments, waking another thread costs more than it saves."""

    def __init__(self, model: mujoco.MjModel) -> None:
        self._model, self._drive = model, arm_model.read_drive(model)
        self._ranges: dict[int, _Range] = {}

    def __reduce__(self) -> tuple[type[MujocoEngine], tuple[mujoco.MjModel]]:
        return MujocoEngine, (self._model,)

    def advance(self, state: Floats, actions: Floats, first: int, last: int) -> None:
        """Advance the envs in `range(first, last)` by one step, except those that are done. Ranges must not change."""
        if first not in self._ranges:
            self._ranges[first] = _make_range(self._model, last - first)
        (angles, speeds, forces), simulate, (new_angles, new_speeds) = self._ranges[first]
        _pack_inputs(self._drive, state, actions, first, angles, speeds, forces)
        simulate()
        _unpack_outputs(state, first, new_angles, new_speeds)
