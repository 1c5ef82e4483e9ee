"""numba's `njit`, with a cache on disk wherever one can be written."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba


def compile_cached(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return the decorator `numba.njit(cache=True, **options)`, which omits the cache if no directory is writable."""

    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # "cannot cache function: no locator available"
            return numba.njit(**options)(function)

    return decorate
