"""`Run`: everything that a training loop writes, behind one object."""

import io
import shlex
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from resim_envs.runs import provenance, run_directory
from resim_envs.runs.checkpoint import Logs, explain_mismatch, read_checkpoint, write_checkpoint
from resim_envs.runs.flags import AgentArgs, RunArgs, require_same_run, to_config
from resim_envs.runs.progress import ProgressBar, ProgressLog
from resim_envs.runs.run_directory import CHECKPOINT, CONFIG, FINISHED, FORMAT, LOCK, PROGRESS
from resim_envs.runs.signals import StopRequest, catch_stop_signals
from resim_envs.runs.tracking import Tracker
from resim_envs.state.atomic import DRAFTS

POINT_FRACTION = 0.005  # a TensorBoard point averages the epochs in this fraction of the steps so far
MAX_CHECKPOINT_FRACTION = 0.04  # of the time
PLOT_GROWTH = 1.5  # the minimum ratio between the times of successive plots


class Run:
    """A context manager that owns a run's directory while an agent trains in it.

    Entering creates the directory, or with `args.resume` loads its checkpoint. It raises `OSError` or `ValueError`
    rather than change another run, a directory in use, or a damaged one. A resume changes no file until it logs or
    saves, and a new run that fails before its first epoch removes its files. After Ctrl-C or SIGTERM, leaving raises
    `SystemExit(128 + signal)`.
    """

    dir: Path
    """The run's directory."""
    checkpoint: Any = None
    """The tree that was saved last before this process resumed the run, or None."""
    global_step = 0
    """The `global_step` of the last epoch that was logged."""
    plots_due = False
    """Whether to draw plots after the epoch that was logged last: at intervals of `PLOT_SECONDS` or more."""
    PLOT_SECONDS = 2.0

    def __init__(self, args: RunArgs, agent: str) -> None:
        self.args, self._agent, self._flags = args, agent, to_config(args)
        self._agent_path, self._provenance = provenance.get_caller_file(), dict[str, Any]()
        self._stack, self._stop_request = ExitStack(), StopRequest()
        self._logs, self._checkpoint_format = Logs(0, 0.0, 0, {}, {}, None), FORMAT
        self._tracker: Tracker | None = None
        self._last_line: str | None = None
        self._is_disposable = self._is_finished = False
        self._checkpoint_duration = 0.0

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            cleanup.push(self._stack)
            self._stack.enter_context(catch_stop_signals(self._stop_request))
            self._open()
            cleanup.pop_all()
        return self

    def _open(self) -> None:
        if self.args.resume is None:
            self._create_directory()
        else:
            self._load_directory(Path(self.args.resume))
        self.global_step, self._point_step, self._sums = self._logs.step, self._logs.point_step, self._logs.sums
        self._progress = ProgressLog(self.dir / PROGRESS, self._logs.progress)
        self._save_time = time.monotonic()
        self._start_time = self._save_time - self._logs.seconds
        self._plot_seconds = self._logs.seconds + self.PLOT_SECONDS

    def _create_directory(self) -> None:
        args, env_id = self.args, self._flags["env_id"]
        is_new = args.run_dir is None or not Path(args.run_dir).exists()
        name_parts = env_id if isinstance(env_id, str) else "factory", args.exp_name or self._agent, args.seed
        self.dir = Path(args.run_dir) if args.run_dir else run_directory.create_named_directory(*name_parts)
        self.dir.mkdir(parents=True, exist_ok=True)

        @self._stack.push
        def remove_unused_files(error_type: object, *_: object) -> None:
            if error_type and self._is_disposable:
                with suppress(OSError):
                    for path in [*run_directory.list_run_files(self.dir), self.dir / LOCK]:
                        path.unlink(missing_ok=True)
                    if is_new:
                        self.dir.rmdir()

        self._stack.enter_context(run_directory.lock_directory(self.dir))
        if run_directory.list_run_files(self.dir):
            raise FileExistsError(f"{self.dir} already contains a run; --resume it, or give another --run-dir")
        self._is_disposable = True
        run_directory.write_json(self.dir / CONFIG, agent=self._agent, args=self._flags)

    def _load_directory(self, run_dir: Path) -> None:
        self.dir = run_dir
        if self.args.run_dir is not None and Path(self.args.run_dir).resolve() != run_dir.resolve():
            raise ValueError(f"a run resumes in its own directory; drop --run-dir, or resume a copy of {run_dir}")
        config = run_directory.read_config(run_dir, self._agent, type(self.args))
        provenance.require_same_agent(config.provenance, self._agent_path, "--resume", run_dir)
        require_same_run(self.args, config.args)
        self._stack.enter_context(run_directory.lock_directory(run_dir))
        self._provenance, self._is_finished = config.provenance, run_directory.is_finished(run_dir, self._flags)
        if (run_dir / CHECKPOINT).exists():
            self._checkpoint_format, self._logs, self.checkpoint = read_checkpoint(run_dir, config)
        elif (run_dir / FINISHED).exists() and not self._is_finished:
            raise FileNotFoundError(f"cannot extend the run in {run_dir}: it has no {CHECKPOINT}")

    @cached_property
    def _writer(self) -> Any:
        """The TensorBoard writer. Its first use truncates all logs to the checkpoint, and records the flags."""
        from resim_envs.runs.tensorboard_writer import TensorBoardWriter

        if self.args.track:
            self._tracker = Tracker(self.dir, self._flags)
            self._stack.push(self._tracker.close)
        code = self._provenance | provenance.describe_code(self._agent_path, self._provenance)
        for path in [*self.dir.glob(DRAFTS), self.dir / FINISHED]:
            path.unlink(missing_ok=True)
        run_directory.write_json(self.dir / CONFIG, agent=self._agent, args=self._flags, provenance=code)
        self._stack.enter_context(self._progress.open())
        writer = TensorBoardWriter(self.dir, self._logs.events, self._logs.step + bool(self._logs.step))
        self._stack.enter_context(writer.file)
        escapes = {ord(character): f"&#{ord(character)};" for character in "&<>|\\`*_[]\n"}
        rows = [f"|{name}|{str(value).translate(escapes)}|" for name, value in self._flags.items()]
        writer.write_text("hyperparameters", "\n".join(["|param|value|", "|-|-|", *rows]), self._logs.step)
        return writer

    @cached_property
    def _progress_bar(self) -> ProgressBar:
        progress_bar = ProgressBar(self._flags["total_timesteps"], self._logs.step)
        self._stack.enter_context(closing(progress_bar.bar))
        return progress_bar

    def __exit__(self, error_type: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            self._stack.__exit__(error_type, error, traceback)
        except OSError:
            if error is None:  # on a full disk closing fails as well, and would hide the first error
                raise
        if error is not None and "_writer" in vars(self) and (self.dir / CHECKPOINT).exists():
            resume = f"--resume {shlex.quote(str(self.dir))}"
            if isinstance(self.args, AgentArgs):
                resume += f", or with {resume} --reseed {(self.args.reseed or 0) + 1} if the error repeats"
            error.add_note(f"the last good checkpoint is in {self.dir}: continue with {resume}")
        if error is None and self._last_line is not None:
            print(self._last_line, flush=True)
        if self._stop_request.signal is not None and (error is None or isinstance(error, EOFError | ConnectionError)):
            if error is not None:
                notes = getattr(error, "__notes__", ())
                print(f"The signal also terminated a worker process ({error!r})", *notes, sep="; ", file=sys.stderr)
            raise SystemExit(128 + self._stop_request.signal)

    @property
    def seconds(self) -> float:
        """Seconds of training so far, summed over resumes."""
        return time.monotonic() - self._start_time

    @property
    def interrupted(self) -> bool:
        """Whether Ctrl-C or SIGTERM asked for a stop: leave the loop, `save` and `finish`."""
        return self._stop_request.signal is not None

    @property
    def checkpoint_due(self) -> bool:
        """Whether `args.checkpoint_seconds` have passed since the last `save`, and 25 times the time that it took."""
        seconds = self.args.checkpoint_seconds
        interval = max(seconds, self._checkpoint_duration / MAX_CHECKPOINT_FRACTION) if seconds else 0
        return self.args.save_model and time.monotonic() - self._save_time >= interval

    def restore(self, load: Callable[[Any], None]) -> None:
        """Call `load(checkpoint)` if there is one. Raises `ValueError` if `load` finds parts missing or misshapen."""
        if self.checkpoint is not None:
            with explain_mismatch(self.dir):
                load(self.checkpoint)

    def log_epoch(self, row: Mapping[str, float], scalars: Mapping[str, float]) -> None:
        """Append `row` to `progress.csv`, and send `scalars` (tag: number; NaN is skipped) to TensorBoard.

        `row` has the same columns every epoch: `epoch`, `global_step`, `primary_episodes`, `primary_return` and
        `primary_success` (NaN if no episode ended), and any other numbers. `seconds` and `charts/SPS` are added.
        """
        _, seconds = self._writer, self.seconds
        self._progress.append({**row, "seconds": round(seconds, 3)})
        self.global_step, self._is_disposable = int(row["global_step"]), False
        for tag, value in scalars.items():
            if value == value:
                total, count = self._sums.get(tag, (0.0, 0.0))
                self._sums[tag] = [total + float(value), count + 1]
        if self.global_step - self._point_step >= POINT_FRACTION * self.global_step:
            self._write_point()
        self.plots_due = seconds >= self._plot_seconds and not self.interrupted
        if self.plots_due:
            self._plot_seconds = max(seconds + self.PLOT_SECONDS, seconds * PLOT_GROWTH)
        if not self.args.quiet:
            self._progress_bar.update(row)

    def _write_point(self) -> None:
        means = {tag: total / count for tag, (total, count) in self._sums.items()}
        self._point_step, self._sums = self.global_step, {}
        if means:
            self.log_scalars({"charts/SPS": self.global_step / max(self.seconds, 1e-3)} | means)

    def _track(self, make_values: Callable[[Any], dict[str, Any]]) -> None:
        # The signal may have terminated W&B's service process too, and the checkpoint must not wait for it.
        if self._tracker is not None and not self.interrupted:
            self._tracker.log(make_values, self.global_step)

    def log_scalars(self, scalars: Mapping[str, float]) -> None:
        """Log metrics that are not measured every epoch, without averaging, at `global_step`."""
        self._writer.write_scalars(scalars, self.global_step)
        self._track(lambda wandb: dict(scalars))

    def log_image(self, tag: str, image: Any) -> None:
        """Log a Pillow image, or a uint8 array of shape (height, width) or (height, width, 3), at `global_step`."""
        from PIL import Image

        image = image if isinstance(image, Image.Image) else Image.fromarray(image)
        image.save(png := io.BytesIO(), "PNG", compress_level=3)
        self._writer.write_image(tag, png.getvalue(), image.size, self.global_step)
        self._track(lambda wandb: {tag: wandb.Image(image)})

    def log_animation(self, tag: str, frames: Sequence[Any], frame_rate: float) -> None:
        """Log Pillow images of one size as a looping GIF at `global_step`."""
        gif = io.BytesIO()
        frames[0].save(gif, "GIF", save_all=True, append_images=frames[1:], duration=max(20, 1000 / frame_rate), loop=0)
        self._writer.write_image(tag, gif.getvalue(), frames[0].size, self.global_step)
        self._track(lambda wandb: {tag: wandb.Video(io.BytesIO(gif.getvalue()), format="gif")})

    def log_text(self, tag: str, markdown: str) -> None:
        """Log a text to TensorBoard at `global_step`."""
        self._writer.write_text(tag, markdown, self.global_step)

    def save(self, tree: Any) -> None:
        """Replace the checkpoint atomically by `tree`. Call it after `log_epoch`: a resume retains what is logged now.

        A tree contains dicts, lists, tuples, numbers, strings, arrays, tensors, NumPy generators and snapshots. A
        tensor with a NaN or an infinity raises `FloatingPointError`. Does nothing with `--no-save-model`.
        """
        self._save(lambda: tree)

    def _save(self, get_tree: Callable[[], Any]) -> None:
        if self.args.save_model:
            start_time, events = time.monotonic(), self._writer.sync()
            identity = {name: value for name, value in self._flags.items() if name not in self.args.CHANGEABLE}
            logs = Logs(self.global_step, self.seconds, self._point_step, self._sums, events, self._progress.sync())
            write_checkpoint(self.dir, identity, logs, get_tree())
            self._save_time, self._is_disposable = time.monotonic(), False
            self._checkpoint_duration = self._save_time - start_time

    def finish(self, summary: str, **fields: Any) -> Any:
        """Write `finished.json` with any JSON `fields`, unless the run was interrupted. Leaving prints `summary`."""
        self._write_point()
        self._writer.sync()
        path, seconds = shlex.quote(str(self.dir)), round(self.seconds, 3)
        if self.interrupted:
            self._last_line = f"Interrupted: {summary}. Continue with --resume {path}"
            return
        fields |= {"global_step": self.global_step, "seconds": seconds}
        run_directory.write_json(self.dir / FINISHED, summary=summary, **fields)
        self._last_line = f"Finished in {seconds:.1f} s: {summary}. See `tensorboard --logdir {path}`"
        if self.args.save_model and isinstance(self.args, AgentArgs):
            is_shipped = provenance.is_package_file(self._agent_path)
            command = "resim eval" if is_shipped else f"python {shlex.quote(self._agent_path)} --evaluate"
            self._last_line += f" or `{command} {path} --video`"
