"""`TrainingRun`: all that agents share, around their own training loop."""

import math
import os
import shlex
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
from gymnasium.vector import VectorEnv

from resim_envs.curriculum import PRIMARY
from resim_envs.runs import global_rngs, run_directory
from resim_envs.runs.checkpoint import explain_mismatch, require_serializable
from resim_envs.runs.episode_statistics import EpisodeLog, format_means
from resim_envs.runs.evaluation import EVALUATION_SEED, Evaluation, Policy
from resim_envs.runs.flags import AgentArgs
from resim_envs.runs.image_logging import CurriculumPictures, PositionLog
from resim_envs.runs.periodic_evaluation import PeriodicEvaluator
from resim_envs.runs.registered_state import get_state, is_restorable, set_state
from resim_envs.runs.run import Run
from resim_envs.runs.video import TrainingVideos
from resim_envs.state import SnapshotError, restore_state, save_state

Closeable = TypeVar("Closeable", bound=Any)
EpochCallback = Callable[[dict[str, float]], bool | None]
EVALUATION_GRACE_SECONDS = 5.0  # after a signal; a short evaluation finishes, so that the resumed run has the same rows
MIN_PLOTTED_EPOCHS, FORCED_PLOT_COUNT = 10, 5
LATEST_EPISODE_COUNT = 20
GLOBAL_RNGS = "global_rngs"


@dataclass
class _Counters:
    epoch: int = 0
    search_steps: int = 0
    replay_steps: int = 0
    eval_seconds: float = 0.0
    last_eval_seconds: float = 0.0
    reports_success: bool = False


