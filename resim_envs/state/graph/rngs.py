"""The handlers for random number generators."""

from __future__ import annotations

import random
import sys
from array import array
from typing import Any

import numpy as np

from resim_envs.state.graph import mersenne
from resim_envs.state.graph.handler import Handler, LoadOptions
from resim_envs.state.graph.names import Resolver
from resim_envs.state.graph.topology import Node
from resim_envs.state.rng import BIT_GENERATORS, check_rng_state

GLOBAL_RNGS: dict[str, Any] = {"numpy": np.random.mtrand._rand, "random": random._inst}


def _flatten_state(state: dict[str, Any]) -> tuple[Any, ...]:
    """Return the values of a NumPy RNG state as a leaf."""
    values = (
        *state["state"].values(),
        *(value for key, value in state.items() if key not in ("state", "bit_generator")),
    )
    return tuple([value.tobytes() if type(value) is np.ndarray else value for value in values])


def _unflatten_state(values: tuple[Any, ...], template: dict[str, Any]) -> dict[str, Any]:
    """Write the result of `_flatten_state` into `template`, a state of the same class of RNG."""
    fields = [(template["state"], key) for key in template["state"]]
    fields += [(template, key) for key in template if key not in ("state", "bit_generator")]
    for (owner, key), value in zip(fields, values, strict=True):
        if type(owner[key]) is np.ndarray:
            value = np.frombuffer(value, owner[key].dtype).reshape(owner[key].shape)
        owner[key] = value
    check_rng_state(template)
    return template


def _share_key(payload: tuple[Any, ...], previous: Any) -> Any:
    """Return `payload`, reusing `previous` or at least its first item, the key, which seldom changes."""
    if previous is None or payload[0] != previous[0]:
        return payload
    return previous if payload[1:] == previous[1:] else (previous[0], *payload[1:])


class GeneratorHandler(Handler):
    """`np.random.Generator`, or a bit generator."""

    tag = "generator"
    has_attributes = False
    has_payload = is_rng = True

    def describe(self, value: Any) -> tuple[str, Any]:
        return type(value).__name__, type(_get_bit_generator(value)).__name__

    def create(self, node: Node, resolver: Resolver) -> Any:
        bit_generator = BIT_GENERATORS[node.detail](0)
        return np.random.Generator(bit_generator) if node.name == "Generator" else bit_generator

    def read_payload(self, value: Any, previous: Any) -> Any:
        bit_generator = _get_bit_generator(value)
        state = bit_generator.state
        if state["bit_generator"] == "PCG64":
            words = (*state["state"].values(), state["has_uint32"], state["uinteger"])
        else:
            words = _flatten_state(state)
        sequence = _describe_seed_sequence(bit_generator.seed_seq)
        if previous is None or sequence != previous[1]:
            return words, sequence
        return previous if words == previous[0] else (words, previous[1])

    def fill(self, value: Any, items: list[Any], options: LoadOptions) -> None:
        bit_generator, (words, sequence), brancher = _get_bit_generator(value), items[0], options.brancher
        state: Any
        if type(bit_generator) is np.random.PCG64:  # Gymnasium's default, for which seeding takes 10 times as long
            words = words if brancher is None else (brancher.make_seed(), brancher.make_seed() | 1, 0, 0)
            state = {"state": {"state": words[0], "inc": words[1]}, "has_uint32": words[2], "uinteger": words[3]}
            state["bit_generator"] = "PCG64"
        elif brancher is None:
            state = _unflatten_state(words, bit_generator.state)
        else:
            state = type(bit_generator)(brancher.make_seed()).state
        is_stale = brancher.seeds_spawning if brancher else sequence != _describe_seed_sequence(bit_generator.seed_seq)
        if sequence is None or not is_stale:
            bit_generator.state = state
            return
        entropy = sequence[0] if brancher is None else brancher.make_seed()
        seed_sequence = np.random.SeedSequence(entropy, spawn_key=sequence[1], n_children_spawned=sequence[2])
        bit_generator.__setstate__((state, seed_sequence))


class LinkedGeneratorHandler(Handler):
    """A `np.random.Generator` whose bit generator, its item, is reachable on its own. The walk describes it."""

    tag = "linked_generator"
    is_mutable = has_attributes = False

    def build(self, node: Node, items: list[Any], resolver: Resolver) -> Any:
        return np.random.Generator(items[0])


def _get_bit_generator(rng: Any) -> Any:
    return rng.bit_generator if isinstance(rng, np.random.Generator) else rng


def _describe_seed_sequence(sequence: Any) -> tuple[Any, ...] | None:
    """Return the state from which `Generator.spawn` derives its children."""
    if type(sequence) is not np.random.SeedSequence:
        return None
    entropy: Any = sequence.entropy
    entropy = entropy if type(entropy) is int else tuple(map(int, np.ravel(np.array(entropy, object))))
    return entropy, sequence.spawn_key, sequence.n_children_spawned


class RandomStateHandler(GeneratorHandler):
    """`np.random.RandomState`."""

    tag = "random_state"

    def describe(self, value: Any) -> tuple[str, Any]:
        return "RandomState", type(value._bit_generator).__name__

    def create(self, node: Node, resolver: Resolver) -> Any:
        return np.random.RandomState(BIT_GENERATORS[node.detail](0))

    def read_payload(self, value: Any, previous: Any) -> Any:
        if mersenne.is_accessible(value):
            return _share_key(mersenne.read_state(value), previous)
        return _share_key(_flatten_state(value.get_state(legacy=False)), previous)

    def fill(self, value: Any, items: list[Any], options: LoadOptions) -> None:
        if options.brancher is None and mersenne.is_accessible(value):
            mersenne.write_state(value, *items[0])
        elif options.brancher is None:
            value.set_state(_unflatten_state(items[0], value.get_state(legacy=False)))
        elif type(value._bit_generator) is np.random.MT19937:
            value.seed(np.frombuffer(options.brancher.make_seed().to_bytes(16), np.uint32))
        else:
            value.set_state(type(value._bit_generator)(options.brancher.make_seed()).state)


class RandomHandler(Handler):
    """`random.Random` and its subclasses."""

    tag = "random"
    has_payload = is_rng = True

    def create(self, node: Node, resolver: Resolver) -> Any:
        base: Any = random.Random
        return base.__new__(resolver.find(node.name), 0)

    def read_payload(self, value: Any, previous: Any) -> Any:
        _, words, cached_gaussian = random.Random.getstate(value)
        return _share_key((array("I", words[:-1]).tobytes(), words[-1], cached_gaussian), previous)

    def fill(self, value: Any, items: list[Any], options: LoadOptions) -> None:
        if options.brancher is None:
            key, position, cached_gaussian = items[0]
            random.Random.setstate(value, (3, (*array("I", key), position), cached_gaussian))
        else:
            random.Random.seed(value, options.brancher.make_seed())


class TorchGeneratorHandler(GeneratorHandler):
    """`torch.Generator`."""

    tag = "torch_generator"

    def describe(self, value: Any) -> tuple[str, Any]:
        return "torch:Generator", str(value.device)

    def create(self, node: Node, resolver: Resolver) -> Any:
        return sys.modules["torch"].Generator(node.detail)

    def read_payload(self, value: Any, previous: Any) -> Any:
        content = value.get_state().numpy().tobytes()
        return previous if content == previous else content

    def fill(self, value: Any, items: list[Any], options: LoadOptions) -> None:
        torch = sys.modules["torch"]
        if options.brancher is None:
            value.set_state(torch.frombuffer(bytearray(items[0]), dtype=torch.uint8))
        else:
            value.manual_seed(options.brancher.make_seed() >> 65)
