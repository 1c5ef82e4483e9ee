"""A run's checkpoint: the agent's state, the flags that it belongs to, and the lengths of the logs.

Large arrays are split into blocks that are named by their hash, so a checkpoint writes only the blocks that changed.
"""

import hashlib
import math
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from resim_envs.runs.flags import AgentArgs, Args, format_flag, from_config, has_object
from resim_envs.runs.provenance import get_caller_file, require_same_agent
from resim_envs.runs.run_directory import BLOCKS, CHECKPOINT, CONFIG, FORMAT, Config, read_config
from resim_envs.state.atomic import DRAFTS, replace_files
from resim_envs.state.storage import read_tree, write_tree

FILE_TYPE = ("checkpoint", 1)  # the container's type and version; the tree has a format of its own
TENSOR_KEY, BLOCKS_KEY = "__tensor__", "__blocks__"
BLOCK_BYTES = 1 << 23


class Logs(NamedTuple):
    """The state of a run's logs. `sums` are each tag's sum and count since TensorBoard's point at `point_step`."""

    step: int
    seconds: float
    point_step: int
    sums: dict[str, list[float]]
    events: dict[str, int]
    progress: dict[str, Any] | None


class SavedRun(NamedTuple):
    """A run on disk: the agent's name, its flags, and the tree that it saved last."""

    agent: str
    args: dict[str, Any]
    checkpoint: Any


def load_run(run_dir: str | os.PathLike[str], agent: str | None = None) -> SavedRun:
    """Read a run, also one that is still training, without running code from it. Tensors are loaded on the CPU.

    Raises `OSError` or `ValueError` if it has no checkpoint, is damaged, or is not `agent`'s.
    """
    config = read_config(Path(run_dir), agent)
    return SavedRun(config.agent, config.args, read_checkpoint(Path(run_dir), config)[2])


def load_args(cls: type[Args], run_dir: str | os.PathLike[str], agent: str | None = None, **overrides: Any) -> Args:
    """Return a run's flags, for the CPU. Objects that made its task must be given again in `overrides`."""
    saved = read_config(Path(run_dir), agent, cls).args
    for name in {"env_id", "env_kwargs", "wrappers"} - overrides.keys():
        if has_object(saved.get(name)):
            raise ValueError(f"{run_dir} was trained with a Python object in {name}; pass it again as {name}=...")
    return cls(**from_config(cls, saved | {"cuda": False}, Path(run_dir, CONFIG)) | overrides)


def load_checkpoint(
    cls: type[Args], run_dir: str | os.PathLike[str], agent: str, exclude: Collection[str] = (), **overrides: Any
) -> tuple[Args, dict[str, Any]]:
    """Return `load_args` and the state of each name given to `register_state`, both migrated to the current format.

    The states in `exclude` are not read. Raises `ValueError` if a shipped agent calls it on a run of an edited copy.
    """
    config = read_config(Path(run_dir), agent)
    require_same_agent(config.provenance, get_caller_file(), "--evaluate", run_dir)
    args = load_args(cls, run_dir, agent, **overrides)
    version, _, state = read_checkpoint(Path(run_dir), config, exclude)
    with explain_mismatch(Path(run_dir)):
        return args, args.migrate_checkpoint(state) if version == 1 and isinstance(args, AgentArgs) else state


def write_checkpoint(run_dir: Path, identity: dict[str, Any], logs: Logs, state: Any) -> None:
    """Replace the checkpoint atomically. `identity` are the flags that a resume cannot change."""
    unused_paths = set((run_dir / BLOCKS).glob("*"))

    def write_blocks(array: Any, key: str) -> list[str]:
        (run_dir / BLOCKS).mkdir(exist_ok=True)
        names = []
        for position, block in _split_into_blocks(np.ascontiguousarray(array), key):
            names.append(_hash_block(position, block))
            if (path := run_dir / BLOCKS / names[-1]) not in unused_paths:
                replace_files({path: [block]})
            unused_paths.discard(path)
        return names

    tree = {
        "format": FORMAT,
        "identity": identity,
        "logs": logs._asdict(),
        "state": _encode(state, "state", write_blocks),
    }
    write_tree(run_dir / CHECKPOINT, *FILE_TYPE, tree)
    for path in unused_paths:
        path.unlink()


def require_serializable(run_dir: Path, state: Any) -> None:
    """Raise the error that `write_checkpoint` would raise for `state`, without changing the checkpoint."""
    write_tree(path := run_dir / DRAFTS.replace("*", "trial"), *FILE_TYPE, _encode(state, "state", lambda *_: []))
    path.unlink()


