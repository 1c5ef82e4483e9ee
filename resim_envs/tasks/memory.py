"""Memory limits, checked before a large allocation."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from pathlib import Path


def get_memory_limit() -> float:
    """Return the bytes of memory of this machine or its container; infinity where the system does not report them."""
    limit = math.inf
    with suppress(AttributeError, ValueError, OSError):
        limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(ValueError, OSError):
        limit = min(limit, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return limit


def get_resident_bytes() -> int:
    """Return this process's resident memory; 0 where the system does not report it."""
    with suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return 0


def require_memory(byte_count: float, purpose: str, flags: str) -> None:
    """Raise `MemoryError` if `purpose` needs more than the machine has. `flags` names what the user should lower."""
    if byte_count > (limit := get_memory_limit()):
        raise MemoryError(
            f"{purpose} would need about {byte_count / 1e9:,.1f} GB, but this machine has {limit / 1e9:,.1f} GB; "
            f"lower {flags}"
        )
