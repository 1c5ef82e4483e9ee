"""The handlers for MuJoCo's `MjModel` and `MjData`."""

from __future__ import annotations

import ctypes
import re
import weakref
import zlib
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import mujoco
import numpy as np
from numpy.typing import NDArray

from resim_envs.state.errors import SnapshotError
from resim_envs.state.graph.arrays import EngineHandler
from resim_envs.state.graph.handler import LoadOptions

INTEGRATION_STATE = mujoco.mjtState.mjSTATE_INTEGRATION
# A step leaves these one substep behind the state, where no recomputation finds them, and tasks read them.
_DERIVED = re.compile(
    r"x(?!frc)|(geom|site|cam|light)_x|subtree_|c(dof|inert|vel|acc|frc)|qfrc_(?!applied)|qacc(?!_warmstart)|act_dot"
    r"|sensordata|energy|(ten|actuator)_(length|velocity|force)|ten_J$|q?M$|flex(vert|edge)_|flex_hessian_valid"
)
_CONSTRAINT_FIELDS = ("efc_force", "efc_pos", "efc_vel", "efc_aref", "efc_margin", "efc_D", "efc_R")
_TUNABLE = re.compile(
    r"(body|jnt|dof|geom|site|cam|light|eq|tendon|actuator|sensor|pair|mat|numeric|hfield|flex)_|qpos"
)
_PLACEMENTS = re.compile(r"(body|geom|site)_(pos|quat)")
_ADDRESSES = re.compile(r"adr$|num$|plugin")
# The integers that a file may change. The others index arrays, and MuJoCo does not check them.
_FLAGS = re.compile(r"limited$|contype$|conaffinity$|group$|priority$|active0?$|castshadow$|actearly$|actgravcomp$")
_OPTION_FIELDS = [name for name in dir(mujoco.MjOption()) if not name.startswith("_")]
_OPTION_SCALARS = [name for name in _OPTION_FIELDS if isinstance(getattr(mujoco.MjOption(), name), int | float)]
_read_options = attrgetter(*_OPTION_SCALARS)
_MIDPOINT_WEIGHTS = np.full(2, 0.5)
_MAX_GAP_BYTES = 4096  # less than a page, so that all between two arrays is mapped
_LIMIT_JOINT = int(mujoco.mjtConstraint.mjCNSTR_LIMIT_JOINT)


def get_array_fields(owner: Any, pattern: re.Pattern[str]) -> dict[str, NDArray[Any]]:
    """Return the arrays of a MuJoCo structure that are not empty and whose names match `pattern`."""
    fields = {name: getattr(owner, name) for name in dir(owner) if pattern.match(name)}
    return {name: value for name, value in fields.items() if isinstance(value, np.ndarray) and value.size}


class ArrayBlock:
    """Many small arrays, read and written as one string of bytes."""

    def __init__(self, arrays: dict[str, NDArray[Any]]) -> None:
        self.arrays = arrays = {name: array for name, array in arrays.items() if array.size}
        self.layout = [(name, array.shape) for name, array in arrays.items()]
        self._views = [array.reshape(-1).view(np.uint8).data for array in arrays.values()]
        self._indices: dict[str, int] = {name: index for index, name in enumerate(arrays)}
        ends = np.cumsum([0, *map(len, self._views)]).tolist()
        self._slices = list(map(slice, ends, ends[1:]))

    def read(self) -> bytes:
        """Return the contents of all arrays."""
        return b"".join(self._views)

    def write(self, content: bytes) -> None:
        """The inverse of `read`."""
        for view, part in zip(self._views, map(content.__getitem__, self._slices), strict=True):
            view[:] = part

    def matches(self, content: bytes, *names: str) -> bool:
        """Return whether the arrays `names` already have the values in `content`."""
        return all(
            content.startswith(self._views[index], self._slices[index].start)
            for index in map(self._indices.__getitem__, names)
        )

    def split(self, content: bytes) -> dict[str, NDArray[Any]]:
        """Return the flat arrays that `content` would be written to, by name."""
        parts = zip(self.arrays.items(), self._slices, strict=True)
        return {name: np.frombuffer(content[part], array.dtype) for (name, array), part in parts}


class _MemoryWatch:
    """Detects writes to many arrays by comparing the few ranges of memory in which they lie."""

    def __init__(self, arrays: Iterable[NDArray[Any]]) -> None:
        spans: list[list[int]] = []
        for start, end in sorted(map(np.lib.array_utils.byte_bounds, arrays)):
            if spans and start - spans[-1][1] < _MAX_GAP_BYTES:
                spans[-1][1] = max(end, spans[-1][1])
            else:
                spans.append([start, end])
        self._views = [(ctypes.c_char * (end - start)).from_address(start) for start, end in spans]
        self._copies = [b""] * len(spans)

    def check_changed(self) -> bool:
        """Return whether the arrays may have changed since the last call."""
        if all(map(bytes.startswith, self._copies, self._views)):
            return False
        self._copies = list(map(bytes, self._views))
        return True