def read_checkpoint(run_dir: Path, config: Config, exclude: Collection[str] = ()) -> tuple[int, Logs, Any]:
    """Return the checkpoint's format, logs and state. Raises `ValueError` if it is damaged or not `config`'s."""
    if not (path := run_dir / CHECKPOINT).exists():
        raise FileNotFoundError(f"{run_dir} has no {CHECKPOINT}: the run has not saved yet, or has --no-save-model")
    match tree := read_tree(path, *FILE_TYPE):
        case {"identity": dict(identity), "logs": dict(logs), "state": state} if _are_valid_logs(logs):
            for name, value in identity.items():
                if repr(actual := config.args.get(name, "nothing")) != repr(value):
                    raise ValueError(
                        f"{path} was saved with {format_flag(str(name)):.60} {value!s:.60}, but {CONFIG} says "
                        f"{actual!s:.60}; undo the edit, or restore this run's own files"
                    )
            if (version := tree.get("format", 1)) != 1 and exclude:
                state = {name: part for name, part in state.items() if name not in exclude}
            with suppress(TypeError, ValueError, LookupError, AttributeError):
                return version, Logs(**logs), _decode(state, "state", run_dir / BLOCKS)
    raise ValueError(f"{path} is not a readable checkpoint: parts of it, or of {BLOCKS}/, are missing or damaged")


@contextmanager
def explain_mismatch(run_dir: Path) -> Iterator[None]:
    """Turn the errors of loading a checkpoint with missing or misshapen parts into a `ValueError` that names it."""
    try:
        yield
    except (LookupError, AttributeError, TypeError, RuntimeError) as error:
        message = f"{run_dir / CHECKPOINT} does not match this agent ({error!r:.200}); did other code write it?"
        raise ValueError(message) from error


def _are_valid_logs(logs: dict[str, Any]) -> bool:
    match [logs.get(name) for name in Logs._fields]:
        case [int(), float(), int(), dict(sums), dict(events), {"columns": list(), "rows": int(), "last_step": int()}]:
            return all(type(length) is int and length >= 0 for length in events.values()) and all(
                type(pair) is list and list(map(type, pair)) == [float, float] and pair[1] > 0 for pair in sums.values()
            )
    return False


def _split_into_blocks(array: Any, key: str) -> list[tuple[str, Any]]:
    """Return the position and a view of each block of an array's bytes."""
    data = array.reshape(-1).view(np.uint8)
    return [(f"{key}:{start}", data[start : start + BLOCK_BYTES]) for start in range(0, len(data), BLOCK_BYTES)]


def _hash_block(position: str, block: Any) -> str:
    """Hash the position too, so that no block is used twice and a small file cannot expand into a large array."""
    digest = hashlib.sha256(position.encode())
    digest.update(block)
    return digest.hexdigest()


def _encode(node: Any, key: str, write_blocks: Callable[[Any, str], list[str]]) -> Any:
    """Replace a tree's tensors and large arrays by what `write_tree` stores. `key` is the path to `node`."""
    if isinstance(node, dict):
        return {name: _encode(item, f"{key}/{name}", write_blocks) for name, item in node.items()}
    if isinstance(node, list | tuple):
        items = [_encode(item, f"{key}/{index}", write_blocks) for index, item in enumerate(node)]
        return items if isinstance(node, list) else tuple(items)
    if hasattr(node, "detach"):
        if not node.isfinite().all():
            raise FloatingPointError(f"{key} contains a NaN or an infinity, so the checkpoint was not saved")
        if is_bfloat16 := str(node.dtype) == "torch.bfloat16":  # NumPy lacks it, and float32 represents it exactly
            node = node.float()
        return {TENSOR_KEY: _encode(node.numpy(force=True), key, write_blocks), "bfloat16": is_bfloat16}
    if isinstance(node, np.ndarray) and node.nbytes > BLOCK_BYTES and node.dtype.kind in "biuf":
        return {BLOCKS_KEY: write_blocks(node, key), "dtype": node.dtype.str, "shape": node.shape}
    return node


def _decode(node: Any, key: str, block_directory: Path) -> Any:
    if isinstance(node, list | tuple):
        return type(node)(_decode(item, f"{key}/{index}", block_directory) for index, item in enumerate(node))
    if not isinstance(node, dict):
        return node
    if TENSOR_KEY in node:
        import torch

        # The copy has torch's alignment, on which the rounding of its kernels can depend.
        tensor = torch.from_numpy(_decode(node[TENSOR_KEY], key, block_directory)).clone()
        return tensor.bfloat16() if node.get("bfloat16") else tensor
    if BLOCKS_KEY in node:
        return _read_blocks(node[BLOCKS_KEY], node["shape"], np.dtype(node["dtype"]), key, block_directory)
    return {name: _decode(item, f"{key}/{name}", block_directory) for name, item in node.items()}


def _read_blocks(names: list[str], shape: tuple[int, ...], dtype: np.dtype, key: str, directory: Path) -> Any:
    sizes = {path.name: path.stat().st_size for path in directory.glob("*") if path.name in names}
    if dtype.kind not in "biuf" or sum(sizes.values()) != math.prod(shape) * dtype.itemsize:
        raise ValueError("the blocks do not match the array")
    array = np.empty(shape, dtype)
    for (position, block), name in zip(_split_into_blocks(array, key), names, strict=True):
        with (directory / Path(name).name).open("rb") as file:
            file.readinto(block)
        if _hash_block(position, block) != name:
            raise ValueError("a block has the wrong hash")
    return array
