"""Which code produced a run: library versions, and hashes of the agent's file and the user's modules."""

import hashlib
import importlib.metadata
import importlib.util
import inspect
import os
import platform
import shlex
import sys
import sysconfig
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

DISTRIBUTIONS = {name: name for name in ("numpy", "torch", "gymnasium", "mujoco", "numba", "minigrid", "dm_control")}
DISTRIBUTIONS |= {"resim_envs": "resim-envs", "ale_py": "ale-py", "gymnasium_robotics": "gymnasium-robotics"}
_LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "scripts"))


@cache
def _get_package_directories() -> tuple[str, ...]:
    specs = filter(None, map(importlib.util.find_spec, ("resim_envs", "resim_agents")))
    return tuple(os.path.realpath(path) + os.sep for spec in specs for path in spec.submodule_search_locations or ())


def is_package_file(path: str) -> bool:
    """Return whether `path` belongs to this distribution, its agents included."""
    return os.path.realpath(path).startswith(_get_package_directories())


def is_user_file(path: str) -> bool:
    """Return whether `path` is source code outside this distribution, the standard library and installed packages."""
    is_library = path.startswith(_LIBRARY_DIRECTORIES) or f"-packages{os.sep}" in path
    return not is_library and (path.endswith(".py") and Path(path).is_file()) and not is_package_file(path)


def hash_file(path: str) -> str | None:
    """Return the SHA-256 of a file, or None for code without one, such as a notebook's."""
    return hashlib.sha256(Path(path).read_bytes()).hexdigest() if Path(path).is_file() else None


def get_caller_file() -> str:
    """Return the file of the nearest caller outside `resim_envs.runs`: the agent's."""
    frame: Any = inspect.currentframe()
    while frame.f_globals.get("__name__", "").startswith(f"{__package__}."):
        frame = frame.f_back
    return str(frame.f_code.co_filename)


def get_versions() -> dict[str, str]:
    """Return the versions of Python and of the imported libraries that can change a run's result."""
    versions = {"python": platform.python_version()}
    for module_name in DISTRIBUTIONS.keys() & sys.modules.keys():
        name, version = DISTRIBUTIONS[module_name], vars(sys.modules[module_name]).get("__version__")
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = str(version or importlib.metadata.version(name))
    return dict(sorted(versions.items()))


def describe_code(agent_path: str, previous: dict[str, Any]) -> dict[str, Any]:
    """Return the `provenance` of `config.json`. `previous` is that of the run that is being resumed, or empty."""
    paths = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in sys.modules.copy().items()}
    user_paths = {name: path for name, path in paths.items() if isinstance(path, str) and is_user_file(path)}
    hashes = {Path(path).stem if name.startswith("__") else name: hash_file(path) for name, path in user_paths.items()}
    code: dict[str, Any] = {"versions": get_versions(), "source_hashes": hashes, "agent_hash": hash_file(agent_path)}
    has_changed = previous.get("agent_hash", code["agent_hash"]) != code["agent_hash"] or any(
        code[key].get(name, value) != value
        for key in ("versions", "source_hashes")
        for name, value in previous.get(key, {}).items()
    )
    if has_changed:
        print("warning: source files or library versions have changed since this run was last saved", file=sys.stderr)
    code["agent_file"] = None if is_package_file(agent_path) else os.path.realpath(agent_path)
    return code | {"changed_on_resume": has_changed or bool(previous.get("changed_on_resume"))}


def require_same_agent(provenance: dict[str, Any], agent_path: str, flag: str, run_dir: object) -> None:
    """Raise `ValueError` if `agent_path` is shipped but the run is of an edited copy, which takes `flag`."""
    copy_path = provenance.get("agent_file")
    if copy_path and is_package_file(agent_path) and provenance.get("agent_hash") != hash_file(agent_path):
        command = shlex.join(["python", str(copy_path), flag, str(run_dir)])
        raise ValueError(f"an edited copy of the agent trained {run_dir}; use: {command}")
