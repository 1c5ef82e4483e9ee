"""Splitting a large batch of sub-environments over threads."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import pairwise

import numba


def split_ranges(count: int, min_per_thread: int, threads: int | None) -> list[tuple[int, int]]:
    """Split `count` sub-environments into ranges of at least `min_per_thread`, one for each thread.

    By default there are as many threads as numba allows: the usable cores, or `NUMBA_NUM_THREADS`.
    """
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise ValueError(f"threads must be a positive integer or None, got {threads!r}")
    parts = max(1, min(threads or vars(numba.config)["NUMBA_NUM_THREADS"], count // min_per_thread))
    return list(pairwise(count * part // parts for part in range(parts + 1)))


@functools.cache
def _get_pool(process_id: int) -> ThreadPoolExecutor:
    """Return this process's pool; a forked child must not use its parent's, whose threads it lacks."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="reacher")


def run_ranges(function: Callable[[int, int], None], ranges: list[tuple[int, int]]) -> None:
    """Call `function(first, last)` for every range at once, and wait for all of them."""
    futures = [_get_pool(os.getpid()).submit(function, *part) for part in ranges[1:]]
    try:
        function(*ranges[0])
    finally:
        wait(futures)
    for future in futures:
        future.result()
