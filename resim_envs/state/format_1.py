"""Restoring the records of format 1, which version 0.1.0 wrote.

A record is a dict. Each layer in it is a triple: attributes, the adapter's data, and that of `get_snapshot`. An
immutable scalar stands for itself, and every other value is a tuple that starts with a tag.
"""

from __future__ import annotations

import dataclasses
import enum
import random
import types
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd
from numpy.typing import NDArray

from resim_envs.state.adapter import Adapter, list_layers
from resim_envs.state.classes import find_class
from resim_envs.state.errors import SnapshotError
from resim_envs.state.frozen import freeze_value
from resim_envs.state.graph.arrays import get_root_array
from resim_envs.state.graph.classification import classify
from resim_envs.state.record import Record, Signature
from resim_envs.state.registry import create_adapter
from resim_envs.state.rng import Brancher, check_rng_state, make_generator, restore_generator
from resim_envs.state.tree_nodes import ATOMS

_MAPPINGS: dict[str, Any] = {cls.__name__: cls for cls in (dict, OrderedDict, Counter, defaultdict)}
_SEQUENCES: dict[str, Any] = {cls.__name__: cls for cls in (tuple, frozenset, set)}
_FACTORIES = {cls.__name__: cls for cls in (int, float, bool, list, set, dict)}
_REMOVABLE_TYPES = ATOMS | {np.ndarray, list, tuple, set, deque, *_MAPPINGS.values()}
_LAST_OBSERVATION = "_resim_shown"


def list_saved_layers(adapters: list[Adapter]) -> list[Adapter]:
    """Return the layers that a record has: the stateful ones, and those that record episode statistics."""
    return [adapter for adapter in adapters if adapter.stateful or adapter.learned]


def load_record(record: dict[str, Any], adapters: list[Adapter], brancher: Brancher | None, learned: bool) -> None:
    """Put the layers of `adapters`, innermost first, in the state of `record`."""
    _load_layers(adapters, record["layers"], brancher)
    for index, adapter in enumerate(list_saved_layers(adapters)):
        if learned and "learned" in record:
            _load_attributes(adapter, record["learned"][index], None)
        else:
            adapter.resume()


def convert_outputs(record: dict[str, Any], adapters: list[Adapter], signature: Signature) -> Record:
    """Return a `Record` with the observation and the flags of `record`, which has just been loaded."""
    result = Record(signature, done=bool(record["ended"]), learned=(None, ()) if "learned" in record else None)
    viewers = [adapter for adapter in adapters[1:] if adapter.changes_observation]
    stateless_view = {text for adapter, text in zip(viewers, signature.view, strict=True) if not adapter.stateful}
    last_observations = [vars(adapter.env).pop(_LAST_OBSERVATION, None) for adapter in viewers]
    for adapter, observation in zip(viewers, last_observations, strict=True):
        if hasattr(adapter, "set_queue"):
            adapter.set_queue(adapter.env.observation_queue, (observation,))
    if "view" in record and stateless_view <= set(record["view"]) <= set(signature.view):
        result.observation = freeze_value(_Unpacker(adapters[0], None).unpack(record["observation"]))
    elif last_observations and last_observations[-1] is not None:
        result.observation = freeze_value(last_observations[-1])
    return result


def _load_layers(adapters: list[Adapter], states: list[Any], brancher: Brancher | None) -> None:
    for adapter, state in zip(list_saved_layers(adapters), states, strict=True):
        load_layer(adapter, state, brancher)


def load_layer(adapter: Adapter, state: Any, brancher: Brancher | None) -> None:
    """Restore the episode state of one layer."""
    attributes, hidden, custom = state
    current = vars(adapter.env)
    for name in () if adapter.saves_itself else current.keys() - attributes.keys() - adapter.excluded_names:
        if type(current[name]) in _REMOVABLE_TYPES and name not in adapter.learned and not name.endswith("_space"):
            del current[name]
    _load_attributes(adapter, attributes, brancher)
    if adapter.has_mujoco_model:
        from resim_envs.state.format_1_mujoco import load_simulation

        load_simulation(adapter.env.model, adapter.env.data, hidden)
    else:
        adapter.load(hidden, make_generator(brancher))
    if adapter.saves_itself:
        adapter.env.set_snapshot(_Unpacker(adapter, brancher).unpack(custom["get_snapshot()"]))


