"""Files that store a tree of serializable data. Reading one runs no code, and needs memory in proportion to its size.

Layout: a fixed prefix with the lengths of what follows, the tree as JSON, the bytes of its arrays in the order in
which the tree names them, and a CRC-32 of it all. Nothing is compressed, so no file can expand.
"""

from __future__ import annotations

import enum
import json
import math
import os
import struct
import zlib
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from resim_envs.state.atomic import replace_files
from resim_envs.state.tree_nodes import SHARED_TYPES, join_node, split_node

MAGIC = b"\x89RESIM\r\n"
PREFIX = struct.Struct("<8sQQ")
CHECKSUM = struct.Struct("<I")
MAX_DEPTH = 100
MAX_TREE_BYTES = 1 << 30
"""The limit on a tree's JSON. Arrays and bytes do not count."""
_ARRAY_KINDS = "biufcSU"
_JSON_TYPES = frozenset({type(None), bool, float})
_MAX_INLINE_TEXT = 64
_DECODING_ERRORS = (ValueError, TypeError, LookupError, ArithmeticError, RecursionError)


def write_tree(path: str | os.PathLike[str], file_type: str, version: int, tree: Any) -> None:
    """Write `tree` to `path` atomically: after any failure, an earlier file of that name is still intact.

    A tree is made of None, numbers, strings, bytes, NumPy arrays and scalars, the containers of `builtins` and
    `collections`, named tuples, enums, dataclasses, `np.random.Generator`s and `Snapshot`s.
    Anything else raises `TypeError`.
    """
    encoder = _Encoder()
    text = json.dumps([file_type, version, encoder.encode(tree, 0)], separators=(",", ":")).encode()
    if len(text) > MAX_TREE_BYTES:
        raise ValueError(f"cannot write {path}: its tree takes {len(text)} bytes, the limit is {MAX_TREE_BYTES}")
    prefix = PREFIX.pack(MAGIC, len(text), sum(len(chunk) for chunk in encoder.chunks))
    chunks, checksum = [prefix, text, *encoder.chunks], 0
    for chunk in chunks:
        checksum = zlib.crc32(chunk, checksum)
    replace_files({Path(path): [*chunks, CHECKSUM.pack(checksum)]})


def read_tree(path: str | os.PathLike[str], file_type: str, version: int, *older_versions: int) -> Any:
    """Return the tree in `path`. Raises `ValueError` if it is corrupt, or has another `file_type` or `version`."""
    with Path(path).open("rb") as file:
        text_length, data_length = _verify_file(file, f"{path} is not a readable {file_type} file")
        file.seek(PREFIX.size)
        try:
            actual_type, actual_version, node = json.loads(file.read(text_length))
            if actual_type == file_type and actual_version in (version, *older_versions):
                return _Decoder(file, data_length).decode(node, 0)
        except _DECODING_ERRORS as error:
            raise ValueError(f"{path} is not a readable {file_type} file: it is malformed ({error!s:.100})") from None
    if actual_type != file_type:
        raise ValueError(f"{path} is a {actual_type!r:.40} file, not a {file_type} file")
    raise ValueError(f"{path} has format {actual_version!r:.40}, but this version of resim-envs reads format {version}")


def _verify_file(file: BufferedReader, message: str) -> tuple[int, int]:
    """Check the entire file before any of it is interpreted, and return the lengths of its two parts."""
    size = os.fstat(file.fileno()).st_size
    prefix = file.read(PREFIX.size)
    if not MAGIC.startswith(prefix[: len(MAGIC)]):
        raise ValueError(f"{message}: it was not written by resim-envs")
    if len(prefix) < PREFIX.size:
        raise ValueError(f"{message}: it is {'truncated' if prefix else 'empty'}")
    _, text_length, data_length = PREFIX.unpack(prefix)
    remaining_bytes = text_length + data_length
    if size != (expected := PREFIX.size + remaining_bytes + CHECKSUM.size):
        cause = "truncated" if size < expected else "damaged"
        raise ValueError(f"{message}: it is {cause} ({size} bytes instead of {expected})")
    if text_length > MAX_TREE_BYTES:
        raise ValueError(f"{message}: its tree takes {text_length} bytes, the limit is {MAX_TREE_BYTES}")
    checksum = zlib.crc32(prefix)
    while block := file.read(min(remaining_bytes, 1 << 20)):
        checksum, remaining_bytes = zlib.crc32(block, checksum), remaining_bytes - len(block)
    if file.read() != CHECKSUM.pack(checksum):
        raise ValueError(f"{message}: it is damaged (wrong checksum)")
    return text_length, data_length


def _increase_depth(depth: int) -> int:
    if depth >= MAX_DEPTH:
        raise ValueError(f"the data is nested more than {MAX_DEPTH} levels deep")
    return depth + 1


