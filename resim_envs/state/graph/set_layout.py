"""The layout of a set's hash table, which decides its iteration order and depends on its entire history.

Python has no call for it, so it is read from CPython's `PySetObject`. It is rebuilt by ordinary set operations.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any

import numpy as np

_MIN_TABLE_SIZE = 8
_PLACEHOLDER_BASE = 0x5E7 << 44
"""An integer with these high bits has its low bits as its slot, and equals no realistic element."""


class _SetHeader(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_ssize_t) for name in ("fill", "used", "mask")),
        ("table", ctypes.c_void_p),
        *((name, ctypes.c_ssize_t) for name in ("hash", "finger")),
    )


def _get_header(elements: set[Any]) -> _SetHeader:
    return _SetHeader.from_address(id(elements) + object.__basicsize__)


@functools.cache
def _is_layout_known() -> bool:
    if sys.implementation.name != "cpython" or sys.maxsize < _PLACEHOLDER_BASE:
        return False
    probe = {1, 2, 3}
    probe.pop()
    header = _get_header(probe)
    return (header.fill, header.used, header.mask, header.finger) == (3, 2, 7, 2)


def read_set_layout(elements: set[Any]) -> tuple[bytes, int]:
    """Return a byte for each slot (0: empty, 1: deleted, 2: element), and the slot at which `pop` continues."""
    if not _is_layout_known():
        return b"", 0
    header = _get_header(elements)
    entries = np.frombuffer(ctypes.string_at(header.table, 16 * (header.mask + 1)), np.int64).reshape(-1, 2)
    is_used = entries[:, 0] != 0
    return (is_used.view(np.uint8) + (is_used & (entries[:, 1] != -1))).tobytes(), header.finger


def write_set(elements: set[Any], items: list[Any], layout: tuple[bytes, int]) -> None:
    """Fill `elements` with `items`, in the saved layout if their hashes are those of the time of saving."""
    slots, finger = np.frombuffer(layout[0], np.uint8), layout[1]
    set.clear(elements)
    if not _is_layout_known() or np.count_nonzero(slots == 2) != len(items):
        set.update(elements, items)
        return
    placeholders = (np.flatnonzero(slots) + _PLACEHOLDER_BASE).tolist()
    if len(slots) > _MIN_TABLE_SIZE:
        # `difference_update` resizes a table with many deleted entries to 4 times the remaining elements, rounded up.
        padding = range(4 * len(slots))
        set.update(elements, placeholders[: len(slots) // 8], padding)
        set.difference_update(elements, padding)
    set.update(elements, placeholders)
    # An insertion reuses the only deleted slot on its probe sequence.
    for slot, item in zip(np.flatnonzero(slots == 2).tolist(), items, strict=True):
        set.discard(elements, slot + _PLACEHOLDER_BASE)
        set.add(elements, item)
    for slot in np.flatnonzero(slots == 1).tolist():
        set.discard(elements, slot + _PLACEHOLDER_BASE)
    _get_header(elements).finger = max(0, int(finger))
