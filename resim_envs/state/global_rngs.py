"""The global RNGs of NumPy, `random` and torch, for tasks that sample from them."""

from __future__ import annotations

import contextlib
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from resim_envs.state.graph import mersenne
from resim_envs.state.graph.handler import HANDLERS, LoadOptions
from resim_envs.state.graph.rngs import GLOBAL_RNGS
from resim_envs.state.rng import Brancher

_TORCH_SAMPLERS = frozenset(
    {"rand", "randn", "randint", "randperm", "rand_like", "randn_like", "normal", "bernoulli", "multinomial"}
)


class _Source(NamedTuple):
    rng: Any
    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]
    tag: str


def _get_source(name: str) -> _Source:
    if name == "numpy":
        rng = GLOBAL_RNGS[name]
        if mersenne.is_accessible(rng):
            return _Source(
                rng, lambda: mersenne.read_state(rng), lambda state: mersenne.write_state(rng, *state), "random_state"
            )
        return _Source(rng, lambda: rng.get_state(legacy=False), rng.set_state, "random_state")
    if name == "random":
        return _Source(GLOBAL_RNGS[name], random.getstate, random.setstate, "random")
    generator = sys.modules["torch"].default_generator
    return _Source(generator, generator.get_state, generator.set_state, "torch_generator")


def identify_global_rng(value: Any) -> str | None:
    """Return the name of the global RNG that `value` samples from: a function, its module or the RNG itself."""
    is_sampler = isinstance(value, types.BuiltinFunctionType) and value.__name__ in _TORCH_SAMPLERS
    if is_sampler and value is getattr(sys.modules.get("torch"), value.__name__, None):
        return "torch"
    owner = value.__self__ if isinstance(value, types.MethodType | types.BuiltinFunctionType) else value
    if owner is GLOBAL_RNGS["numpy"] or value is np.random:
        return "numpy"
    return "random" if owner is GLOBAL_RNGS["random"] or value is random else None


def read_global_states() -> dict[str, Any]:
    """Return the states of all global RNGs as comparable data."""
    return GlobalRngs(["numpy", "random", *{"torch"} & sys.modules.keys()], is_private=False).save()


@contextlib.contextmanager
def preserve_global_rngs() -> Iterator[None]:
    """Undo the block's use of the global RNGs."""
    states = read_global_states()
    try:
        yield
    finally:
        GlobalRngs(states, is_private=False).load(states, None)


class GlobalRngs:
    """The global RNGs that one environment samples from.

    If `is_private`, the environment has states of its own, which are the global ones only during `call`. So it neither
    disturbs nor depends on other sub-environments and the trainer.
    """

    def __init__(self, names: Iterable[str], is_private: bool) -> None:
        self.names, self._is_private = tuple(sorted(names)), is_private
        self._private_states: list[Any] | None = None
        self._last_saved: dict[str, Any] = {}

    def call(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Return the result of `function`, which samples from the environment's states."""
        if not self._is_private:
            return function(*arguments, **keywords)
        sources = list(map(_get_source, self.names))
        outer_states = [source.get_state() for source in sources]
        try:
            if self._private_states is None:
                # One sample makes the sub-environments differ, and lets `np.random.seed` or `random.seed` fix them.
                seed = random.getrandbits(62) if self.names == ("random",) else np.random.randint(2**62)  # noqa: NPY002
                outer_states = [source.get_state() for source in sources]
                self._write({}, Brancher(seed))
            else:
                for source, state in zip(sources, self._private_states, strict=True):
                    source.set_state(state)
            return function(*arguments, **keywords)
        finally:
            self._private_states = [source.get_state() for source in sources]
            for source, state in zip(sources, outer_states, strict=True):
                source.set_state(state)

    def seed(self, seed: int) -> None:
        """Seed the private states."""
        self._private_states = self._private_states or [_get_source(name).get_state() for name in self.names]
        self.load({}, Brancher(seed))

    def save(self) -> dict[str, Any]:
        """Return the states by name, as immutable data."""
        self._last_saved = self.call(self._read)
        return self._last_saved

    def load(self, states: dict[str, Any], brancher: Brancher | None) -> None:
        """Restore the result of `save`, or with a `brancher` seed the RNGs anew."""
        self.call(self._write, states, brancher)

    def _read(self) -> dict[str, Any]:
        sources = zip(self.names, map(_get_source, self.names), strict=True)
        return {
            name: HANDLERS[source.tag].read_payload(source.rng, self._last_saved.get(name)) for name, source in sources
        }

    def _write(self, states: dict[str, Any], brancher: Brancher | None) -> None:
        for name in self.names:
            if brancher is not None or name in states:
                source = _get_source(name)
                HANDLERS[source.tag].fill(source.rng, [states.get(name)], LoadOptions(brancher))