class _Fields:
    """The saved arrays of one structure. They do not keep the structure's Python object alive.

    `constant_block` has those that seldom change, so that successive states share its content.
    """

    def __init__(self, structure: Any) -> None:
        if isinstance(structure, mujoco.MjModel):
            arrays = get_array_fields(structure, _TUNABLE)
            constants = {name: array for name, array in arrays.items() if not _ADDRESSES.search(name)}
            constants |= {name: getattr(structure.opt, name) for name in _OPTION_FIELDS if name not in _OPTION_SCALARS}
            arrays = {}
        else:
            model, arrays = structure.model, get_array_fields(structure, _DERIVED)
            self.state = np.empty(mujoco.mj_stateSize(model, INTEGRATION_STATE))
            self.scalar_joints = np.flatnonzero(model.jnt_type >= int(mujoco.mjtJoint.mjJNT_SLIDE))
            self.scalar_addresses = model.jnt_qposadr[self.scalar_joints].astype(np.intp)
            static_count = int(np.argmax(np.append(model.body_weldid[model.geom_bodyid] != 0, True)))
            constants = {name: array[:static_count] for name, array in arrays.items() if name.startswith("geom_")}
            arrays |= {name: arrays[name][static_count:] for name in constants}
        self.block, self.constant_block = ArrayBlock(arrays), ArrayBlock(constants)
        self.checksum = zlib.crc32(repr((self.block.layout, self.constant_block.layout)).encode())
        self.address_ranges: list[tuple[int, int, str]] | None = None
        self._watch, self._constants = _MemoryWatch(self.constant_block.arrays.values()), b""

    def read_constants(self) -> bytes:
        """Return the content of `constant_block`: the same object for as long as it is unchanged."""
        if self._watch.check_changed() and (content := self.constant_block.read()) != self._constants:
            self._constants = content
        return self._constants

    def write_constants(self, content: bytes) -> None:
        """The inverse of `read_constants`."""
        if content != self.read_constants():
            self.constant_block.write(content)
            self._constants = content
            self._watch.check_changed()


_fields_by_id: dict[int, _Fields] = {}


def _get_fields(structure: Any) -> _Fields:
    if (fields := _fields_by_id.get(id(structure))) is None:
        fields = _fields_by_id[id(structure)] = _Fields(structure)
        weakref.finalize(structure, _fields_by_id.pop, id(structure))
    return fields


class MujocoModelHandler(EngineHandler):
    """The parameters and the options of a model. Tasks move targets and randomize dynamics in them."""

    tag = "mujoco_model"
    fill_order = 2

    def describe(self, value: Any) -> tuple[str, Any]:
        if value.opt.enableflags & int(getattr(mujoco.mjtEnableBit, "mjENBL_SLEEP", 0)):
            raise SnapshotError("cannot save a MuJoCo model with sleep enabled: sleeping bodies have hidden state")
        return "MjModel of that layout and MuJoCo version", _get_fields(value).checksum

    def find_field(self, engine: Any, address: int) -> str | None:
        fields = _get_fields(engine)
        if fields.address_ranges is None:
            arrays = get_array_fields(engine, re.compile(r"(?!_|i?efc_|island_|map_|efm_)"))
            starts = {name: array.__array_interface__["data"][0] for name, array in arrays.items()}
            fields.address_ranges = [(start, start + arrays[name].nbytes, name) for name, start in starts.items()]
        return next((name for start, end, name in fields.address_ranges if start <= address < end), None)

    def read_payload(self, value: Any, previous: Any) -> Any:
        payload = _get_fields(value).read_constants(), _read_options(value.opt)
        return previous if payload == previous else payload

    def fill(self, value: Any, items: list[Any], options: LoadOptions) -> None:
        block, (content, scalars) = _get_fields(value).constant_block, items[0]
        if not options.trusted:
            _check_integer_fields(value, block, content)
        if options.preserves_models:
            _write_placements(value, block, content)
            return
        _get_fields(value).write_constants(content)
        for name, scalar in zip(_OPTION_SCALARS, scalars, strict=True):
            setattr(value.opt, name, scalar)


def _write_placements(model: Any, block: ArrayBlock, content: bytes) -> None:
    """Write the poses of all that is attached to the world, such as a target, and none of the other parameters."""
    is_static = model.body_weldid == 0
    masks = {"body": is_static | (model.body_parentid == 0), "geom": is_static[model.geom_bodyid]}
    masks["site"] = is_static[model.site_bodyid]
    for name, saved in block.split(content).items():
        if match := _PLACEMENTS.fullmatch(name):
            array, mask = block.arrays[name], masks[match[1]]
            array[mask] = saved.reshape(array.shape)[mask]


