"""Running a study's jobs on a Ray cluster. Directories are sent with the tasks, so the nodes need no shared disk."""

import dataclasses
import logging
import os
import pickle
import socket
import subprocess
import sys
import tempfile
from collections.abc import Generator, Iterable, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from resim_envs.runs.run_directory import LOCK
from resim_envs.study.definition import Study
from resim_envs.study.jobs import Job, JobDirectory, Program
from resim_envs.study.sweep.execution import SINGLE_THREAD_VARIABLES, execute_job
from resim_envs.study.sweep.sources import SourceIndex, is_inside

MAX_SENT_MB = 100
MAX_RETRIES = 5
"""How often a run is started again after its worker or node died."""

FileContents = dict[str, bytes]

_WORKER_SCRIPT = (
    f"import pickle, sys; from {execute_job.__module__} import execute_job; execute_job(*pickle.load(sys.stdin.buffer))"
)
_ADDRESS_ADVICE = "HOST:6379 and auto work on a node of the cluster; from any other machine, use ray://HOST:10001"


def run_on_cluster(
    study: Study, jobs: Sequence[Job], output_directory: Path, address: str, worker_count: int | None, gpus: float
) -> Generator[Job, None, None]:
    """Run `jobs` in order, at most `worker_count` at a time, and yield each when it is in `output_directory`.

    A run reserves one core, `study.memory_gb` and `gpus` GPUs. Closing the generator cancels the running jobs.
    """
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise ValueError("--ray needs Ray: pip install 'resim-envs[ray]'") from None
    sources = _pack_sources(study.program, jobs)
    _validate_address(address)
    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (ray.exceptions.RayError, RuntimeError, OSError) as error:
        raise ValueError(f"cannot join the Ray cluster at {address}: {error}; {_ADDRESS_ADVICE}") from None
    try:
        memory_bytes = int(study.memory_gb * 2**30)
        node_resources = [node["Resources"] for node in ray.nodes()]
        if not any(node.get("memory", 0) >= memory_bytes and node.get("GPU", 0) >= gpus for node in node_resources):
            print(f"waiting for a node with memory_gb = {study.memory_gb:g} and --gpus {gpus:g}", file=sys.stderr)
        task = ray.remote(num_cpus=1, num_gpus=gpus, memory=memory_bytes, max_retries=MAX_RETRIES)(_run_on_node)
        sources_reference = ray.put(sources)
        pending_jobs = list(reversed(jobs))
        running: dict[ray.ObjectRef, Job] = {}
        while pending_jobs or running:
            # Twice the cores keeps the nodes busy and shows demand to an autoscaler, yet keeps the seed-by-seed order.
            limit = worker_count or max(2, 2 * int(ray.cluster_resources().get("CPU", 0)))
            while pending_jobs and len(running) < limit:
                job = pending_jobs.pop()
                previous_files = _pack_directory(output_directory / job.key)
                running[task.remote(study.program, job, sources_reference, previous_files)] = job
            for result in ray.wait(list(running), timeout=10)[0]:
                job = running.pop(result)
                directory = JobDirectory(output_directory / job.key)
                try:
                    _replace_directory(directory, ray.get(result))
                except ray.exceptions.RayError as error:
                    directory.append_log(f"Ray could not run this job: {error}")
                yield job
    finally:
        ray.shutdown()


def _validate_address(address: str) -> None:
    """Raise `ValueError` if nothing listens at `address`. Ray itself would retry for many minutes."""
    if address == "auto":
        return
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        if not (url.hostname and url.port):
            raise ValueError("it has no port")
        socket.create_connection((url.hostname, url.port), timeout=10).close()
    except (OSError, ValueError) as error:
        raise ValueError(f"no Ray cluster at {address}: {error}; {_ADDRESS_ADVICE}") from None


def _pack_sources(program: Program, jobs: Sequence[Job]) -> FileContents:
    """Return the source files of `jobs` and the files that the command names, if inside the study's directory."""
    paths = {program.directory / argument for argument in program.command if len(argument) < 255}
    paths = paths.union(*map(SourceIndex(program).find_files, jobs))
    files = [path for path in paths if path.is_file() and path.is_relative_to(program.directory)]
    files = [path for path in files if is_inside(str(path.relative_to(program.directory)))]
    if sum(path.stat().st_size for path in files) > MAX_SENT_MB * 2**20:
        raise ValueError(f"the study's files exceed {MAX_SENT_MB} MB; install large data on the nodes instead")
    return _pack_files(program.directory, files)


def _pack_files(root: Path, paths: Iterable[Path]) -> FileContents:
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths if path.is_file()}


def _pack_directory(root: Path) -> FileContents:
    return _pack_files(root, (path for path in root.rglob("*") if not path.name.startswith(LOCK)))


def _unpack_files(files: FileContents, root: Path, mode: int = 0o644) -> None:
    root.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
        (root / name).chmod(mode)


def _run_on_node(program: Program, job: Job, sources: FileContents, previous_files: FileContents) -> FileContents:
    """Run `job` in a temporary directory, from where `previous_files` left it, and return its files."""
    with tempfile.TemporaryDirectory(prefix="resim-") as temporary_directory:
        program = dataclasses.replace(program, directory=Path(temporary_directory, "study"))
        directory = JobDirectory(Path(temporary_directory, "job"))
        _unpack_files(sources, program.directory, mode=0o755)
        _unpack_files(previous_files, directory.path)
        process = subprocess.run(
            [sys.executable, "-c", _WORKER_SCRIPT],
            input=pickle.dumps((program, job, directory)),
            capture_output=True,
            env=os.environ | SINGLE_THREAD_VARIABLES,
        )
        if process.stderr or process.returncode < 0:
            directory.append_log(process.stderr.decode(errors="replace") or f"killed by signal {-process.returncode}")
        return _pack_directory(directory.path)


def _replace_directory(directory: JobDirectory, files: FileContents) -> None:
    """Replace the contents of `directory` by `files`, so that a sweep killed meanwhile leaves no mix of the two."""
    with directory.lock(), tempfile.TemporaryDirectory(prefix=".incoming-", dir=directory.path.parent) as staging:
        if not directory.done.exists():
            _unpack_files(files, Path(staging, "new"))
            directory.path.rename(Path(staging, "old"))
            Path(staging, "new").rename(directory.path)