class TrainingRun(Run):
    """A `Run` that also makes the task, seeds, logs episodes, evaluates, plots, saves and resumes.

    Entering seeds the global RNGs and sets torch's threads; leaving restores the caller's. `epoch_callback(metrics)`
    is called after each epoch, and stops the run by returning True. The loop ends when fewer than `min_epoch_steps`
    remain. `eval_step_cost` is the time of an evaluation step over that of a training step, at any action repeat.
    """

    args: AgentArgs
    PLOT_SECONDS = 10.0  # importing Matplotlib and drawing take about a second

    def __init__(
        self,
        args: AgentArgs,
        agent: str,
        epoch_callback: EpochCallback | None = None,
        min_epoch_steps: int = 1,
        eval_step_cost: float = 1.0,
    ) -> None:
        super().__init__(args, agent)
        if args.total_timesteps < min_epoch_steps:
            raise ValueError(f"--total-timesteps is {args.total_timesteps}, but an epoch takes {min_epoch_steps} steps")
        if args.reseed is not None and args.resume is None:
            raise ValueError("--reseed has no effect without --resume; give --seed instead")
        self.task, self.episodes = args.make_task(), EpisodeLog()
        self.restored_observations: dict[str, Any] = {}
        """The current observations of each registered vector environment that was restored from the checkpoint."""
        self._callback, self._min_epoch_steps, self._eval_step_cost = epoch_callback, min_epoch_steps, eval_step_cost
        self._counters, self._is_stopped, self._saved_epoch, self._plot_step = _Counters(), False, -1, 0
        self._registered: dict[str, Any] = {}
        self._image_logger: CurriculumPictures | None = None

    def _open(self) -> None:
        args = self.args
        self._configure_torch()
        self._stack.enter_context(global_rngs.isolate_global_rngs(args.seed))
        self._evaluator = PeriodicEvaluator(args, self.task, self._eval_step_cost, self._stack, self._should_abort)
        self.positions = PositionLog(self, self.task.observation_space, args.plot_coordinates)
        super()._open()
        self._provenance["success_criterion"] = self.task.success_criterion
        self._videos = TrainingVideos(self, partial(args.make_eval_env, "rgb_array"), return_tag="eval/video_return")
        seed_rng = np.random.default_rng([args.seed, self.global_step, 0 if args.reseed is None else 1 + args.reseed])
        self.env_seed = int(seed_rng.integers(EVALUATION_SEED - 10**8))
        """The seed for the first `reset` of the training environments."""
        self._reseed_rng = None if args.reseed is None else seed_rng
        self._run_state = {"counters": self._counters, "evaluator": self._evaluator.state}
        self._unrestored_parts: dict[str, Any] = {}  # of the checkpoint; `register_state` removes them
        self.restore(self._load_run_state)

    def _configure_torch(self) -> None:
        if (torch := sys.modules.get("torch")) is None:
            return
        if self.args.cuda and not torch.cuda.is_available():
            raise ValueError("--cuda was given, but torch sees no GPU; drop the flag, or install a CUDA build of torch")
        self.device = torch.device("cuda" if self.args.cuda else "cpu")
        self._stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(self.args.threads)
        np.empty(30_000_000, np.uint8)  # once it has freed a large block, glibc reuses memory instead of unmapping it
        if self.args.cuda:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.cuda.init()  # creates the generators that are seeded
            self._stack.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
            torch.use_deterministic_algorithms(self.args.torch_deterministic)

    def _load_run_state(self, tree: Any) -> None:
        if self._checkpoint_format == 1:
            tree = self.checkpoint = self.args.migrate_checkpoint(tree)
            tree["run"] = {"counters": {"epoch": (self._logs.progress or {})["rows"]}}
        self._unrestored_parts, run_state = tree, tree.pop("run")
        self._global_rng_states = run_state.pop(GLOBAL_RNGS, None)
        set_state(dict(self._run_state), run_state)
        self.episodes.reports_success = self._counters.reports_success
        if "recent_episodes" in tree:
            self.episodes.recent.load_state_dict(tree.pop("recent_episodes"))

    @property
    def epoch(self) -> int:
        """The number of completed epochs."""
        return self._counters.epoch

    @property
    def remaining_steps(self) -> int:
        """The steps that remain of `--total-timesteps`."""
        return self.args.total_timesteps - self.global_step

    @property
    def last_evaluation(self) -> Evaluation | None:
        """The result of the latest periodic evaluation."""
        return self._evaluator.last_evaluation if self._evaluator.state.step else None

    @property
    def should_stop(self) -> bool:
        """Whether the budget is spent, the targets are confirmed, or a signal or the callback has stopped the run."""
        is_done = self._is_finished or self._evaluator.is_solved or self.remaining_steps < self._min_epoch_steps
        if not is_done:
            _ = self._writer  # the setup has succeeded, and opening the logs must not fail after the first step
        return is_done or self._is_stopped or self.interrupted

    def close_on_exit(self, resource: Closeable) -> Closeable:
        """Call `resource.close()` when the run ends, also after an error, and return `resource`."""
        return self._stack.enter_context(closing(resource))

    def register_state(self, **parts: Any) -> None:
        """Add `parts` to every checkpoint, and on a resume restore them in place.

        A part has `state_dict` and `load_state_dict`, or is a vector environment after its first `reset`, a NumPy
        generator, an array, a tensor, or a dataclass or dict of those and of serializable values. In a later call,
        a part that the checkpoint lacks is unchanged. Raises at once if a part cannot be saved.
        """
        for name, part in parts.items():
            if name in ("run", "recent_episodes") or not is_restorable(part):
                raise TypeError(f"cannot register {name}: it is reserved, or is immutable and belongs in a dataclass")
            if isinstance(part, VectorEnv) and self.args.plots != "never":
                with suppress(TypeError):  # it contains no curriculum
                    self._image_logger = self._image_logger or CurriculumPictures(self, part)
        is_required = self.checkpoint is not None and not self._registered
        if restored_names := [name for name in parts if is_required or name in self._unrestored_parts]:
            with explain_mismatch(self.dir):
                for name in restored_names:
                    self._restore_part(name, parts[name], self._unrestored_parts.pop(name))
            if self._reseed_rng or self._global_rng_states is None:
                global_rngs.seed_global_rngs(self.env_seed)
            else:
                global_rngs.set_global_rng_states(self._global_rng_states)
        if self.args.save_model and not self._is_finished:
            new_names = [name for name in parts if name not in restored_names]
            require_serializable(self.dir, {name: self._save_part(name, parts[name]) for name in new_names})
        self._registered |= parts

    def _restore_part(self, name: str, part: Any, state: Any) -> None:
        if not isinstance(part, VectorEnv) or hasattr(part, "state_dict"):
            if set_state(part, state, self._reseed_rng) is not part:
                raise TypeError(f"{name} was saved with another shape")
        elif state is None:
            print(f"warning: the checkpoint has no snapshot of {name}, so its episodes start anew", file=sys.stderr)
        else:
            seed = self.env_seed if self._reseed_rng else None
            self.restored_observations[name] = restore_state(part, state, seed=seed)[0]

    def _save_part(self, name: str, part: Any) -> Any:
        if not isinstance(part, VectorEnv) or hasattr(part, "state_dict"):
            return get_state(part)
        try:
            with global_rngs.isolate_global_rngs(0):  # snapshots are verified by stepping scratch instances
                return save_state(part)
        except (SnapshotError, EOFError, OSError) as error:  # a signal may have killed the simulator's process
            if name not in self._registered or self.interrupted:
                print(f"warning: a resume will start new episodes, as {name} has no snapshot: {error}", file=sys.stderr)
            return None

    def _get_tree(self) -> dict[str, Any]:
        self._counters.reports_success, self._saved_epoch = self.episodes.reports_success, self.epoch
        run_state = get_state(self._run_state) | {GLOBAL_RNGS: global_rngs.get_global_rng_states()}
        parts = {name: self._save_part(name, part) for name, part in self._registered.items()}
        return self._unrestored_parts | parts | {"run": run_state, "recent_episodes": self.episodes.recent.state_dict()}

    def record_step(self, observations: Any, info: Mapping[str, Any]) -> None:
        """Log a step of a `ResimulationVectorEnv`: its `info`, and the `observations` that the policy sees next."""
        roles, done = info["role"], info.get("_resim_episode")
        if done is not None:
            episodes = np.array([info["resim_episode"][key] for key in ("return", "length", "success")])
            for role in dict.fromkeys(roles[done]):
                returns, lengths, successes = episodes[:, done & (roles == role)]
                self.episodes.add(returns, lengths, successes, role)
        self.positions.add(observations, None if done is None else done & (roles != PRIMARY), roles)

    def end_epoch(
        self,
        step_count: int,
        metrics: Mapping[str, float] | None = None,
        policy: Policy | None = None,
        columns: Mapping[str, float] | None = None,
        search_steps: int = 0,
        replay_steps: int = 0,
    ) -> None:
        """Count an epoch of `step_count + search_steps + replay_steps` steps, and do all that is due after it.

        `metrics` go to TensorBoard, and `columns` to `progress.csv`. Without `policy` nothing is evaluated or filmed.
        Raises `FloatingPointError` if a metric `losses/...loss` is not finite.
        """
        metrics, counters = {tag: float(value) for tag, value in (metrics or {}).items()}, self._counters
        for tag, value in metrics.items():
            if tag.startswith("losses/") and tag.endswith("loss") and not math.isfinite(value):
                raise FloatingPointError(f"{tag} is {value}; try a lower --learning-rate")
        epoch_steps = int(step_count + search_steps + replay_steps)
        counters.epoch, self.global_step = counters.epoch + 1, self.global_step + epoch_steps
        counters.search_steps += int(search_steps)
        counters.replay_steps += int(replay_steps)
        try:
            if policy is not None:
                training = self.episodes.recent.get_latest(LATEST_EPISODE_COUNT)
                self._time_evaluation(self._evaluator.evaluate_if_due, policy, self.global_step, epoch_steps, training)
        finally:  # the epoch is complete even if the task raises during evaluation
            row = self._log_results(metrics, columns or {})
            if self.checkpoint_due or self.interrupted:
                self._save(self._get_tree)
        self._log_media(policy, final=False)
        if self._callback is not None and self._callback(metrics | row | self._get_final_metrics()):
            self._is_stopped = True

    def _should_abort(self) -> bool:
        return time.monotonic() - self._stop_request.time > EVALUATION_GRACE_SECONDS

    def _time_evaluation(self, evaluate: Callable[..., Any], *arguments: Any) -> None:
        start_seconds, previous_results = self.seconds, self._evaluator.state.results
        evaluate(*arguments)
        self._counters.eval_seconds += self.seconds - start_seconds
        if self._evaluator.state.step == self.global_step:
            self._counters.last_eval_seconds = self.seconds
            self.episodes.reports_success |= not math.isnan(self._evaluator.last_evaluation.success_rate)
            metrics = self._get_eval_metrics()
            tags = {"eval/episodic_return": metrics["eval_return"], "eval/success": metrics["eval_success"]}
            if self._evaluator.state.results is not previous_results:
                self.log_scalars({tag: value for tag, value in tags.items() if not math.isnan(value)})

    def _get_eval_metrics(self) -> dict[str, float]:
        result = self._evaluator.last_evaluation
        count, success = len(result.returns), result.success_rate
        if count and self.episodes.reports_success and math.isnan(success):
            success = 0.0
        return {"eval_return": result.mean_return, "eval_success": success, "eval_episodes": count}

    def _get_final_metrics(self) -> dict[str, float]:
        is_solved, eval_step, counters = self._evaluator.is_solved, self._evaluator.state.step, self._counters
        metrics = {"epoch": self.epoch, "global_step": self.global_step, "seconds": self.seconds}
        metrics |= self._get_eval_metrics() | {"eval_step": eval_step, "eval_seconds": counters.eval_seconds}
        step, seconds = (eval_step, counters.last_eval_seconds) if is_solved else (math.nan, math.nan)
        return metrics | {"solved": is_solved, "solved_step": step, "solved_seconds": seconds}

    def _log_results(self, metrics: dict[str, float], columns: Mapping[str, float]) -> dict[str, float]:
        for role in self.episodes.batches:
            _, metrics[f"return/{role}"], _, metrics[f"success/{role}"] = self.episodes.summarize(role)
        count, mean_return, mean_length, success_rate = self.episodes.summarize()
        self.episodes.batches.clear()
        metrics |= {"charts/episodic_return": mean_return, "charts/episodic_length": mean_length}
        row: dict[str, float] = {"epoch": self.epoch, "global_step": self.global_step, "primary_episodes": count}
        row |= {"primary_return": mean_return, "primary_success": success_rate, **columns}
        row |= {"eval_return": math.nan, "eval_success": math.nan, "eval_episodes": 0}
        if self._evaluator.state.step == self.global_step:
            row |= self._get_eval_metrics()
        row |= {"search_steps": self._counters.search_steps, "replay_steps": self._counters.replay_steps}
        old_columns = self._progress.columns if "eval_return" not in self._progress.columns else []  # of format 1
        self.log_epoch({name: row.get(name, math.nan) for name in old_columns or row}, metrics)
        return row

    def _log_media(self, policy: Policy | None, final: bool) -> None:
        if self.interrupted:
            return
        if final:
            has_failed = not (self._evaluator.is_solved or self._get_eval_metrics()["eval_success"] >= 0.5)
            self.plots_due = self.seconds >= self.PLOT_SECONDS or (has_failed and self.epoch >= MIN_PLOTTED_EPOCHS)
        if self.args.plots == "always":
            self.plots_due |= (
                final or self.global_step - self._plot_step >= self.args.total_timesteps / FORCED_PLOT_COUNT
            )
        self.plots_due &= self.args.plots != "never" and self.global_step > self._plot_step
        if self._image_logger is not None:
            self._image_logger.update()
        if self.plots_due:
            self._plot_step = self.global_step
            self.positions.log_plot()
        if policy is not None:
            self._videos.record(policy, final)

    def finish(self, policy: Policy | None = None) -> dict[str, float]:  # type: ignore[override]
        """Write the last checkpoint, evaluate `policy`, and return the final metrics, which `finished.json` records."""
        if self._is_finished:
            self._last_line = run_directory.FINISHED_MESSAGE.format(self.dir)
            saved = run_directory.read_json(self.dir / run_directory.FINISHED).get("metrics", {})
            return self._get_final_metrics() | {name: value for name, value in saved.items() if value is not None}
        if self._saved_epoch != self.epoch:
            self._save(self._get_tree)
        if policy is not None and not self.interrupted:
            self._time_evaluation(self._evaluator.evaluate_final, policy, self.global_step)
        metrics = self._get_final_metrics()
        self._log_media(policy, final=True)
        summary = str(self.episodes.recent)
        if metrics["eval_episodes"] and metrics["eval_step"] == self.global_step:
            means = format_means(metrics["eval_return"], metrics["eval_success"])
            summary = f"{means} over {metrics['eval_episodes']} evaluation episodes"
        summary += f" after {self.global_step:,} transitions"
        if (self.args.target_return, self.args.target_success) != (None, None):
            summary += "; the target is confirmed" if metrics["solved"] else "; the target is not reached"
        if self._is_stopped and not self.interrupted:
            self._last_line = (
                f"Stopped by epoch_callback: {summary}. Continue with --resume {shlex.quote(str(self.dir))}"
            )
        else:
            super().finish(summary, metrics={key: value if value == value else None for key, value in metrics.items()})
        return metrics
