"""Compact, immutable copies of observations, infos and actions.

A scalar stands for itself. A container or an array becomes a tuple whose first item is its layout, which equal layouts
share. Any other object becomes a `GraphState`.
"""

from __future__ import annotations

import enum
import functools
from collections import OrderedDict
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np

from resim_envs.state.errors import SnapshotError
from resim_envs.state.graph.handler import LoadOptions
from resim_envs.state.graph.object_graph import ObjectGraph
from resim_envs.state.graph.topology import GraphState
from resim_envs.state.rng import Brancher
from resim_envs.state.tree_nodes import ATOMS

_CONTAINERS: dict[str, Any] = {cls.__name__: cls for cls in (dict, OrderedDict, list, tuple)}


@functools.lru_cache(maxsize=1024, typed=True)
def _intern_layout(*layout: Any) -> tuple[Any, ...]:
    return layout


def freeze_value(value: Any, previous: Any = None, description: str | None = None) -> Any:
    """Return an immutable copy of `value`. It shares the arrays that equal those of `previous`, an earlier result.

    An object whose state cannot be read becomes None; or raises `SnapshotError`, given a `description` of `value`.
    """
    cls = type(value)
    if cls in ATOMS:
        return value
    if cls is np.ndarray and value.dtype.kind in "biufcSU" and value.itemsize:
        frozen = _intern_layout("array", value.dtype.str, value.shape), value.tobytes()
        return previous if type(previous) is tuple and previous[0] is frozen[0] and previous == frozen else frozen
    if cls is list or cls is tuple:
        layout, items = _intern_layout(cls.__name__), value
    elif (cls is dict or cls is OrderedDict) and ATOMS.issuperset(map(type, value)):
        layout, items = _intern_layout(cls.__name__, *value), value.values()
    else:
        return value if isinstance(value, enum.Enum) else _save_graph(value, description)
    if ATOMS.issuperset(map(type, items)):
        return layout, *items
    is_comparable = type(previous) is tuple and previous[0] is layout and len(previous) == len(items) + 1
    return layout, *map(freeze_value, items, previous[1:] if is_comparable else repeat(None), repeat(description))


def _save_graph(value: Any, description: str | None) -> GraphState:
    state = _make_graph([value]).save()
    if description is not None and (indices := state.topology.opaque_indices):
        name = state.topology.nodes[indices[0]].name.replace(":", ".")
        raise SnapshotError(f"cannot save {description}: it contains a {name}, whose state cannot be read")
    return state


def thaw_value(frozen: Any, env_classes: Sequence[type] = (), brancher: Brancher | None = None) -> Any:
    """Return a new copy of the value that `freeze_value` received. See `LoadOptions` for the rest."""
    if type(frozen) is GraphState:
        container: list[Any] = []
        _make_graph(container).load(frozen, LoadOptions(brancher, env_classes=env_classes))
        return container[0] if container else None
    if type(frozen) is not tuple:
        return frozen
    layout = frozen[0]
    if layout[0] == "array":
        return np.frombuffer(frozen[1], layout[1]).reshape(layout[2]).copy()
    cls = _CONTAINERS[layout[0]]
    items = [item if type(item) in ATOMS else thaw_value(item, env_classes, brancher) for item in frozen[1:]]
    return cls(items if cls is list or cls is tuple else zip(layout[1:], items, strict=True))


def _make_graph(container: list[Any]) -> ObjectGraph:
    return ObjectGraph({"value": container}, lambda env: None)
