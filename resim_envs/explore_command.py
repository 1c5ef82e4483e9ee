"""`resim explore`: the search alone. Is there a reward to find, and how?"""

from __future__ import annotations

import dataclasses
import math
import shlex
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from tqdm import tqdm

from resim_envs.coverage_plot import find_grid, plot_coverage
from resim_envs.runs import record_video
from resim_envs.runs.checkpoint import explain_mismatch
from resim_envs.runs.command_line import parse_flags
from resim_envs.runs.flags import MAX_SEED, format_flag, from_config, validate_range
from resim_envs.runs.global_rngs import get_global_rng_states, isolate_global_rngs, set_global_rng_states
from resim_envs.runs.run import MAX_CHECKPOINT_FRACTION
from resim_envs.runs.run_directory import CHECKPOINT, CONFIG, lock_directory, read_config, write_json
from resim_envs.runs.signals import StopRequest, catch_stop_signals
from resim_envs.search import Coverage, Search, choose_action_repeat
from resim_envs.search.schedule import MAX_FINDINGS
from resim_envs.search.search import DEFAULT_MAX_BYTES
from resim_envs.state import Restorable, restore_state
from resim_envs.state.atomic import replace_files
from resim_envs.state.storage import read_tree, write_tree
from resim_envs.state.trajectory import Trajectory
from resim_envs.tasks import Task
from resim_envs.tasks.importing import import_object

COMMAND = "explore"
RESULT, PLOT, VIDEO = "result.json", "coverage.png", "best.mp4"
TRAJECTORY_FILES = [f"trajectory-{rank:02d}.resim" for rank in range(MAX_FINDINGS)]
CHECKPOINT_TYPE = ("search checkpoint", 1)
CHECKPOINT_SECONDS = 60.0
STEPS_PER_UPDATE = 32  # of the vector environment
MAX_LISTED_FEATURES = 6
CHANGEABLE_FLAGS = (
    "total_timesteps",
    "trajectories",
    "target_return",
    "max_gigabytes",
    "vectorization_mode",
    "video",
    "quiet",
)
LIMITS = {
    "seed": (0, MAX_SEED),
    "action_repeat": (1, 4096),
    "total_timesteps": (1, 10**12),
    "trajectories": (1, MAX_FINDINGS),
    "num_envs": (1, 1024),
    "max_gigabytes": (0.001, 10**6),
}


