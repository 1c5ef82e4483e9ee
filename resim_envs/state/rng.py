"""RNGs: rebuilding them from saved states, and the seeds that branch them."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

BIT_GENERATORS = {
    cls.__name__: cls
    for cls in (np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64)
}


class Brancher:
    """Derives the seeds of all RNGs of one environment from `seed`. It is much cheaper to create than a `Generator`."""

    def __init__(self, seed: int, seeds_spawning: bool = True) -> None:
        self._seed, self._count = int(seed), 0
        self.seeds_spawning = seeds_spawning
        """Whether generators also get a new `SeedSequence`, which is slow, and matters only to `Generator.spawn`."""

    def make_seed(self) -> int:
        """Return the next 128-bit seed."""
        self._count += 1
        return int.from_bytes(hashlib.blake2b(b"%d %d" % (self._seed, self._count), digest_size=16).digest())


def make_generator(brancher: Brancher | None) -> np.random.Generator | None:
    """Return the `rng` argument of `Adapter.load`."""
    return None if brancher is None else np.random.default_rng(brancher.make_seed())


def check_rng_state(state: dict[str, Any]) -> None:
    """Raise `ValueError` for a position outside the generator's buffer, which NumPy would read from unchecked."""
    if not (0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
        raise ValueError("the position of an RNG is outside its buffer")


def restore_generator(state: Any) -> np.random.Generator:
    """Return a new generator that continues from `state`, the `bit_generator.state` of a NumPy generator."""
    if not isinstance(state, dict) or not isinstance(state["state"], dict):
        raise ValueError("an RNG state is not a dict")
    check_rng_state(state)
    bit_generator: Any = BIT_GENERATORS[state["bit_generator"]](0)
    bit_generator.state = state
    return np.random.Generator(bit_generator)


def is_valid_seed(seed: Any) -> bool:
    """Return whether `seed` is a non-negative integer, and not a boolean."""
    return not isinstance(seed, bool) and isinstance(seed, int | np.integer) and bool(seed >= 0)


def make_seeds(seed: Any, count: int) -> NDArray[np.uint64] | None:
    """Return independent seeds for `count` sub-environments, from one integer or from one for each, or None."""
    if seed is None:
        return None
    is_sequence = isinstance(seed, list | tuple | range) or np.ndim(seed) == 1
    seeds = list(seed) if is_sequence else [seed]
    if not all(map(is_valid_seed, seeds)):
        raise ValueError(f"seed must be a non-negative integer, or one for each sub-environment, got {seed!r:.80}")
    if not is_sequence:
        return np.random.SeedSequence(int(seed)).generate_state(count, np.uint64).astype(np.uint64)
    if len(seeds) != count:
        raise ValueError(f"got {len(seeds)} seeds for {count} sub-environments; pass one integer, or one for each")
    return np.array([np.random.SeedSequence(int(item)).generate_state(1, np.uint64)[0] for item in seeds], np.uint64)
