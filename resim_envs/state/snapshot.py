"""The immutable value that `save_state` returns."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from resim_envs.state.errors import SnapshotError
from resim_envs.state.record import Record
from resim_envs.state.storage import read_tree, write_tree
from resim_envs.state.tree_nodes import is_same_tree, register_node_type

FORMAT = 2
Records = NDArray[Any]
"""Episode states along axis 0: float64 rows for a native vector environment, opaque objects for any other."""


class Snapshot:
    """The saved states of one or more environments: an immutable batch, of length 1 for a single environment.

    Indexing by an integer, a slice, a mask or an index array gives a snapshot of those states. Like `concatenate`,
    it drops what belongs to a vector environment as a whole, such as the statistics of a vector normalizer.
    Snapshots are equal if they contain the same bits, and can be pickled.
    """

    # `_task` names the native task whose rows `_records` stores. It is None for object records, which name their tasks.
    __slots__ = ("_records", "_shared", "_task", "_trusted")

    def __init__(self, task: str | None, records: Records, shared: Any = None, trusted: bool = True) -> None:
        self._task, self._records, self._shared, self._trusted = task, records, shared, trusted

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: Any) -> Snapshot:
        if isinstance(index, int | np.integer):
            start = range(len(self._records))[index]
            index = slice(start, start + 1)
        records = self._records[index]
        if records.ndim != self._records.ndim or type(index) is tuple:
            raise IndexError(f"a snapshot has one axis, its states; got the index {index!r:.80}")
        return Snapshot(self._task, records, None, self._trusted)

    def __iter__(self) -> Iterator[Snapshot]:
        return (self[index] for index in range(len(self)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and is_same_tree(self.__getstate__(), other.__getstate__())

    def __repr__(self) -> str:
        return f"<Snapshot of {len(self)} x {' in '.join(self._describe_layers(0))}>"

    def _describe_layers(self, index: int) -> tuple[str, ...]:
        """Return the stateful layers that a record was saved from, innermost first."""
        if self._task is not None:
            return (self._task,)
        if not len(self):
            return ("nothing",)
        record = self._records[index]
        return record["fit"] if isinstance(record, dict) else record.signature.describe_layers()

    def __getstate__(self) -> tuple[str | None, Records, Any]:
        return self._task, self._records, self._shared

    def __setstate__(self, state: tuple[str | None, Records, Any]) -> None:
        self._task, self._records, self._shared = state
        self._trusted = False

    def __deepcopy__(self, memo: dict[int, Any]) -> Snapshot:
        # Records never change, but the array that stores them may be a view of a curriculum's buffer.
        return Snapshot(self._task, self._records.copy(), self._shared, self._trusted)

    @staticmethod
    def concatenate(snapshots: Sequence[Snapshot]) -> Snapshot:
        """Return one snapshot of all the states of `snapshots`, in order."""
        if len(snapshots) == 0:
            raise ValueError("cannot concatenate no snapshots; pass at least one")
        first, trusted = snapshots[0], True
        for other in snapshots:
            if other._task != first._task:
                raise SnapshotError(f"cannot concatenate snapshots of different tasks: {first!r} and {other!r}")
            trusted &= other._trusted
        return Snapshot(first._task, np.concatenate([other._records for other in snapshots]), None, trusted)

    @staticmethod
    def from_parts(task: Any, records: Any, shared: Any) -> Snapshot:
        """Return the snapshot whose parts were read from a file. Raises `ValueError` if they are not a snapshot's."""
        if not isinstance(records, np.ndarray) or not isinstance(shared, list | None):
            raise ValueError("a snapshot without states")
        if task is None:
            valid = records.ndim == 1 and records.dtype == object and all(map(_is_record, records))
        else:
            valid = isinstance(task, str) and records.ndim == 2 and records.dtype == np.float64 and records.shape[1]
        if not valid:
            raise ValueError("a snapshot with an invalid state")
        return Snapshot(task, records, shared, trusted=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the snapshot to a file, atomically."""
        write_tree(path, "snapshot", FORMAT, self)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Snapshot:
        """Read a file that `save` wrote. It runs no code; a damaged or foreign file raises `ValueError`."""
        snapshot = read_tree(path, "snapshot", FORMAT, 1)
        if not isinstance(snapshot, Snapshot):
            raise ValueError(f"{path} is not a readable snapshot file: it contains a {type(snapshot).__name__}")
        return snapshot


register_node_type(Snapshot, "snapshot", Snapshot.__getstate__, lambda items: Snapshot.from_parts(*items))


def _is_record(record: Any) -> bool:
    layers = record.get("fit") if isinstance(record, dict) else None  # format 1
    return isinstance(record, Record) or (isinstance(layers, tuple) and all(isinstance(text, str) for text in layers))


def make_mismatch_error(saved_layers: Sequence[str], expected_layers: Sequence[str]) -> SnapshotError:
    """Return the error for a snapshot of `saved_layers`, innermost first, that is offered to `expected_layers`."""
    return SnapshotError(
        f"the snapshot is of {' in '.join(saved_layers):.600}, but the environment is "
        f"{' in '.join(expected_layers):.600}; restore it into one with the same task parameters and the same stateful "
        "wrappers, or pass restore_parameters=False to move its dynamic state alone"
    )
