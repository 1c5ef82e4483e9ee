"""Compiling where numba can write no cache."""

import numba

from resim_envs.state.compilation import compile_cached


def test_a_function_compiles_without_a_writable_cache(monkeypatch):
    monkeypatch.setattr(numba.core.caching.CacheImpl, "_locator_classes", [])
    assert compile_cached(nogil=True)(lambda value: value + 1)(2) == 3