def _load_attributes(adapter: Adapter, values: dict[str, Any], brancher: Brancher | None) -> None:
    unpacker, attributes = _Unpacker(adapter, brancher), vars(adapter.env)
    for name, value in values.items():
        if type(name) is not str:
            raise SnapshotError(f"the snapshot is damaged: it gives {adapter.name} an attribute named {name!r:.40}")
        attributes[name] = unpacker.unpack(value, attributes.get(name))


def _is_display(value: Any) -> bool:
    return type(value) not in ATOMS and classify(value).tag in ("external", "lock")


def _is_data_class(cls: type) -> bool:
    """Return whether instances of `cls` are no more than their attributes."""
    if dataclasses.is_dataclass(cls) or issubclass(cls, types.SimpleNamespace | RunningMeanStd | enum.Enum):
        return True
    if issubclass(cls, tuple):
        return hasattr(cls, "_fields")
    return any(base.__module__.startswith(("minigrid.core.", "minigrid.envs.")) for base in cls.__mro__)


def _get_name(value: Any) -> str:
    return getattr(value, "__name__", type(value).__name__)


def _is_borrowed(array: NDArray[Any]) -> bool:
    """Return whether `array` is a view of a simulator's memory."""
    owner = type(get_root_array(array).base)
    return owner.__name__ == "PyCapsule" or owner.__module__.startswith("mujoco")


def _list_subspaces(space: gym.Space[Any]) -> list[gym.Space[Any]]:
    parts = getattr(space, "spaces", ())
    parts = parts.values() if isinstance(parts, dict) else parts
    return [space, *(inner for part in parts for inner in _list_subspaces(part))]