@dataclass
class Args:
    """Search a task for a success, or else for the highest return, by restoring snapshots. Nothing is learned."""

    env_id: str | None = None
    """the task: a registered id, module:Id, or a factory as module:function"""
    out: str | None = None
    """the directory for the trajectories, the coverage plot and the video"""
    resume: str | None = None
    """continue the search in this directory, with its flags; a larger --total-timesteps extends it"""
    env_kwargs: str = "{}"
    """the task's keyword arguments, as JSON"""
    wrappers: tuple[str, ...] = ()
    """its wrappers, each as module:name, innermost first"""
    ends_on_success: bool = False
    """whether a terminated episode is a success, as in MountainCar"""
    action_repeat: int | None = None
    """simulator steps for which each action is repeated; by default as for train --algo explore"""
    cell_fn: str | None = None
    """your own function from an observation to its cell, as module:function"""
    seed: int = 1
    """seed of every random number generator"""
    total_timesteps: int = 500_000
    """the maximum number of simulator steps"""
    trajectories: int = 1
    """stop after this many successes, each from another reset"""
    target_return: float | None = None
    """stop once a trajectory has this return"""
    num_envs: int = 8
    """the number of sub-environments"""
    vectorization_mode: Literal["sync", "async"] | None = None
    """async gives each sub-environment a worker process, which pays off for steps of a millisecond or more"""
    max_gigabytes: float = DEFAULT_MAX_BYTES / 2**30
    """the memory for stored states; beyond it the most explored ones are dropped"""
    video: bool = True
    """film the best trajectory, if the task renders"""
    quiet: bool = False
    """show no progress bar"""


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status: 0 whether or not it finds a reward."""
    args, stop_request = _parse_args(sys.argv[1:] if argv is None else argv), StopRequest()
    directory = Path(args.resume or args.out or "")
    if not args.resume:
        _require_unused(directory)
    with ExitStack() as stack:
        stack.enter_context(catch_stop_signals(stop_request))
        stack.enter_context(isolate_global_rngs(args.seed))
        job = _Job(args, stack)
        directory.mkdir(parents=True, exist_ok=True)
        stack.enter_context(lock_directory(directory))
        job.open_directory(directory)
        job.run_search(directory, stop_request)
        trajectories, is_interrupted = job.search.get_best_trajectories(), stop_request.signal is not None
        print(_write_results(job, trajectories, directory, is_interrupted), flush=True)
        if trajectories and args.video and not is_interrupted:
            print(_write_video(job.task, trajectories[0], directory / VIDEO))
    return 0 if stop_request.signal is None else 128 + stop_request.signal


def _parse_args(argv: Sequence[str]) -> Args:
    args = parse_flags(Args, argv)
    if args.resume:
        directory = Path(args.resume)
        if args.out and Path(args.out).resolve() != directory.resolve():
            raise ValueError(f"a search resumes in its own directory; drop --out, or resume a copy of {directory}")
        saved = from_config(Args, read_config(directory, COMMAND).args, directory / CONFIG)  # type: ignore[arg-type]
        args = parse_flags(partial(Args, **saved), argv)
        for name, value in saved.items():
            if name not in CHANGEABLE_FLAGS and getattr(args, name) != value:
                raise ValueError(
                    f"cannot resume with {format_flag(name)} {getattr(args, name)}: the search has {value}; "
                    "drop the flag or start a new search"
                )
    elif not (args.env_id and args.out):
        raise ValueError("give --env-id ID and --out DIRECTORY, or --resume DIRECTORY")
    for name, (low, high) in LIMITS.items():
        validate_range(format_flag(name), getattr(args, name), low, high)
    if args.target_return is not None and not math.isfinite(args.target_return):
        raise ValueError(f"--target-return is {args.target_return}; give a finite number")
    return args


def _require_unused(directory: Path) -> None:
    for name in (CONFIG, CHECKPOINT, RESULT, PLOT, VIDEO, *TRAJECTORY_FILES):
        if (directory / name).exists():
            advice = f"continue with --resume {shlex.quote(str(directory))}, or " if name == CONFIG else ""
            raise FileExistsError(f"{directory / name} exists; {advice}give another --out")


class _Job:
    """The task, its search, and the counters that a checkpoint contains besides."""

    def __init__(self, args: Args, stack: ExitStack) -> None:
        self.args, self._probe_steps, self._success_count = args, 0, 0
        cell_fn = import_object(args.cell_fn) if args.cell_fn else None
        task = Task.from_args(vars(args) | {"action_repeat": 1})
        if args.action_repeat is None:
            args.action_repeat, self._probe_steps = choose_action_repeat(task, seed=args.seed)
        self.task = task = dataclasses.replace(task, action_repeat=args.action_repeat)
        envs = task.make_vector_env(args.num_envs, vectorization_mode=args.vectorization_mode)
        self.search = Search(
            stack.enter_context(closing(envs)),
            seed=args.seed,
            success_criterion=task.success_criterion,
            cell_fn=cell_fn,
            max_episode_steps=task.max_episode_steps,
            action_repeat=task.action_repeat,
            max_bytes=int(args.max_gigabytes * 2**30),
        )
        if self.step_count > args.total_timesteps:
            raise ValueError(
                f"--total-timesteps is {args.total_timesteps}, but probing the task takes {self.step_count}"
            )

    @property
    def step_count(self) -> int:
        return self._probe_steps + self.search.step_count

    @property
    def first_finding_step(self) -> int | None:
        return self.search.first_finding_step and self._probe_steps + self.search.first_finding_step

    def open_directory(self, directory: Path) -> None:
        """Load the checkpoint of a resumed search, and record the flags."""
        if not self.args.resume:
            _require_unused(directory)  # again, under the lock
        elif (directory / CHECKPOINT).exists():
            state = read_tree(directory / CHECKPOINT, *CHECKPOINT_TYPE)
            with explain_mismatch(directory):
                self.search.load_state_dict(state["search"])
                self._probe_steps, self._success_count = state["counters"]
                set_global_rng_states(state["global_rngs"])
        flags = {name: value for name, value in vars(self.args).items() if name not in ("out", "resume")}
        write_json(directory / CONFIG, agent=COMMAND, args=flags)

    def run_search(self, directory: Path, stop_request: StopRequest) -> None:
        """Search until the flags or a signal say to stop, with periodic checkpoints and a last one."""
        args, search, batch_steps = self.args, self.search, self.args.num_envs * self.task.action_repeat
        options: dict[str, Any] = {"unit": " steps", "unit_scale": True, "disable": args.quiet}
        options["mininterval"] = 0.2 if sys.stderr.isatty() else 10.0
        checkpoint_time, first_step = time.monotonic() + CHECKPOINT_SECONDS, self.step_count
        with tqdm(total=args.total_timesteps, initial=self.step_count, **options) as bar:
            while stop_request.signal is None and not self._is_finished(batch_steps):
                results = search.run(min(STEPS_PER_UPDATE * batch_steps, args.total_timesteps - self.step_count))
                self._success_count += sum(result.trajectory.success == 1 for result in results)
                best = "no reward yet" if search.best_return is None else f"best return {search.best_return:.4g}"
                bar.set_postfix_str(f"{search.state_count:,} states, {best}", refresh=False)
                bar.update(self.step_count - bar.n)
                if (start_time := time.monotonic()) >= checkpoint_time:
                    self._save_checkpoint(directory)
                    interval = max(CHECKPOINT_SECONDS, (time.monotonic() - start_time) / MAX_CHECKPOINT_FRACTION)
                    checkpoint_time = time.monotonic() + interval
        if self.step_count > first_step:
            self._save_checkpoint(directory)

    def _is_finished(self, batch_steps: int) -> bool:
        args, best_return = self.args, self.search.best_return
        has_return = args.target_return is not None and best_return is not None and best_return >= args.target_return
        # Without a success criterion, a better goal than so many searches have ended at is unlikely.
        has_goals = self._success_count >= args.trajectories or self.search.goal_count >= MAX_FINDINGS
        has_successes = args.target_return is None and has_goals
        return has_return or has_successes or self.step_count + batch_steps > args.total_timesteps

    def _save_checkpoint(self, directory: Path) -> None:
        state = {"search": self.search.state_dict(), "counters": (self._probe_steps, self._success_count)}
        write_tree(
            directory / CHECKPOINT, *CHECKPOINT_TYPE, state | {"global_rngs": (*get_global_rng_states()[:2], [])}
        )


def _write_results(job: _Job, trajectories: list[Trajectory], directory: Path, is_interrupted: bool) -> str:
    """Write the trajectories, `result.json` and the plot, and return the text that describes them."""
    search, task = job.search, job.task
    for rank, name in enumerate(TRAJECTORY_FILES):
        if rank < len(trajectories):
            trajectories[rank].save(directory / name)
        else:
            (directory / name).unlink(missing_ok=True)
    entries = [
        {
            "file": name,
            "return": each.episode_return,
            "length": len(each),
            "success": None if math.isnan(each.success) else bool(each.success),
        }
        for name, each in zip(TRAJECTORY_FILES, trajectories, strict=False)
    ]
    counts = {
        "steps": job.step_count,
        "replay_steps": search.replayed_steps,
        "first_reward_step": job.first_finding_step,
    }
    counts |= {"states": search.state_count, "resets": search.layout_count, "action_repeat": task.action_repeat}
    write_json(directory / RESULT, **counts, cells=search.cell_type, trajectories=entries)
    coverage, title = search.get_coverage(), f"{task.env_id}: {job.step_count:,} steps of search"
    replace_files({directory / PLOT: [plot_coverage(coverage, task.observation_space, title)]})
    lines = _describe_best(job, trajectories, directory) if trajectories else _describe_failure(job, coverage)
    lines.append(f"Coverage: {directory / PLOT}")
    if is_interrupted or not trajectories:
        budget = "" if is_interrupted else f" --total-timesteps {4 * job.args.total_timesteps}"
        lines.append(f"To search on: resim explore --resume {shlex.quote(str(directory))}{budget}")
    else:
        lines.append(f"To learn a policy: {_format_train_command(job, directory)}")
    return "\n".join(lines)


def _describe_best(job: _Job, trajectories: list[Trajectory], directory: Path) -> list[str]:
    best, time_limit = trajectories[0], job.task.max_episode_steps
    if job.first_finding_step is None:
        lines = [f"Found no success and no unusual reward in {job.step_count:,} steps."]
    else:
        outcome = "success" if best.success == 1 else "reward"
        lines = [f"Found the first {outcome} after {job.first_finding_step:,} of {job.step_count:,} steps."]
    repeat = f" of {best.action_repeat} steps each" if best.action_repeat > 1 else ""
    overtime = f", where the time limit allows {time_limit:,}" if time_limit and len(best) > time_limit else ""
    lines.append(
        f"The best trajectory has a return of {best.episode_return:.6g} in {len(best):,} actions{repeat}{overtime}."
    )
    others = f" to {TRAJECTORY_FILES[len(trajectories) - 1]}" if len(trajectories) > 1 else ""
    return [*lines, f"Trajectories: {directory / TRAJECTORY_FILES[0]}{others}"]


def _describe_failure(job: _Job, coverage: Coverage) -> list[str]:
    search, is_constant = job.search, coverage.lows == coverage.highs
    lines = [
        f"Found no {'success' if search.seeks_success else 'reward'} in {job.step_count:,} steps. The search saved "
        f"{search.state_count:,} states from {search.layout_count:,} reset(s), with {search.cell_type} as cells."
    ]
    if not find_grid(job.task.observation_space):
        for index in np.flatnonzero(~is_constant)[:MAX_LISTED_FEATURES]:
            lines.append(
                f"  {coverage.names[index]} ranged from {coverage.lows[index]:.4g} to {coverage.highs[index]:.4g}"
            )
        for index in np.flatnonzero(is_constant)[:MAX_LISTED_FEATURES]:
            lines.append(f"  {coverage.names[index]} was always {coverage.lows[index]:.4g}")
    advice = ["If the plot still shows new regions late in the search, search on."]
    if search.exhausted_count:
        advice = [
            f"It ran out of new cells {search.exhausted_count:,} time(s). If progress (a key, a lever) does not show "
            "in the observation, add it with --wrappers."
        ]
    advice.append("If you know which part of the observation matters, return it from a --cell-fn module:function.")
    if not search.seeks_success:
        advice.append('If the task has a goal, set info["is_success"] there, or pass --ends-on-success.')
    if job.task.action_repeat > 1:
        advice.append(
            f"Each action was repeated {job.task.action_repeat} times; for finer control pass --action-repeat 1."
        )
    return [*lines, "What to try:", *(f"  {sentence}" for sentence in advice)]


def _format_train_command(job: _Job, directory: Path) -> str:
    args = job.args
    algo = ["explore"] if job.search.layouts_vary else ["backward", "--demos", str(directory)]
    words = ["resim", "train", "--algo", *algo, "--env-id", str(args.env_id)]
    words += ["--env-kwargs", args.env_kwargs] * (args.env_kwargs != Args.env_kwargs)
    words += ["--wrappers", *args.wrappers] * bool(args.wrappers) + ["--ends-on-success"] * args.ends_on_success
    return shlex.join(words)


def _write_video(task: Task, trajectory: Trajectory, path: Path) -> str:
    with task.make_env() as env:
        if "rgb_array" not in env.metadata.get("render_modes", ()):
            return 'No video: the task has no render mode "rgb_array".'
    try:
        actions = iter(trajectory.actions)
        record_video(lambda _: next(actions)[None], lambda: _Playback(task.make_env("rgb_array"), trajectory), path)
    except (OSError, TypeError, ValueError) as error:
        return f"No video: {error}"
    return f"Video: {path}"


class _Playback(gym.Wrapper[Any, Any, Any, Any]):
    """An episode that begins in a trajectory's first state, and lasts as long as it, even past the time limit."""

    def __init__(self, env: gym.Env[Any, Any], trajectory: Trajectory) -> None:
        super().__init__(Restorable(env))
        self._snapshots = dict(zip(trajectory.snapshot_steps.tolist(), trajectory.snapshots, strict=True))
        self._length, self._step = len(trajectory), 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.env.reset(seed=seed, options=options)
        return restore_state(self.env, self._snapshots[0])

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if truncated and self._step in self._snapshots:  # the search gave this state its full time limit again
            restore_state(self.env, self._snapshots[self._step])
            observation, reward, terminated, truncated, info = self.env.step(action)
        self._step += 1
        return observation, reward, terminated, truncated or self._step == self._length, info