def find_changed_fields(model: Any, before: Any, after: Any) -> list[str]:
    """Return the names of the parameters, other than poses, that differ between two payloads of `model`."""
    block = _get_fields(model).constant_block
    old, new = block.split(before[0]), block.split(after[0])
    names = [name for name in old if old[name].tobytes() != new[name].tobytes() and not _PLACEMENTS.fullmatch(name)]
    return names + [
        name for name, *pair in zip(_OPTION_SCALARS, before[1], after[1], strict=True) if pair[0] != pair[1]
    ]


def get_field_owner(model: Any, name: str) -> Any:
    """Return the structure that has the field `name` of `find_changed_fields`."""
    if name not in _OPTION_FIELDS and name not in _get_fields(model).constant_block.arrays:
        raise ValueError(f"a MuJoCo model has no parameter {name!r:.40}")
    return model.opt if name in _OPTION_FIELDS else model


def _check_integer_fields(model: Any, block: ArrayBlock, content: bytes) -> None:
    """Raise if `content`, which comes from a file, could make MuJoCo read outside its arrays."""
    for name, saved in block.split(content).items():
        if saved.dtype.kind == "f" or _FLAGS.search(name) or np.array_equal(saved, block.arrays[name].ravel()):
            continue
        allowed: Any = ()
        if name in ("geom_condim", "pair_dim"):
            allowed = (1, 3, 4, 6)
        elif name.endswith("_matid"):
            allowed = range(-1, model.nmat)
        elif name.endswith("_sameframe"):
            allowed = range(5)
        if not np.isin(saved, allowed).all():
            raise SnapshotError(f"the snapshot is of a MuJoCo model with another `{name}`, which a file cannot change")


class MujocoDataHandler(MujocoModelHandler):
    """The integration state, the derived fields, and the forces of the active constraints."""

    tag = "mujoco_data"
    fill_order = 3

    def describe(self, value: Any) -> tuple[str, Any]:
        return "MjData of that layout and MuJoCo version", _get_fields(value).checksum

    def read_payload(self, value: Any, previous: Any) -> Any:
        fields = _get_fields(value)
        mujoco.mj_getState(value.model, value, fields.state, INTEGRATION_STATE)
        constraints = limits = b""
        if value.nefc:
            constraints = b"".join([getattr(value, name) for name in _CONSTRAINT_FIELDS])
            if value.nl:
                limits = value.efc_id[value.efc_type == _LIMIT_JOINT].tobytes()
        payload = fields.state.tobytes(), fields.block.read(), fields.read_constants(), value.ncon, constraints, limits
        return previous if payload == previous else payload

    def fill(self, value: Any, items: list[Any], options: LoadOptions) -> None:
        model, fields = value.model, _get_fields(value)
        state, derived, static_poses, contact_count, constraints, limits = items[0]
        fields.state[:] = np.frombuffer(state)
        mujoco.mj_setState(model, value, fields.state, INTEGRATION_STATE)
        if options.preserves_models:  # The saved derived fields follow from another model.
            mujoco.mj_forward(model, value)
            mujoco.mj_setState(model, value, fields.state, INTEGRATION_STATE)
            return
        mujoco.mj_kinematics(model, value)
        # With these poses, the state was saved after mj_forward or mj_step1, whose results mj_step2 relies on.
        is_consistent = model.nflex or fields.block.matches(derived, "xpos", "xquat")
        if is_consistent:
            mujoco.mj_forward(model, value)
        fields.block.write(derived)
        fields.write_constants(static_poses)
        if not is_consistent:
            _rebuild_constraints(model, value, contact_count, np.frombuffer(limits, np.int32))
        mujoco.mj_setState(model, value, fields.state, INTEGRATION_STATE)
        if constraints and len(constraints) == 8 * len(_CONSTRAINT_FIELDS) * value.nefc:
            for name, row in zip(_CONSTRAINT_FIELDS, np.frombuffer(constraints).reshape(-1, value.nefc), strict=True):
                getattr(value, name)[:] = row


def _rebuild_constraints(model: Any, data: Any, contact_count: int, limited_joints: NDArray[np.int32]) -> None:
    """Find the contacts and constraints of the last substep from the poses that it left. Overwrites `data.qpos`."""
    if contact_count or data.ncon:
        mujoco.mj_collision(model, data)
    fields = _get_fields(data)
    if model.jnt_limited.any():
        # The joint positions of that substep are gone, so use some for which the same limits are active.
        ranges = model.jnt_range
        positions = ranges @ _MIDPOINT_WEIGHTS
        if len(limited_joints):
            positions[limited_joints] = ranges[limited_joints, 1] + 1e-6
        data.qpos[fields.scalar_addresses] = positions[fields.scalar_joints]
    mujoco.mj_makeConstraint(model, data)
