"""The command line of `resim sweep`."""

import argparse
import contextlib
import shlex
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tqdm import tqdm

from resim_envs.study.command_line import CommandParser, parse_count
from resim_envs.study.definition import Study, list_shipped_studies, load_study
from resim_envs.study.jobs import Job, JobDirectory
from resim_envs.study.sweep import plan
from resim_envs.study.sweep.cluster import run_on_cluster
from resim_envs.study.sweep.local import Launcher, get_default_worker_count


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. Returns 0 if every run finished, 1 if some failed, 2 for bad input and 130 if interrupted."""
    parser = CommandParser(prog="resim sweep", description="Run a study. Finished runs are skipped, others resumed.")
    add = parser.add_argument
    add("study", help=f"a TOML file, or a shipped study: {', '.join(list_shipped_studies())}")
    add("--out", type=Path, metavar="DIR", help="the sweep's directory (default: runs/STUDY)")
    add("--only", action="append", metavar="PART", help="run only this part of the study; may be repeated")
    add("--run", metavar="NAME", help="run only this run, as the commands of --dry-run do")
    add("--workers", type=parse_count, metavar="N", help="runs at a time, one thread each (default: all cores)")
    add("--dry-run", action="store_true", help="print one shell command for each run, and run nothing")
    add("--allow-code-change", action="store_true", help="keep runs of other versions of your source files")
    add("--ray", metavar="ADDRESS", help="run on Ray: ray://HOST:PORT, or on one of its nodes HOST:PORT or auto")
    add("--gpus", type=float, default=0.0, metavar="N", help="with --ray: GPUs to reserve for each run, such as 0.5")
    with _interrupt_on_sigterm():
        return parser.run_command(_run_sweep, argv)


@contextlib.contextmanager
def _interrupt_on_sigterm() -> Iterator[None]:
    """Treat the first SIGTERM as Ctrl-C. Later ones must not end the wait for the runs' checkpoints."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise KeyboardInterrupt

    previous_handler = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _run_sweep(args: argparse.Namespace) -> int:
    if args.gpus and not (args.ray and 0 < args.gpus < 1e3):
        raise ValueError(f"--gpus {args.gpus:g} must be a positive number, and needs --ray")
    study = load_study(args.study)
    output_directory = (args.out or Path("runs", study.path.stem)).resolve()
    plan.validate_ownership(study, output_directory)
    study = plan.adopt_directory_names(study, output_directory)
    jobs = study.list_jobs(args.only)
    if args.run is not None:
        jobs = [plan.find_job(jobs, args.run)]
    plan.validate_results(study, jobs, output_directory, args.allow_code_change)
    pending_jobs = [job for job in jobs if not JobDirectory(output_directory / job.key).done.exists()]
    skipped_count, failed_jobs = len(jobs) - len(pending_jobs), []

    with Launcher(study.program) as launcher:
        launcher.validate_flags(pending_jobs)
        if args.dry_run:
            print("\n".join(_format_job_line(study, job, output_directory, args.allow_code_change) for job in jobs))
            return 0
        plan.write_plan(study, output_directory)
        start_time = time.monotonic()
        if pending_jobs:
            if args.ray:
                done_jobs = run_on_cluster(study, pending_jobs, output_directory, args.ray, args.workers, args.gpus)
            else:
                worker_count = args.workers or get_default_worker_count(study.memory_gb)
                done_jobs = launcher.run_jobs(pending_jobs, output_directory, worker_count)
            with contextlib.closing(done_jobs):
                failed_jobs = _track_progress(done_jobs, output_directory, skipped_count, len(jobs))

    for job in failed_jobs:
        directory = JobDirectory(output_directory / job.key)
        print(f"failed: {job.key}: {directory.read_last_log_line()}\n  log: {directory.log}", file=sys.stderr)
    print(
        f"{len(jobs) - len(failed_jobs)} of {len(jobs)} runs finished ({skipped_count} of them earlier), "
        f"{len(failed_jobs)} failed, in {time.monotonic() - start_time:.0f} s. "
        f"Next: resim report {shlex.quote(str(output_directory))}"
    )
    return 1 if failed_jobs else 0


def _format_job_line(study: Study, job: Job, output_directory: Path, allow_code_change: bool) -> str:
    name = study.path.stem if study.is_shipped else str(study.path)
    options = ["--out", str(output_directory), *["--allow-code-change"] * allow_code_change, "--run", job.key]
    return shlex.join([sys.executable, "-m", "resim_envs.study.sweep", name, *options])


def _track_progress(done_jobs: Iterable[Job], output_directory: Path, skipped_count: int, total: int) -> list[Job]:
    """Show a progress bar (in a log file: a line for each run), and return the jobs that did not finish."""
    failed_jobs = []
    with tqdm(total=total, initial=skipped_count, unit="run", smoothing=0, disable=None) as bar:
        for number, job in enumerate(done_jobs, skipped_count + 1):
            is_done = JobDirectory(output_directory / job.key).done.exists()
            if not is_done:
                failed_jobs.append(job)
            if bar.disable or not is_done:
                bar.write(f"[{number}/{total}] {'finished' if is_done else 'FAILED'} {job.key}", file=sys.stderr)
            bar.update()
    return failed_jobs
