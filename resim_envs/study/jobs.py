"""One run of a study: what it starts, its command line and its directory."""

import dataclasses
import json
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from resim_envs.runs.run_directory import PROGRESS, lock_directory
from resim_envs.study.files import read_record

PLAN = "study.json"
"""The file in a sweep's directory that lists every run of the study, started or not."""


@dataclasses.dataclass(frozen=True)
class Program:
    """What the runs of a study share. They start in `directory`, and a job without an agent runs `command`.

    `files` are glob patterns, relative to `directory`, of what the runs read besides the files that they name.
    """

    study_name: str
    directory: Path
    command: tuple[str, ...] = ()
    resume_flag: str | None = None
    files: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Job:
    """A run that a study defines. `factors` are the levels that the report groups by; `flags` go to the program."""

    part: str
    name: str
    factors: Mapping[str, str]
    seed: int
    flags: Mapping[str, Any]
    agent: str | None

    @property
    def key(self) -> str:
        """The run's name in the study, which is also the path of its directory in the sweep's."""
        return f"{self.part}/{self.name}"

    def build_arguments(self) -> list[str]:
        """Return the flags and the seed as arguments. False gives `--no-FLAG`, a table JSON, a list several values."""
        arguments = []
        for flag, value in {**self.flags, "seed": self.seed}.items():
            if isinstance(value, bool):
                arguments.append(f"--{flag}" if value else f"--no-{flag}")
            else:
                arguments += [f"--{flag}", *map(_format_argument, value if isinstance(value, list) else [value])]
        return arguments

    def get_settings(self, program: Program) -> dict[str, Any]:
        """Return the program and the flags, as `job.json` stores them."""
        flags = {f"--{flag.replace('_', '-')}": value for flag, value in self.flags.items()}
        return {"program": self.agent or list(program.command), **flags}


def _format_argument(value: Any) -> str:
    if isinstance(value, float) and value.is_integer() and 1e4 <= value < 1e16:
        # TOML reads 5e5 as a float, which an integer flag would reject.
        return str(int(value))
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)


@dataclasses.dataclass(frozen=True)
class JobRecord:
    """The contents of `job.json`: `Job.get_settings`, a hash for each of the user's source files, library versions."""

    settings: dict[str, Any]
    sources: dict[str, str]
    versions: dict[str, str]


class JobDirectory:
    """The paths of a job: the program's `run` directory, its `log`, and the files that the sweep writes.

    The marker `done` means that the program finished, and `failed` that its last attempt ended with an error.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.run = path / "run"
        self.progress = self.run / PROGRESS
        self.log = path / "log.txt"
        self.record = path / "job.json"
        self.done = path / "done"
        self.failed = path / "failed"

    def lock(self) -> AbstractContextManager[None]:
        """Create and lock the directory. A requeued job or a second sweep waits here for the process that has it."""
        self.path.mkdir(parents=True, exist_ok=True)
        return lock_directory(self.path, blocking=True)

    def read_record(self) -> JobRecord | None:
        """Return what the job's results were made with, or None if it has no results."""
        if not (self.record.exists() and self.progress.exists()):
            return None
        fields = read_record(self.record)
        sources, versions = fields.pop("sources", {}), fields.pop("versions", {})
        if not (isinstance(sources, dict) and isinstance(versions, dict)):
            raise ValueError(f"{self.record} is damaged: sources and versions must be JSON objects")
        del fields["format"]
        return JobRecord(fields, sources, versions)

    def append_log(self, line: str) -> None:
        """Add `line` to the log."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with self.log.open("a", encoding="utf-8") as log:
                print(line, file=log)
        except OSError as error:
            raise OSError(f"cannot write {self.log}: {error.strerror}") from None

    def read_last_log_line(self) -> str:
        """Return the start of the last line of the log that contains text, or an empty string."""
        if not self.log.exists():
            return ""
        with self.log.open("rb") as log:
            log.seek(max(0, self.log.stat().st_size - 4096))
            lines = log.read().decode(errors="replace").splitlines()
        return next((line.strip(" \u2502")[:300] for line in reversed(lines) if any(map(str.isalnum, line))), "")
