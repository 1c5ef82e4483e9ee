"""The tree of saved states. A branch that no archive refers to is freed by reference counting."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from resim_envs.state.trajectory import list_arrays, map_batch

MIN_COMPRESSED_ROW_BYTES = 2048


@dataclass(slots=True, eq=False, repr=False)
class Node:
    """A saved state, and the steps that lead to it from `parent`."""

    parent: Node | None
    data: bytes
    """The steps, from `StepCodec.join_rows`. A root has one, whose action and reward mean nothing."""
    record: Any
    """What `SubEnvAccess.save` returned; None at the end of a trajectory."""
    depth: int = 0
    total_reward: float = 0.0
    score: float = 0.0
    """The return that the search maximizes: 0 where it seeks success, and without a constant cost per step."""
    lives: int = 0

    def list_path(self) -> list[Node]:
        """Return the nodes from the root to this one."""
        path = [self]
        while path[-1].parent is not None:
            path.append(path[-1].parent)
        return path[::-1]


def walk_nodes(leaves: Iterable[Node], visited: set[Node] | None = None) -> Iterator[Node]:
    """Yield `leaves` and their ancestors once each, parents first, and add them to `visited`."""
    visited = set() if visited is None else visited
    for leaf in leaves:
        branch = []
        node: Node | None = leaf
        while node is not None and node not in visited:
            visited.add(node)
            branch.append(node)
            node = node.parent
        yield from reversed(branch)


class StepCodec:
    """Stores a step, (observation, action, reward), as one row of bytes: its arrays, then its text as a JSON line."""

    def __init__(self, example_batch: tuple[Any, Any, Any]) -> None:
        self._example = example_batch
        arrays = list_arrays(example_batch)
        self._has_text = any(array.dtype == object for array in arrays)
        fields = [("", array.dtype, array.shape[1:]) for array in arrays if array.dtype != object]
        self._buffer = np.zeros(len(arrays[0]), fields)
        self._columns = [self._buffer[name] for name in self._buffer.dtype.names or ()]
        self.row_bytes = self._buffer.itemsize
        self._rows = self._buffer.view(f"V{self.row_bytes}")
        self._is_compressed = self.row_bytes >= MIN_COMPRESSED_ROW_BYTES

    def encode_rows(self, batch: tuple[Any, Any, Any]) -> list[bytes]:
        """Return one row for each sub-environment."""
        arrays = batch if type(batch[0]) is np.ndarray else list_arrays(batch)
        numeric_arrays = [array for array in arrays if array.dtype != object] if self._has_text else arrays
        for column, array in zip(self._columns, numeric_arrays, strict=True):
            column[...] = array
        rows: list[bytes] = self._rows.tolist()
        if self._has_text:
            texts = zip(*(array for array in arrays if array.dtype == object), strict=True)
            rows = [row + json.dumps(text).encode() + b"\n" for row, text in zip(rows, texts, strict=True)]
        return rows

    def join_rows(self, rows: list[bytes]) -> bytes:
        """Return consecutive rows as the `data` of a node."""
        data = b"".join(rows)
        return zlib.compress(data, 1) if self._is_compressed else data

    def decode(self, chunks: Iterable[bytes]) -> tuple[Any, Any, Any]:
        """Return the observations, actions and rewards in results of `join_rows`, each as one batch."""
        return self.decode_rows(b"".join(map(zlib.decompress, chunks) if self._is_compressed else chunks))

    def decode_rows(self, data: bytes) -> tuple[Any, Any, Any]:
        """Like `decode`, for concatenated results of `encode_rows`."""
        texts = []
        if self._has_text:
            rows, start = [], 0
            while start < len(data):
                text_start = start + self.row_bytes
                end = data.index(b"\n", text_start) + 1
                rows.append(data[start:text_start])
                texts.append(json.loads(data[text_start:end]))
                start = end
            data = b"".join(rows)
        table = np.frombuffer(data, self._buffer.dtype)
        numeric_columns = (table[name].copy() for name in table.dtype.names or ())
        text_columns = iter(np.array(texts, object).T)
        return map_batch(lambda array: next(text_columns if array.dtype == object else numeric_columns), self._example)