class _Encoder:
    """Turns a tree into JSON values, with a tagged list for all that JSON lacks, and a list of binary chunks."""

    def __init__(self) -> None:
        self.chunks: list[Any] = []
        # Snapshots of one episode share large constant parts, such as a MuJoCo model, as bytes.
        self._seen: dict[bytes, int] = {}
        self._shared: dict[Any, tuple[int, Any]] = {}

    def encode(self, value: Any, depth: int) -> Any:
        if (cls := type(value)) in _JSON_TYPES:
            return value
        if cls in SHARED_TYPES or (cls is str and len(value) > _MAX_INLINE_TEXT):
            return self._encode_shared(value, depth)
        if isinstance(value, enum.Enum):
            return self._encode_container(value, depth)
        if isinstance(value, np.generic):
            return ["scalar", *self._convert_array(np.asarray(value))]
        if isinstance(value, int) and value.bit_length() > 64:
            return ["int", hex(value)]
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, bytes):
            return self._encode_bytes(value)
        if isinstance(value, np.ndarray) and value.dtype != object:
            return ["array", *self._convert_array(value)]
        return self._encode_container(value, depth)

    def _encode_shared(self, value: Any, depth: int) -> Any:
        key = value if type(value) is str else id(value)
        if key in self._shared:
            return ["reference", self._shared[key][0]]
        node = value if type(value) is str else self._encode_container(value, depth)
        self._shared[key] = len(self._shared), value  # The reference keeps its id from being reused.
        return ["shared", node]

    def _encode_container(self, value: Any, depth: int) -> Any:
        tag, items = split_node(value)
        depth = _increase_depth(depth)
        return [tag, *[self.encode(item, depth) for item in items]]

    def _convert_array(self, array: NDArray[Any]) -> list[Any]:
        if array.dtype.kind not in _ARRAY_KINDS:
            raise TypeError(f"cannot store an array of dtype {array.dtype}; use numbers, booleans or strings")
        self.chunks.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        return [array.dtype.str, array.shape]

    def _encode_bytes(self, value: bytes) -> list[Any]:
        if value in self._seen:
            return ["again", self._seen[value]]
        self._seen[value] = len(self._seen)
        self.chunks.append(value)
        return ["bytes", len(value)]


class _Decoder:
    """The inverse of `_Encoder`. Every chunk is read once, so the tree cannot claim more memory than the file has."""

    def __init__(self, file: BufferedReader, length: int) -> None:
        self._file, self._remaining_bytes = file, length
        self._seen: list[bytes] = []
        self._shared: list[Any] = []

    def decode(self, node: Any, depth: int) -> Any:
        if isinstance(node, dict):
            raise ValueError("an untagged mapping")
        if not isinstance(node, list):
            return node
        match node:
            case ["array", str(dtype), list(shape)]:
                return self._convert_array(dtype, shape)
            case ["scalar", str(dtype), []]:
                return self._convert_array(dtype, [])[()]
            case ["int", str(digits)]:
                return int(digits, 16)
            case ["bytes", int(length)]:
                self._seen.append(self._file.read(self._claim_bytes(length)))
                return self._seen[-1]
            case ["again", int(index)]:
                return self._seen[index]
            case ["reference", int(index)]:
                return self._shared[index]
            case ["shared", inner]:
                value = self.decode(inner, _increase_depth(depth))
                if type(value) is not str and type(value) not in SHARED_TYPES:
                    raise ValueError(f"a {type(value).__name__} cannot be shared")
                self._shared.append(value)
                return value
        depth = _increase_depth(depth)
        return join_node(node[0], [self.decode(item, depth) for item in node[1:]])

    def _claim_bytes(self, length: int) -> int:
        if not 0 <= length <= self._remaining_bytes:
            raise ValueError(f"array length {length} is outside [0, {self._remaining_bytes}] bytes")
        self._remaining_bytes -= length
        return length

    def _convert_array(self, name: str, shape: list[Any]) -> NDArray[Any]:
        if name[1] not in _ARRAY_KINDS or not name[2:].isdecimal() or not (dtype := np.dtype(name)).itemsize:
            raise ValueError(f"an array of dtype {name}")
        if len(shape) > 32 or any(type(length) is not int or length < 0 for length in shape):
            raise ValueError("an array of an impossible shape")
        data = bytearray(self._claim_bytes(math.prod(shape) * dtype.itemsize))
        self._file.readinto(data)
        if dtype.kind == "U" and np.frombuffer(data, f"{dtype.str[0]}u4").max(initial=0) > 0x10FFFF:
            raise ValueError("text that is not Unicode")
        return np.frombuffer(data, dtype).reshape(shape)
