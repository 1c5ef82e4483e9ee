"""A sweep's directory: whether the results in it belong to a study, and the plan that lists the study's runs."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path

from resim_envs.study.definition import Study, build_name_prefix
from resim_envs.study.files import encode_record, read_record, write_files
from resim_envs.study.jobs import PLAN, Job, JobDirectory
from resim_envs.study.name_validation import require_known
from resim_envs.study.sweep.execution import validate_settings
from resim_envs.study.sweep.sources import SourceIndex

_SHIPPED_SOURCE = "(shipped)"


def validate_ownership(study: Study, output_directory: Path) -> None:
    """Raise `ValueError` if `output_directory` is a file, or the directory of another study."""
    if output_directory.exists() and not output_directory.is_dir():
        raise ValueError(f"--out {output_directory} is a file; give a directory")
    if not (output_directory / PLAN).exists():
        return
    plan = read_record(output_directory / PLAN)
    if plan.get("study") != study.path.stem:
        raise ValueError(f"{output_directory} contains the study {plan.get('study')!r}; choose another --out")
    source = str(plan.get("source", ""))
    # If the recorded file is gone, the study or its results were moved. The settings and the hashes then decide.
    other_path = (output_directory / source).resolve()
    if (source == _SHIPPED_SOURCE and not study.is_shipped) or (other_path.is_file() and other_path != study.path):
        owner = "the shipped study" if source == _SHIPPED_SOURCE else f"{other_path}, another study"
        raise ValueError(f"{output_directory} contains the results of {owner} of the same name; choose another --out")


def adopt_directory_names(study: Study, output_directory: Path) -> Study:
    """Return `study` with each job named after the directory that already contains a run of its settings and seed.

    A name follows from the levels, which can change while the flags stay: a flag moves into the grid, or the
    directory has format 1, in which text that looks like a number was a number.
    """
    parts = {}
    for part_name, part in study.parts.items():
        stored_names = {path.name for path in (output_directory / part_name).glob("[!.]*")}
        adoptable_names = {}
        for name in sorted(stored_names - {job.name for job in part.jobs}):
            if record := JobDirectory(output_directory / part_name / name).read_record():
                adoptable_names[json.dumps(record.settings, sort_keys=True), name.rpartition("seed-")[2]] = name
        jobs = []
        for job in part.jobs:
            if adoptable_names and job.name not in stored_names:
                identity = json.dumps(job.get_settings(study.program), sort_keys=True), str(job.seed)
                job = dataclasses.replace(job, name=adoptable_names.pop(identity, job.name))
            jobs.append(job)
        parts[part_name] = dataclasses.replace(part, jobs=jobs)
    return dataclasses.replace(study, parts=parts)


def find_job(jobs: Sequence[Job], key: str) -> Job:
    """Return the job that `--run KEY` names, by its key or by the one that a job line of format 1 has for it."""
    jobs_by_key = {job.key: job for job in jobs}
    if key not in jobs_by_key:
        jobs_by_key = {_build_format_1_key(job): job for job in reversed(jobs)} | jobs_by_key
    require_known(key, jobs_by_key, "run")
    return jobs_by_key[key]


def _build_format_1_key(job: Job) -> str:
    levels = dict(job.factors)
    for column, level in job.factors.items():
        with contextlib.suppress(ValueError):
            levels[column] = level.lower() if level in ("True", "False") else f"{float(level.replace(',', '.')):.15g}"
    return f"{job.part}/{build_name_prefix(levels)}seed-{job.seed}"


def validate_results(study: Study, jobs: Sequence[Job], output_directory: Path, allow_code_change: bool) -> None:
    """Raise `ValueError` if a job has results of other settings, or of other versions of the user's source files."""
    source_index = SourceIndex(study.program)
    for job in jobs:
        directory = JobDirectory(output_directory / job.key)
        validate_settings(study.program, job, directory)
        if not allow_code_change and (record := directory.read_record()):
            for name, digest in source_index.compute_hashes(job).items():
                if record.sources.get(name, digest) != digest:
                    raise ValueError(
                        f"{directory.path} was run with another version of {name}; restore that file, choose "
                        "another --out, or keep the old runs with --allow-code-change"
                    )


def write_plan(study: Study, output_directory: Path) -> None:
    """Write all that the report needs to know of `study`."""
    parts = {
        name: {
            "description": part.description,
            "report": part.scoring,
            "task_reports": part.task_scoring,
            "runs": [{"name": job.name, "factors": job.factors, "seed": job.seed} for job in part.jobs],
        }
        for name, part in study.parts.items()
    }
    source = _SHIPPED_SOURCE if study.is_shipped else os.path.relpath(study.path, output_directory)
    plan = {"study": study.path.stem, "source": source, "description": study.description, "analysis": study.analysis}
    write_files({output_directory / PLAN: encode_record(plan | {"parts": parts})})
