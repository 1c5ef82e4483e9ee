"""Listing the runs in a directory, with their factors: from a sweep's plan, or else from the runs' flags."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from resim_envs.runs.run_directory import CONFIG, FINISHED, PROGRESS, read_config
from resim_envs.study.factors import DEFAULT_FACTORS, DEFAULT_PART, TASK, UNSET, format_level, normalize_column_name
from resim_envs.study.files import read_record
from resim_envs.study.jobs import PLAN, JobDirectory

_LOGGING_FLAG_PREFIXES = (
    *("seed", "exp_name", "run_dir", "resume", "reseed", "quiet", "threads"),
    *("track", "wandb", "capture", "save", "checkpoint", "plot"),
)
"""Flags that differ between runs without changing what is learned."""
_FORMAT_1_DEFAULT_SCORING = {"threshold": 24, "floor": None, "score": "primary_return", "window": 100}
"""A plan of format 1 contains these values wherever the study set none."""


@dataclasses.dataclass
class RunEntry:
    """A run that may not have started. `job` is its directory in a sweep, and `scoring` its study's settings."""

    name: str
    part: str
    factors: dict[str, str]
    seed: str
    directory: Path
    job: JobDirectory | None
    scoring: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def is_finished(self) -> bool:
        """Whether the run has ended without an error. Nothing can tell that of a lone `progress.csv`."""
        if self.job is not None:
            return self.job.done.exists()
        return (self.directory / FINISHED).exists() or not (self.directory / CONFIG).exists()


@dataclasses.dataclass
class Listing:
    """The runs in a directory, and what its study says of them. `notes` are by part."""

    title: str
    entries: list[RunEntry]
    notes: dict[str, list[str]]
    description: str = ""
    analysis: dict[str, Any] = dataclasses.field(default_factory=dict)


def list_runs(root: Path, required_factors: Sequence[str]) -> Listing:
    """Return the runs that the sweep in `root` plans, or else those below it. Raises `ValueError` if there are none."""
    if not (root / PLAN).exists():
        return _find_runs(root, required_factors)
    plan = read_record(root / PLAN)
    with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
        if (listing := _list_planned_runs(root, plan)).entries:
            return listing
    raise ValueError(f"{root / PLAN} is damaged; delete it, and run `resim sweep` again to rewrite it")


def _list_planned_runs(root: Path, plan: Mapping[str, Any]) -> Listing:
    listing = Listing(str(plan["study"]), [], {}, str(plan["description"]), dict(plan.get("analysis", {})))
    for part_name, part in plan["parts"].items():
        listing.notes[part_name] = [str(part["description"])] if part["description"] else []
        defaults = _FORMAT_1_DEFAULT_SCORING.items() if plan["format"] == 1 else ()
        part_scoring = dict(item for item in part["report"].items() if item not in defaults)
        for run in part["runs"]:
            job = JobDirectory(root / part_name / run["name"])
            factors = {column: str(level) for column, level in run["factors"].items()}
            scoring = part_scoring | part.get("task_reports", {}).get(factors.get(TASK), {})
            listing.entries.append(RunEntry(run["name"], part_name, factors, str(run["seed"]), job.run, job, scoring))
    return listing


def _find_runs(root: Path, required_factors: Sequence[str]) -> Listing:
    parts: dict[str, list[RunEntry]] = {}
    for directory in sorted(Path(path) for path, _, file_names in os.walk(root) if PROGRESS in file_names):
        job = JobDirectory(directory.resolve().parent)
        is_in_sweep = job.record.exists()
        if is_in_sweep and directory.resolve() != job.run:
            continue  # An abandoned attempt.
        agent, flags = DEFAULT_PART, {"group": job.path.name.rpartition("seed-")[0] if is_in_sweep else job.path.name}
        with contextlib.suppress(ValueError, OSError):  # Loading the run reports a damaged file.
            agent, flags = read_config(directory)[:2]
        columns = {normalize_column_name(flag): value for flag, value in flags.items()}
        factors = {
            column: format_level(column, None if value == "" else value)
            for column, value in columns.items()
            if not column.startswith(_LOGGING_FLAG_PREFIXES)
        }
        name, seed = directory.relative_to(root).as_posix(), str(flags.get("seed", ""))
        entry = RunEntry(name, agent, factors, seed, directory, job if is_in_sweep else None)
        parts.setdefault(agent, []).append(entry)
    if not parts:
        raise ValueError(f"{root} contains no runs: there is no {PLAN} in it, and no {PROGRESS} below it")
    notes = {name: _reduce_factors(entries, required_factors) for name, entries in parts.items()}
    return Listing(root.resolve().name, [entry for entries in parts.values() for entry in entries], notes)


def _reduce_factors(entries: Sequence[RunEntry], required_factors: Sequence[str]) -> list[str]:
    """Keep the flags that tell `entries` apart, and return a note on those that follow from the task and the algo."""
    levels = pd.DataFrame([entry.factors for entry in entries]).fillna(UNSET)
    varying = list(levels.columns[levels.nunique() > 1])
    implied = []
    if keys := [name for name in (TASK, "algo") if name in varying]:
        level_counts = levels.groupby(keys).nunique().max()
        implied = [name for name in varying if level_counts.get(name) == 1 and name not in required_factors]
    factors = [name for name in dict.fromkeys([*DEFAULT_FACTORS, *varying, *required_factors]) if name not in implied]
    for entry in entries:
        entry.factors = {name: entry.factors[name] for name in factors if name in entry.factors}
    return [f"These flags differ only with the {' and '.join(keys)}: {', '.join(implied)}."] if implied else []
