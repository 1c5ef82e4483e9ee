"""Reading and editing the bytes of a serialised `ALEState`, where the emulator offers no call.

They are 28 bytes that end with the length of the body, the body, and 8 more bytes. The body has each chip's name and
registers, 4 bytes each. It ends with a marker, a length, and the sticky actions' Mersenne twister as text.
"""

from __future__ import annotations

import functools
import random
import struct
from typing import Any

from resim_envs.state.errors import SnapshotError

_BODY, _TAIL, _MARKER = 28, 8, b"\xb2\xfa\xb1\xfa"
_WORDS = 624
_FATAL_ERROR = 2
STICKY_TWISTER = b" ".join([b"0"] * _WORDS)
"""The words of a twister that only ever samples zero, so that every action sticks."""


def make_seeded_twister(seed: int) -> bytes:
    """Return the words of a newly seeded twister."""
    return " ".join(map(str, random.Random(seed).getstate()[1][:_WORDS])).encode()


@functools.cache
def make_unsticky_twister(threshold: float) -> bytes:
    """Return the words of a twister whose first sample reaches `threshold`, so that the first action does not stick."""
    threshold = min(threshold, 0.9999 * 2**32)
    return make_seeded_twister(next(seed for seed in range(10**6) if random.Random(seed).getrandbits(32) >= threshold))


def _find_twister(clone: bytes) -> int:
    start = clone.rfind(_MARKER, 0, -_TAIL) + 8
    body, text = struct.unpack_from("<i", clone, _BODY - 4)[0], struct.unpack_from("<i", clone, start - 4)[0]
    if not _BODY + body == start + text == len(clone) - _TAIL:
        raise SnapshotError("this version of ale-py lays out its states in an unknown way; install ale-py 0.12.1")
    return start


def read_twister(clone: bytes) -> tuple[Any, ...]:
    """Return the twister as a state of `random.Random`, which is the same generator."""
    # Some C++ libraries write no position after the words, but words that are all spent.
    numbers = (*map(int, clone[_find_twister(clone) : -_TAIL].split()), _WORDS)
    return 3, numbers[: _WORDS + 1], None


def replace_twister(clone: bytes, words: bytes) -> bytes:
    """Return `clone` with a twister that has just spent `words`."""
    start = _find_twister(clone)
    text = words + b" %d" % _WORDS if clone.count(b" ", start, -_TAIL) == _WORDS else words
    body = clone[_BODY : start - 4] + struct.pack("<i", len(text)) + text
    return clone[: _BODY - 4] + struct.pack("<i", len(body)) + body + clone[-_TAIL:]


def _find_register(clone: bytes, chip: bytes, register: int) -> int:
    return clone.index(struct.pack("<i", len(chip)) + chip) + 4 + len(chip) + 4 * register


def read_episode_frame_number(clone: bytes) -> int:
    """Return the frames since the last reset."""
    return struct.unpack_from("<i", clone, 12)[0]


def is_in_mid_frame(clone: bytes) -> bool:
    """Return whether the last frame ran out of instructions before it ended, as in some games' first moments."""
    previous_line_count, line_count = struct.unpack_from("<ii", clone, _find_register(clone, b"TIA", 5))
    return previous_line_count != line_count


def halt_processor(clone: bytes) -> bytes:
    """Return `clone` with a processor that does not run, so that its next frame does not end."""
    status = _find_register(clone, b"M6502Low", 13)
    return clone[:status] + struct.pack("<i", _FATAL_ERROR) + clone[status + 4 :]
