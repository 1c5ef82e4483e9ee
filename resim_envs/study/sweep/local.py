"""Running a study's jobs on this machine, each in a process of its own.

The jobs are forked from one launcher process, which imports the agents once. The fork server of `multiprocessing` does
not serve: it dies when a scheduler signals every process of a job, and its socket needs a short `TMPDIR`.
"""

import contextlib
import importlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Self

from resim_envs.runs.run_directory import AGENTS
from resim_envs.study.jobs import Job, JobDirectory, Program
from resim_envs.study.sweep.execution import SINGLE_THREAD_VARIABLES, STOP_SIGNALS, execute_job, validate_flags

_LAUNCHER_SCRIPT = f"""
import pickle, signal, sys
signal.signal(signal.SIGINT, signal.SIG_DFL)
sys.path[:] = pickle.load(sys.stdin.buffer)
from {__name__} import serve_requests
serve_requests()
"""
_CONTEXT: Any = multiprocessing.get_context("fork" if hasattr(os, "fork") else "spawn")


def get_default_worker_count(memory_gb: float) -> int:
    """Return the number of cores that this process may use, or fewer if runs of `memory_gb` would fill the memory."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not hasattr(os, "sysconf"):
        return core_count
    total_gb = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    return max(1, min(core_count, int(total_gb / memory_gb)))


class Launcher:
    """A context manager for the launcher process. Leaving it stops the running jobs and waits for their checkpoints."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._process: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._process is not None:
            self._process.terminate()
            self._process.communicate()

    def validate_flags(self, jobs: Sequence[Job]) -> None:
        """Raise `ValueError` for flags that an agent rejects, before hundreds of runs fail on them."""
        if any(job.agent for job in jobs):
            for message in self._request(_serve_validation, jobs):
                raise ValueError(message)

    def run_jobs(self, jobs: Sequence[Job], output_directory: Path, worker_count: int) -> Generator[Job, None, None]:
        """Run `jobs` in order, `worker_count` at a time, and yield each when it has exited, successfully or not."""
        return self._request(_serve_jobs, jobs, output_directory, worker_count)

    def _request(self, handler: Callable[..., Iterator[Any]], *arguments: Any) -> Generator[Any, None, None]:
        if self._process is None:
            # The libraries size their thread pools on import.
            environment = os.environ | SINGLE_THREAD_VARIABLES
            command = [sys.executable, "-P", "-c", _LAUNCHER_SCRIPT]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
            pickle.dump(sys.path, self._process.stdin)
        try:
            pickle.dump((handler, self._program, *arguments), self._process.stdin)
            self._process.stdin.flush()
            while (reply := pickle.load(self._process.stdout)) is not None:
                yield reply
        except (EOFError, BrokenPipeError):
            if -(status := self._process.wait()) in (0, *STOP_SIGNALS):
                raise KeyboardInterrupt from None
            raise OSError(f"the process that starts the runs exited with status {status}") from None


def serve_requests() -> None:
    """In the launcher: answer each request on stdin with its handler's replies and then None, on stdout."""
    with os.fdopen(os.dup(1), "wb") as replies, contextlib.suppress(EOFError, BrokenPipeError):
        os.dup2(2, 1)
        while True:
            handler, program, jobs, *arguments = pickle.load(sys.stdin.buffer)
            _preload_agents(jobs)
            with contextlib.closing(handler(program, jobs, *arguments)) as results:
                for result in results:
                    pickle.dump(result, replies)
                    replies.flush()
            pickle.dump(None, replies)
            replies.flush()


def _preload_agents(jobs: Sequence[Job]) -> None:
    # This only saves time. The runs that meet the same error report it.
    for agent in {job.agent for job in jobs if job.agent}:
        with contextlib.suppress(Exception):
            importlib.import_module(AGENTS[agent])
            importlib.import_module("resim_envs.study.sweep.preload")


def _serve_validation(program: Program, jobs: Sequence[Job]) -> Iterator[str]:
    # Validation imports the user's modules and builds environments, which the runs must not inherit.
    receiver, sender = _CONTEXT.Pipe(duplex=False)
    process = _CONTEXT.Process(target=_send_validation_error, args=(program, jobs, sender))
    process.start()
    sender.close()
    with receiver, contextlib.suppress(EOFError):
        yield receiver.recv()
    process.join()


def _send_validation_error(program: Program, jobs: Sequence[Job], sender: Connection) -> None:
    try:
        validate_flags(program, jobs)
    except ValueError as error:
        sender.send(str(error))


def _serve_jobs(program: Program, jobs: Sequence[Job], output_directory: Path, worker_count: int) -> Iterator[Job]:
    pending_jobs, launcher_pid, is_stopping = deque(jobs), os.getpid(), False
    running: dict[int, tuple[Any, Job]] = {}

    def request_stop(*_: object) -> None:
        nonlocal is_stopping
        if os.getpid() != launcher_pid:
            raise KeyboardInterrupt  # A job that has not installed its own handlers yet.
        is_stopping = True

    for number in STOP_SIGNALS:
        signal.signal(number, request_stop)
    try:
        while (pending_jobs or running) and not is_stopping:
            while pending_jobs and len(running) < worker_count:
                job = pending_jobs.popleft()
                process = _CONTEXT.Process(
                    target=execute_job, args=(program, job, JobDirectory(output_directory / job.key))
                )
                process.start()
                running[process.sentinel] = process, job
            # A process that a job leaves behind keeps its sentinel open, so the exit status decides.
            wait(list(running), timeout=0.1)
            for sentinel, (process, job) in list(running.items()):
                if process.exitcode is not None and not is_stopping:
                    del running[sentinel]
                    if process.exitcode < 0:
                        JobDirectory(output_directory / job.key).append_log(f"killed by signal {-process.exitcode}")
                    process.close()
                    yield job
    finally:
        for process, _ in running.values():
            process.terminate()
        for process, _ in running.values():
            process.join()
    if is_stopping:
        sys.exit()
