"""Videos of a policy: MP4 files, and small animations for TensorBoard."""

import errno
import os
import tempfile
import textwrap
import warnings
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from resim_envs.runs.evaluation import EVALUATION_SEED, Policy, make_batch, run_episodes
from resim_envs.runs.image_logging import EvenSample
from resim_envs.runs.run import Run
from resim_envs.state.atomic import replace_files
from resim_envs.tasks.known_tasks import get_facts

MAX_VIDEO_STEPS, VIDEOS_PER_RUN, PREVIEW_PIXELS, PREVIEW_FRAMES = 5000, 5, 240, 150


class Episode(NamedTuple):
    """An episode's return and length, and its success as 1 or 0, or NaN if the task reports none."""

    episode_return: float
    length: int
    success: float


def record_video(
    policy: Policy,
    make_env: Callable[[], gym.Env],
    path: str | os.PathLike[str],
    seeds: Iterable[int] = (EVALUATION_SEED,),
    on_frame: Callable[[Any, float], None] | None = None,
) -> list[Episode]:
    """Write an MP4 of one episode for each seed, truncated at 5,000 steps, and return their results.

    `make_env()` must render `rgb_array`s. `on_frame` receives each frame and the frame rate. The file is written
    atomically. Raises `OSError` if the environment cannot render on this machine.
    """
    import imageio.v2

    with closing(make_batch(lambda: _RenderEachState(make_env()), 1)) as envs, tempfile.TemporaryDirectory() as scratch:
        env: Any = envs.envs[0].env  # type: ignore[attr-defined]
        if env.render_mode != "rgb_array":
            raise ValueError(f"cannot record an environment whose render_mode is {env.render_mode!r}; use 'rgb_array'")
        # FFmpeg's write errors pass silently, so it writes outside the run's directory.
        encoded_path, frame_rate = Path(scratch, "video.mp4"), float(env.metadata.get("render_fps") or 30)
        options: Any = {"macro_block_size": 2, "ffmpeg_log_level": "error", "output_params": ["-preset", "veryfast"]}
        with imageio.v2.get_writer(encoded_path, fps=frame_rate, **options) as writer:

            def write_frame(frame: Any) -> None:
                writer.append_data(frame[: len(frame) // 2 * 2, : frame.shape[1] // 2 * 2])  # H.264 needs even sizes
                if on_frame is not None:
                    on_frame(frame, frame_rate)

            env.write_frame = write_frame
            result = run_episodes(policy, envs, list(seeds), get_facts(env).success_criterion, MAX_VIDEO_STEPS)
        video = encoded_path.read_bytes() if encoded_path.exists() else b""
    if b"moov" not in video:
        raise OSError(errno.EIO, f"FFmpeg could not encode a video in {tempfile.gettempdir()}; is it full?")
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    replace_files({Path(path): [video]})
    return list(map(Episode, result.returns.tolist(), result.lengths.tolist(), result.successes.tolist()))


class TrainingVideos:
    """`--capture-video`: an episode after the first epoch, after each fifth of the budget, and at the end.

    Each has the same start and goal, in an environment of its own, so training's RNGs are not affected. Videos go to
    `videos/step-N.mp4`, with a preview and the return in TensorBoard. Does nothing without the flag.
    """

    def __init__(self, run: Run, make_env: Callable[[], gym.Env], return_tag: str = "eval/episodic_return") -> None:
        """`make_env()` must render `rgb_array`s."""
        self._run, self._make_env, self._return_tag = run, make_env, return_tag
        self._recorded_step = run.global_step if run.checkpoint is not None else -1

    def record(self, policy: Policy, final: bool = False) -> None:
        """Call after `run.log_epoch`, and with `final=True` after the loop. Runs `policy` only if a video is due."""
        run, spacing = self._run, max(1, vars(self._run.args)["total_timesteps"] // VIDEOS_PER_RUN)
        is_due = final or run.global_step // spacing != self._recorded_step // spacing
        if not (is_due and run.args.capture_video) or run.interrupted or run.global_step == self._recorded_step:
            return
        self._recorded_step, preview = run.global_step, EvenSample(PREVIEW_FRAMES, stride=2)
        path = run.dir / "videos" / f"step-{run.global_step:010d}.mp4"
        (episode,) = record_video(policy, self._make_env, path, on_frame=partial(preview.offer, _make_thumbnail))
        frames, frame_rates = zip(*preview.items, strict=True)
        run.log_animation("eval/video", frames, frame_rates[0] / preview.stride)
        run.log_scalars({self._return_tag: episode.episode_return})


def _make_thumbnail(frame: Any, frame_rate: float) -> tuple[Any, float]:
    from PIL import Image

    image = Image.fromarray(frame)
    image.thumbnail((PREVIEW_PIXELS, PREVIEW_PIXELS), Image.Resampling.BOX)
    return image, frame_rate


class _RenderEachState(gym.ObservationWrapper):
    write_frame: Callable[[Any], None]

    def observation(self, observation: Any) -> Any:
        try:
            # MuJoCo warns for every OpenGL backend that it tries, and each of those fails with a class of its own.
            with warnings.catch_warnings(action="ignore"):
                frame = np.ascontiguousarray(self.env.render())
        except Exception as error:
            raise OSError(
                f"the environment cannot render ({textwrap.shorten(str(error), 80)}); for MuJoCo without a display, "
                "install OSMesa (apt install libosmesa6) and set MUJOCO_GL=osmesa"
            ) from error
        self.write_frame(frame)
        return observation
