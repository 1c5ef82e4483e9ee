"""The user's source files that a job depends on."""

import ast
import functools
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from resim_envs.study.jobs import Job, Program

SOURCE_SUFFIXES = (".py", ".sh", ".yaml", ".yml", ".toml", ".json", ".gin", ".xml", ".resim")
"""An argument that names a file with another suffix may name an output, which must not count as a change of code."""


def is_inside(name: str) -> bool:
    """Return whether the path or pattern `name` stays inside the directory that it is relative to."""
    return not Path(name).is_absolute() and ".." not in Path(name).parts


class SourceIndex:
    """Finds and hashes the source files of the jobs of `program`. Each file is read once."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._find_argument_files = functools.cache(self._resolve_argument)
        self._find_imports = functools.cache(_find_imports)
        self._hash_file = functools.cache(_hash_file)
        self._pattern_files = {path for pattern in program.files for path in _expand_pattern(program, pattern)}

    def find_files(self, job: Job) -> set[Path]:
        """Return what `job` names as a file or a module, what `files` matches, and the local modules they import."""
        arguments = [*(() if job.agent else self._program.command), *job.build_arguments()[:-2]]
        files = self._pattern_files.union(*map(self._find_argument_files, arguments))
        pending = list(files)
        while pending:
            imports = self._find_imports(pending.pop(), self._program.directory) - files
            files |= imports
            pending += imports
        return files

    def compute_hashes(self, job: Job) -> dict[str, str]:
        """Return the SHA-256 of each file of `find_files`, by its path relative to the study's directory."""
        return {
            Path(os.path.relpath(path, self._program.directory)).as_posix(): self._hash_file(path)
            for path in sorted(self.find_files(job))
        }

    def _resolve_argument(self, argument: str) -> set[Path]:
        directory, files = self._program.directory, set()
        if len(argument) > 200 or "\0" in argument:
            return set()
        for name in (item.rpartition("=")[2].partition(":")[0] for item in argument.split(",")):
            is_source = name.endswith(SOURCE_SUFFIXES) or (name,) == self._program.command[:1]
            if is_source and (directory / name).is_file():
                files.add(directory / name)
            files.update(_find_module_files(name, directory))
        return files


def _expand_pattern(program: Program, pattern: str) -> list[Path]:
    matches = list(program.directory.glob(pattern)) if is_inside(pattern) else []
    if not matches:
        raise ValueError(f"files: {pattern!r} matches nothing below {program.directory}")
    paths = (path for match in matches for path in (match, *match.rglob("*")))
    return [path for path in paths if path.is_file() and path.suffix != ".pyc"]


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _find_module_files(module_name: str, root: Path) -> Iterator[Path]:
    """Yield the files below `root` that importing `module_name` executes."""
    for name in module_name.split("."):
        if not name.isidentifier():
            return
        yield from filter(Path.is_file, (root / f"{name}.py", root / name / "__init__.py"))
        root /= name


def _find_imports(path: Path, directory: Path) -> set[Path]:
    """Return the modules that `path` imports from its own directory or from `directory`, without executing any."""
    try:
        tree = ast.parse(path.read_bytes() if path.suffix == ".py" else b"")
    except (SyntaxError, ValueError):
        return set()  # The run reports the error.
    files: set[Path] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, package = getattr(node, "level", 0), getattr(node, "module", None)
            roots = path.parents[level - 1 : level] if level else {path.parent, directory}
            module_names = [f"{package}.{alias.name}" if package else alias.name for alias in node.names]
            files.update(file for root in roots for name in module_names for file in _find_module_files(name, root))
    return files