class _Unpacker:
    """Decodes the attributes of one layer. Given a `brancher`, every RNG is seeded from it instead of replayed."""

    def __init__(self, adapter: Adapter, brancher: Brancher | None) -> None:
        self._adapter, self._brancher = adapter, brancher
        self._objects: list[Any] = []
        self._reused: set[int] = set()

    def unpack(self, packed: Any, current: Any = None) -> Any:
        """Return a new copy of the packed value. What cannot be copied, such as a function, comes from `current`."""
        if type(packed) is not tuple:
            return current if packed is None and _is_display(current) else packed
        tag = packed[0]
        if tag in _SEQUENCES:
            return self._build_sequence(_SEQUENCES[tag], packed[1], current)
        return getattr(self, f"_unpack_{tag}")(current, *packed[1:])

    def _register(self, value: Any) -> Any:
        self._objects.append(value)
        return value

    def _decode_items(self, items: list[Any], current: Any) -> list[Any]:
        current_items = list(current) if isinstance(current, list | tuple | deque) else []
        return [
            self.unpack(item, current_items[index] if index < len(current_items) else None)
            if type(item) is tuple
            else item
            for index, item in enumerate(items)
        ]

    def _build_sequence(self, cls: Any, items: list[Any], current: Any) -> Any:
        if cls is not set:
            return cls(self._decode_items(items, current))
        result = self._register(set())
        result.update(self._decode_items(items, None))
        return result

    def _unpack_ref(self, current: Any, index: int) -> Any:
        return self._objects[index]

    def _unpack_list(self, current: Any, items: list[Any]) -> Any:
        result = self._register([])
        result.extend(self._decode_items(items, current))
        return result

    def _unpack_deque(self, current: Any, items: list[Any], maxlen: int | None) -> Any:
        result = self._register(deque(maxlen=maxlen))
        result.extend(self._decode_items(items, current))
        return result

    def _unpack_mapping(self, current: Any, cls: str, factory: str, keys: list[Any], values: list[Any]) -> Any:
        result = self._register(_MAPPINGS[cls]())
        if cls == "defaultdict" and factory != "NoneType":
            old = getattr(current, "default_factory", None)
            result.default_factory = _FACTORIES.get(factory) or self._unpack_fixed(old, factory)
        keys = self._decode_items(keys, None)
        current_items = [current.get(key) for key in keys] if isinstance(current, dict) else None
        for key, value in zip(keys, self._decode_items(values, current_items), strict=True):
            result[key] = value
        return result

    def _unpack_array(self, current: Any, array: NDArray[Any]) -> Any:
        return self._register(array.copy())

    def _unpack_borrowed(self, current: Any, array: NDArray[Any]) -> Any:
        is_compatible = isinstance(current, np.ndarray) and (current.shape, current.dtype) == (array.shape, array.dtype)
        if not (is_compatible and current.flags.writeable and _is_borrowed(current)):
            return self._register(array.copy())
        current[...] = array
        return self._register(current)

    def _unpack_view(self, current: Any, base: Any, offset: int, strides: Any, shape: Any, dtype: str) -> Any:
        buffer = self.unpack(base, getattr(current, "base", None))
        if buffer.dtype.hasobject or np.dtype(dtype).hasobject:
            raise ValueError("a view of objects")
        return self._register(np.ndarray(shape, dtype, buffer, offset, strides))

    def _unpack_objects(self, current: Any, shape: Any, items: list[Any]) -> Any:
        result = self._register(np.empty(len(items), object).reshape(shape))
        result.flat[:] = np.fromiter(self._decode_items(items, None), object, len(items))
        return result

    def _claim_rng(self, current: Any, cls: type) -> bool:
        """Return whether the rng `current` can be set in place, which preserves the other references to it."""
        reusable = type(current) is cls and id(current) not in self._reused
        self._reused.add(id(current))
        return reusable

    def _branch_state(self, state: dict[str, Any]) -> Any:
        if self._brancher is None:
            check_rng_state(state)
            return state
        return type(restore_generator(state).bit_generator)(self._brancher.make_seed()).state

    def _unpack_generator(self, current: Any, state: dict[str, Any]) -> Any:
        state = self._branch_state(state)
        if (
            self._claim_rng(current, np.random.Generator)
            and type(current.bit_generator).__name__ == state["bit_generator"]
        ):
            current.bit_generator.state = state
            return self._register(current)
        return self._register(restore_generator(state))

    def _unpack_random_state(self, current: Any, state: dict[str, Any]) -> Any:
        if not self._claim_rng(current, np.random.RandomState):
            current = np.random.RandomState(restore_generator(state).bit_generator)
        current.set_state(self._branch_state(state))
        return self._register(current)

    def _unpack_random(self, current: Any, state: Any) -> Any:
        rng = current if self._claim_rng(current, random.Random) else random.Random()
        rng.setstate(state)
        if self._brancher is not None:
            rng.seed(self._brancher.make_seed())
        return self._register(rng)

    def _unpack_space(self, current: Any, rngs: list[Any]) -> Any:
        if not isinstance(current, gym.Space):
            raise self._make_missing_error("a space")
        for space, rng in zip(_list_subspaces(current), rngs, strict=True):
            space._np_random = self.unpack(rng, space._np_random)
        return current

    def _unpack_layer(self, current: Any, depth: int) -> Any:
        return list_layers(self._adapter.env)[depth]

    def _unpack_env(self, current: Any, layers: Any) -> Any:
        if not isinstance(current, gym.Env):
            raise self._make_missing_error("an inner environment")
        _load_layers(list(map(create_adapter, reversed(list_layers(current)))), layers, self._brancher)
        return current

    def _unpack_display(self, current: Any) -> Any:
        return current

    def _unpack_fixed(self, current: Any, name: str) -> Any:
        if current is not None and _get_name(current) == name:
            return current
        if isinstance(current, types.MethodType) and callable(getattr(type(current.__self__), name, None)):
            return getattr(current.__self__, name)
        raise self._make_missing_error(f"`{name}`")

    def _make_missing_error(self, description: str) -> SnapshotError:
        return SnapshotError(
            f"{self._adapter.name} contained {description} when it was saved, and a snapshot cannot create one; "
            "reset the environment once before restoring, or store a name or a number in that attribute instead"
        )

    def _find_class(self, name: str) -> Any:
        """Find a data class among those already imported. A name from a file never imports or calls anything."""
        cls = find_class(name)
        if not isinstance(cls, type) or not _is_data_class(cls):
            raise SnapshotError(f"the snapshot contains a {name:.100}, which is no data class imported in this process")
        return cls

    def _unpack_enum(self, current: Any, name: str, value: Any) -> Any:
        return enum.Enum.__new__(self._find_class(name), self.unpack(value))

    def _unpack_named(self, current: Any, name: str, items: list[Any]) -> Any:
        return tuple.__new__(self._find_class(name), self._decode_items(items, current))

    def _unpack_instance(self, current: Any, name: str, fields: list[str], values: list[Any]) -> Any:
        cls = self._find_class(name)
        result = self._register(cls.__new__(cls))
        current_items = [getattr(current, field, None) for field in fields] if type(current) is cls else None
        for field, value in zip(fields, self._decode_items(values, current_items), strict=True):
            object.__setattr__(result, field, value)
        return result
