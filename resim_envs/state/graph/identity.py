"""Comparing the identities of many objects at once."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable, Sequence
from itertools import compress, count
from operator import is_not
from typing import Any

import numpy as np

_MIN_BULK_LENGTH = 200
_POINTER_BYTES = ctypes.sizeof(ctypes.c_void_p)


def _read_ids(values: list[Any]) -> Any:
    """Return the addresses of the items, which CPython stores in one array after the length of a list."""
    items = ctypes.c_void_p.from_address(id(values) + object.__basicsize__ + _POINTER_BYTES).value
    return np.frombuffer(ctypes.string_at(items or 0, _POINTER_BYTES * len(values)), np.uintp)


_IS_LAYOUT_KNOWN = sys.implementation.name == "cpython" and _read_ids([None, ()]).tolist() == [id(None), id(())]


def find_different_objects(first: Sequence[Any], second: Sequence[Any]) -> Iterable[int]:
    """Return the indices at which two sequences of the same length have different objects."""
    if len(first) >= _MIN_BULK_LENGTH and _IS_LAYOUT_KNOWN and type(first) is list and type(second) is list:
        return (_read_ids(first) != _read_ids(second)).nonzero()[0].tolist()
    return compress(count(), map(is_not, first, second))
