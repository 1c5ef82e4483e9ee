"""A run's directory: its name, its lock, and its versioned JSON files."""

import errno
import itertools
import json
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from resim_envs.runs.flags import RunArgs
from resim_envs.state.atomic import replace_files

FORMAT = 2
CONFIG, PROGRESS, CHECKPOINT, FINISHED = "config.json", "progress.csv", "checkpoint.bin", "finished.json"
BLOCKS, LOCK, EVENTS = "checkpoint-blocks", ".lock", "events.out.tfevents."
MAX_JSON_BYTES = 1 << 20
LEASE_SECONDS = 30.0
FINISHED_MESSAGE = "The run in {} is finished. Extend it with a larger --total-timesteps or another target."
AGENTS = {name: f"resim_agents.{name}" for name in ("ppo_icm_resim", "sac_her_resim", "dqn_eep")}
"""The only modules that an agent's name in a file can import."""


class Config(NamedTuple):
    """The contents of `config.json`. A run of format 1 has an empty `provenance`."""

    agent: str
    args: dict[str, Any]
    format: int
    provenance: dict[str, Any]


def create_named_directory(*name_parts: object) -> Path:
    """Create `runs/{part}__...__{unix seconds}`, incrementing the seconds until the name is unused."""
    stem = "__".join(re.sub(r"[^\w.+-]", "-", str(part), flags=re.ASCII)[:100] for part in name_parts)
    seconds = int(time.time())
    while True:
        try:
            (path := Path("runs", f"{stem}__{seconds}")).mkdir(parents=True)
            return path
        except FileExistsError:
            seconds += 1


@contextmanager
def lock_directory(directory: Path, blocking: bool = False) -> Iterator[None]:
    """Lock an existing directory. Unless `blocking`, raises `BlockingIOError` if another process has locked it.

    On a file system without `flock` it is a lease that a thread renews, which outlasts a crash by `LEASE_SECONDS`.
    """
    import filelock

    try:
        try:
            lock: Any = filelock.FileLock(directory / LOCK, fallback_to_soft=False)
            lock.acquire(blocking=blocking)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            lock = filelock.SoftFileLease(directory / f"{LOCK}.lease", lease_duration=LEASE_SECONDS)
            lock.acquire(timeout=-1 if blocking else 1.5 * LEASE_SECONDS)
    except filelock.Timeout:
        raise BlockingIOError(f"another process is using {directory}; wait for it or stop it") from None
    try:
        yield
    finally:
        lock.release()


def list_run_files(run_dir: Path) -> list[Path]:
    """Return the files in `run_dir` that a run has written, without other writers' TensorBoard events."""
    named = [run_dir / name for name in (CONFIG, PROGRESS, CHECKPOINT, FINISHED)]
    events = [path for path in run_dir.glob(f"{EVENTS}*") if re.fullmatch(r"\d+\.\d{6}", path.name[len(EVENTS) :])]
    return [path for path in named if path.exists()] + events


def write_json(path: Path, **fields: Any) -> None:
    """Write `fields` and the format version atomically."""
    replace_files({path: [(json.dumps({"format": FORMAT} | fields, indent=2) + "\n").encode()]})


def read_json(path: Path) -> dict[str, Any]:
    """Return the fields of a file from `write_json`. Raises `ValueError` if it is damaged or of an unknown format."""
    if path.stat().st_size > MAX_JSON_BYTES:
        raise ValueError(f"{path} is damaged: it is larger than {MAX_JSON_BYTES} bytes")
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: it is not JSON ({error})") from None
    if not isinstance(fields, dict) or "format" not in fields:
        raise ValueError(f'{path} is damaged: it must contain an object with a "format"')
    if fields["format"] not in range(1, FORMAT + 1):
        raise ValueError(f"{path} has format {fields['format']!r:.40}, but this version reads formats 1 to {FORMAT}")
    return fields


def read_config(run_dir: Path, agent: str | None = None, cls: type[RunArgs] = RunArgs) -> Config:
    """Return a run's config, migrated by `cls`. Raises `OSError` or `ValueError` if it is damaged or not `agent`'s."""
    if not (path := run_dir / CONFIG).is_file():
        newest = max(run_dir.glob(f"*/{CONFIG}"), key=lambda inner: inner.stat().st_mtime, default=None)
        cause = f"it has no {CONFIG}" if run_dir.exists() else "it does not exist"
        hint = f"; the newest run inside it is {newest.parent}" if newest else ""
        raise FileNotFoundError(f"{run_dir} is not a run directory: {cause}{hint}")
    match read_json(path):
        case {"format": version, "agent": str(name), "args": dict(args), **rest} if (
            type(rest.get("provenance", {})) is dict
        ):
            if agent not in (None, name):
                raise ValueError(f"{run_dir} contains a run of the agent {name!r:.60}, not of {agent!r}")
            _reject_modules_inside(run_dir, args)
            args = cls.get_format_1_flags(args) | args if version == 1 else args
            return Config(name, args, version, rest.get("provenance", {}))
    raise ValueError(f'{path} is damaged: it must contain "agent" and "args"')


def is_finished(run_dir: Path, flags: dict[str, Any]) -> bool:
    """Return whether the run is finished, and `flags` have the same targets and no larger budget."""
    saved = read_config(run_dir).args
    has_same_targets = all(flags.get(name) == saved.get(name) for name in ("target_return", "target_success"))
    return has_same_targets and flags["total_timesteps"] <= saved["total_timesteps"] and (run_dir / FINISHED).exists()


def _reject_modules_inside(run_dir: Path, args: dict[str, Any]) -> None:
    """Flags such as `--env-id module:Task` import a module. One that came with the directory must not be executed."""
    for name, value in args.items():
        for module in re.findall(r"([\w.+-][\w .+-]{0,200}):", json.dumps(value, ensure_ascii=False)):
            parts = module.split(".")
            for root, depth in itertools.product([*sys.path, ""], range(len(parts))):
                path = Path(root, *parts[: depth + 1]).resolve()
                if path.is_relative_to(run_dir.resolve()) and any(path.parent.glob(f"{path.name}*")):
                    raise ValueError(f"{name} {value!r:.60} names code inside {run_dir}; if you trust it, move it out")
