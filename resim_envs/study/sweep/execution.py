"""Starting, resuming or skipping one job. Each function here takes over its process, so it needs one of its own."""

import contextlib
import importlib
import importlib.metadata
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from types import ModuleType

from resim_envs.runs import parse_args
from resim_envs.runs.provenance import DISTRIBUTIONS
from resim_envs.runs.run_directory import AGENTS, CONFIG, FINISHED
from resim_envs.study.files import encode_record, write_files
from resim_envs.study.jobs import Job, JobDirectory, Program
from resim_envs.study.sweep.sources import SourceIndex

SINGLE_THREAD_VARIABLES = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS", "NUMBA")}
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SIGKILL = 9  # which `signal` lacks on Windows


def validate_flags(program: Program, jobs: Sequence[Job]) -> None:
    """Raise `ValueError` for a flag or a value that the agent of one of `jobs` rejects."""
    validated: set[str] = set()
    for job in filter(lambda job: job.agent, jobs):
        # Parsing takes tens of milliseconds, so each value is tried in one job only.
        if not validated.issuperset(settings := {repr((job.agent, setting)) for setting in job.flags.items()}):
            validated |= settings
            try:
                agent = _import_agent(program, job)
                presets, get_task_defaults = (getattr(agent, name, None) for name in ("PRESETS", "get_task_defaults"))
                parse_args(agent.Args, presets, get_task_defaults, job.build_arguments())
            except Exception as error:
                raise ValueError(f"{job.agent} rejects the flags of {job.key}: {error}") from None


def validate_settings(program: Program, job: Job, directory: JobDirectory) -> None:
    """Raise `ValueError` if `directory` contains results of other settings than those of `job`."""
    if (record := directory.read_record()) is None:
        return
    stored, current = record.settings, job.get_settings(program)
    for name in sorted({*stored, *current}):
        if stored.get(name) != current.get(name):
            raise ValueError(
                f"{directory.path} was run with {name} = {stored.get(name, 'unset')}, but the study now has "
                f"{current.get(name, 'it unset')}; restore that, or choose another --out"
            )


def execute_job(program: Program, job: Job, directory: JobDirectory) -> None:
    """Run `job` to its end, and mark `directory` as done, or as failed after an error that no signal caused."""
    directory.append_log(f"== {time.ctime()}: {shlex.join(job.build_arguments())}")
    with directory.log.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    # W&B reads these, in the agents and in a user's script. A group is the seeds of one cell.
    os.environ["WANDB_NAME"] = f"{program.study_name}/{job.key}"
    os.environ.setdefault("WANDB_RUN_GROUP", os.environ["WANDB_NAME"].rpartition("seed-")[0].rstrip("_/")[-128:])
    with directory.lock():
        if directory.done.exists():
            return
        validate_settings(program, job, directory)
        directory.failed.unlink(missing_ok=True)
        try:
            (_run_agent if job.agent else _run_command)(program, job, directory)
        except KeyboardInterrupt:
            sys.exit("the run was interrupted")
        except BaseException:
            directory.failed.touch()
            raise
        directory.done.touch()


def _import_agent(program: Program, job: Job) -> ModuleType:
    # As for a script started there, so that `--algo module:Class` finds a module beside the study file.
    os.chdir(program.directory)
    sys.path.append(str(program.directory))
    return importlib.import_module(AGENTS[str(job.agent)])


def _get_versions(program: Program, job: Job) -> dict[str, str]:
    """Return the installed versions of the libraries, unless the job runs outside this Python environment."""
    versions = {}
    for name in DISTRIBUTIONS.values() if job.agent or program.command[0] == "python" else ():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _prepare_attempt(program: Program, job: Job, directory: JobDirectory, is_resumed: bool) -> None:
    """Record the settings and the code. A new attempt first moves the files of the previous one to `broken`."""
    if not is_resumed and directory.run.exists():
        previous_attempt = directory.run.with_name("broken")
        shutil.rmtree(previous_attempt, ignore_errors=True)
        directory.run.rename(previous_attempt)
    code = {"sources": SourceIndex(program).compute_hashes(job), "versions": _get_versions(program, job)}
    if record := directory.read_record():
        # A run that is resumed with other code belongs to neither version.
        for current, stored in ((code["sources"], record.sources), (code["versions"], record.versions)):
            for name in current.keys() & stored.keys():
                if not stored[name].endswith(current[name]):
                    stored[name] += f" then {current[name]}"
            current.update(stored)
    write_files({directory.record: encode_record(job.get_settings(program) | code)})


def _run_agent(program: Program, job: Job, directory: JobDirectory) -> None:
    is_resumed = (directory.run / CONFIG).exists() and directory.progress.exists()
    _prepare_attempt(program, job, directory, is_resumed)
    arguments = ["--resume"] if is_resumed else [*job.build_arguments(), "--run-dir"]
    try:
        _import_agent(program, job).main([*arguments, str(directory.run), "--quiet"])
    except SystemExit as stop:
        if stop.code in [128 + number for number in STOP_SIGNALS]:
            raise KeyboardInterrupt from None
        if stop.code:
            raise
    if not (directory.run / FINISHED).exists():
        raise KeyboardInterrupt


def _run_command(program: Program, job: Job, directory: JobDirectory) -> None:
    executable, *arguments = program.command
    arguments += [*job.build_arguments(), "--run-dir", str(directory.run)]
    resume_arguments = []
    if program.resume_flag and directory.progress.exists():
        resume_arguments = [program.resume_flag, str(directory.run)]
    _prepare_attempt(program, job, directory, is_resumed=bool(resume_arguments))
    directory.run.mkdir(exist_ok=True)

    # The lock must outlive the command, so a signal is forwarded, once, and raises nothing here.
    received_signals: list[int] = []
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, _: received_signals.append(number))
    command = [sys.executable if executable == "python" else executable, *arguments, *resume_arguments]
    try:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, cwd=program.directory)
    except OSError as error:
        sys.exit(f"cannot start {executable}: {error.strerror}")
    while process.poll() is None and not received_signals:
        time.sleep(0.02)
    process.terminate()
    status = process.wait()

    if status < 0:
        print(f"killed by signal {-status}", flush=True)
    if received_signals or status in (-signal.SIGINT, -signal.SIGTERM, -_SIGKILL):
        raise KeyboardInterrupt
    if status:
        sys.exit(abs(status))
    if not directory.progress.exists():
        sys.exit("the command exited without writing progress.csv into the directory given by --run-dir")
