"""The state of a `RandomState`, read and written in memory: `get_state` and `set_state` take 20 times as long."""

from __future__ import annotations

import ctypes
import functools
import struct
from typing import Any

import numpy as np

_KEY_BYTES, _MAX_POSITION = 4 * 624, 624
_POSITION, _GAUSSIAN = struct.Struct("i"), struct.Struct("id")


@functools.cache
def _find_gaussian_offset() -> int | None:
    """Return where a `RandomState` stores its cached Gaussian sample, or None if its layout is not the expected one."""
    probe, key = np.random.RandomState(0), np.arange(624, dtype=np.uint32)
    probe.set_state(("MT19937", key, 7, 1, np.pi))
    content = ctypes.string_at(id(probe), type(probe).__basicsize__)
    offset = content.find(struct.pack("d", np.pi)) - 8
    words = ctypes.string_at(probe._bit_generator.ctypes.state_address, _KEY_BYTES + _POSITION.size)
    is_known = offset > 0 and _GAUSSIAN.unpack_from(content, offset) == (1, np.pi)
    return offset if is_known and words == key.tobytes() + _POSITION.pack(7) else None


def is_accessible(rng: Any) -> bool:
    """Return whether the other two functions serve `rng`."""
    return type(rng._bit_generator) is np.random.MT19937 and _find_gaussian_offset() is not None


def read_state(rng: Any) -> tuple[bytes, int, int, float]:
    """Return the key, the position, whether a Gaussian sample is cached, and that sample."""
    words = ctypes.string_at(rng._bit_generator.ctypes.state_address, _KEY_BYTES + _POSITION.size)
    gaussian = _GAUSSIAN.unpack(ctypes.string_at(id(rng) + (_find_gaussian_offset() or 0), _GAUSSIAN.size))
    return words[:_KEY_BYTES], *_POSITION.unpack_from(words, _KEY_BYTES), *gaussian  # type: ignore[return-value]


def write_state(rng: Any, key: bytes, position: int, has_gaussian: int, gaussian: float) -> None:
    """The inverse of `read_state`."""
    if type(key) is not bytes or len(key) != _KEY_BYTES or not 0 <= position <= _MAX_POSITION:
        raise ValueError("an invalid state of a Mersenne twister")
    words, cached = key + _POSITION.pack(position), _GAUSSIAN.pack(has_gaussian, gaussian)
    ctypes.memmove(rng._bit_generator.ctypes.state_address, words, len(words))
    ctypes.memmove(id(rng) + (_find_gaussian_offset() or 0), cached, len(cached))
