"""The objects that `TrainingRun.register_state` accepts, and how each is saved and restored in place."""

import dataclasses
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv


def is_restorable(value: Any) -> bool:
    """Return whether `value` can be restored in place."""
    is_container = isinstance(value, dict | np.ndarray | np.random.Generator | VectorEnv)
    return is_container or dataclasses.is_dataclass(value) or hasattr(value, "state_dict") or hasattr(value, "detach")


def get_state(value: Any) -> Any:
    """Return the tree that a checkpoint stores for `value`."""
    if hasattr(value, "state_dict"):
        return value.state_dict()
    if dataclasses.is_dataclass(value):
        return {field.name: get_state(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return {key: get_state(item) for key, item in value.items()} if isinstance(value, dict) else value


def set_state(value: Any, state: Any, seed_rng: np.random.Generator | None = None) -> Any:
    """Restore `value` in place where possible, and return the result. `seed_rng` reseeds generators instead."""
    if hasattr(value, "load_state_dict"):
        value.load_state_dict(state)
    elif isinstance(value, np.random.Generator):
        source = type(value.bit_generator)(seed_rng.integers(2**63)) if seed_rng else state.bit_generator
        value.bit_generator.state = source.state
    elif dataclasses.is_dataclass(value):
        for name, item in state.items():
            object.__setattr__(value, name, set_state(getattr(value, name), item, seed_rng))
    elif isinstance(value, dict):
        items = {key: set_state(value.get(key), item, seed_rng) for key, item in state.items()}
        value.clear()
        dict.update(value, items)
    elif is_restorable(value) and value.shape == getattr(state, "shape", None):
        (value.detach() if hasattr(value, "detach") else value)[...] = state
    else:
        return state
    return value
