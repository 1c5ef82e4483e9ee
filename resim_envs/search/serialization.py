"""The search's objects, with their references to each other, as a tree that a checkpoint can contain."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from resim_envs.search.stepping import stack_records
from resim_envs.search.tree import Node, walk_nodes
from resim_envs.state.sub_env_protocols import SubEnvAccess

_CONTAINERS = {"list": list, "tuple": tuple, "set": set}
_NODE_COLUMNS = ("depth", "total_reward", "score", "lives")


def pack_objects(root: Any, classes: Sequence[type], sub_envs: SubEnvAccess) -> dict[str, Any]:
    """Return a copy of `root`, which is made of containers, arrays, generators, nodes and instances of `classes`."""
    objects: list[Any] = []
    object_indices: dict[int, int] = {}
    node_indices: dict[Node | None, int] = {None: -1}
    visited: set[Node] = set()

    def pack(value: Any) -> Any:
        cls = type(value)
        if cls is Node:
            for node in walk_nodes([value], visited):
                node_indices[node] = len(node_indices) - 1
            return "node", node_indices[value]
        if cls in classes or cls is np.random.Generator:
            if id(value) not in object_indices:
                object_indices[id(value)] = index = len(objects)
                objects.append(None)
                objects[index] = (cls.__name__, pack_attributes(value)) if cls in classes else deepcopy(value)
            return "object", object_indices[id(value)]
        if cls is dict:
            return "dict", list(value), [pack(item) for item in value.values()]
        if cls in (list, tuple, set):
            return cls.__name__, [pack(item) for item in value]
        return value.copy() if cls is np.ndarray else value

    def pack_attributes(instance: Any) -> dict[str, Any]:
        return {name: pack(getattr(instance, name)) for name in getattr(instance, "__slots__", None) or vars(instance)}

    packed_root = pack(root)
    nodes = [node for node in node_indices if node is not None]
    records = [node.record for node in nodes if node.record is not None]
    return {
        "root": packed_root,
        "objects": objects,
        "parents": np.array([node_indices[node.parent] for node in nodes], np.int64),
        "data": [node.data for node in nodes],
        "has_record": np.array([node.record is not None for node in nodes], np.bool_),
        "snapshots": sub_envs.to_snapshot(stack_records(records)) if records else None,
        **{name: np.array([getattr(node, name) for node in nodes]) for name in _NODE_COLUMNS},
    }


def unpack_objects(tree: dict[str, Any], classes: Sequence[type], sub_envs: SubEnvAccess) -> Any:
    """The inverse of `pack_objects`. It calls no constructor but that of `Node`."""
    records = iter(() if tree["snapshots"] is None else sub_envs.to_records(tree["snapshots"]))
    nodes: list[Node] = []
    columns = [tree[name].tolist() for name in ("parents", "has_record", *_NODE_COLUMNS)]
    for data, parent, has_record, *values in zip(tree["data"], *columns, strict=True):
        nodes.append(Node(nodes[parent] if parent >= 0 else None, data, next(records) if has_record else None, *values))
    classes_by_name = {cls.__name__: cls for cls in classes}
    objects = [
        object.__new__(classes_by_name[entry[0]]) if isinstance(entry, tuple) else deepcopy(entry)
        for entry in tree["objects"]
    ]

    def unpack(value: Any) -> Any:
        if not isinstance(value, tuple):
            return value.copy() if isinstance(value, np.ndarray) else value
        if value[0] in ("node", "object"):
            return (nodes if value[0] == "node" else objects)[value[1]]
        if value[0] == "dict":
            return dict(zip(value[1], map(unpack, value[2]), strict=True))
        return _CONTAINERS[value[0]](map(unpack, value[1]))

    for instance, entry in zip(objects, tree["objects"], strict=True):
        if isinstance(entry, tuple):
            for name, value in entry[1].items():
                setattr(instance, name, unpack(value))
    return unpack(tree["root"])
