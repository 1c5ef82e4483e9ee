"""The process-wide random number generators of `random`, NumPy and, once it is imported, torch."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np


def _list_torch_generators() -> list[Any]:
    torch = sys.modules.get("torch")
    return [torch.default_generator, *torch.cuda.default_generators] if torch else []


def get_global_rng_states() -> tuple[Any, ...]:
    """Return the generators' states as serializable data."""
    return random.getstate(), np.random.get_state(), [rng.get_state() for rng in _list_torch_generators()]  # noqa: NPY002


def set_global_rng_states(states: tuple[Any, ...]) -> None:
    """Restore the result of `get_global_rng_states`."""
    random.setstate(states[0])
    np.random.set_state(states[1])  # noqa: NPY002
    for rng, state in zip(_list_torch_generators(), states[2], strict=False):
        rng.set_state(state)


def seed_global_rngs(seed: int) -> None:
    """Seed all generators."""
    random.seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002
    for rng in _list_torch_generators():
        rng.manual_seed(seed % 2**32)


@contextmanager
def isolate_global_rngs(seed: int) -> Iterator[None]:
    """Seed the generators for a block, and restore their previous states after it."""
    states = get_global_rng_states()
    seed_global_rngs(seed)
    try:
        yield
    finally:
        set_global_rng_states(states)
