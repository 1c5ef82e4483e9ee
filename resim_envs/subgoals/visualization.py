"""A gallery of the subgoals, a table of admission decisions, and their TensorBoard logs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageOps

from resim_envs.learning.frames import Frames
from resim_envs.state import restore_state
from resim_envs.subgoals.explorer import Subgoals
from resim_envs.subgoals.partitions import Decision
from resim_envs.tasks import get_image_layout

if TYPE_CHECKING:
    from resim_envs.runs import TrainingRun

GALLERY_GROWTH = 1.5
"""The gallery is logged with the run's other plots, if the step count has grown by this factor."""
TILE_SIZE = 128
CAPTION_HEIGHT = 28
COLUMN_COUNT = 10
MAX_ENTRY_ROWS = 8
ROW_HEIGHT = 14
AXIS_LEFT, AXIS_RIGHT = 78, 120
MARKER_COLOR = "#0072b2"


def gallery(subgoals: Subgoals, env: gym.Env[Any, Any] | None = None) -> NDArray[np.uint8]:
    """Return an RGB image of the subgoals in their order, each with its visit count and its pellet's value.

    Given a spare `env` with `render_mode="rgb_array"`, subgoals that have a snapshot are restored into it and
    rendered. Otherwise an image observation is shown as it is. A vector is shown as a list of its entries, each with a
    dot on the range of all subgoals and a tick for subgoal 0; of a long one, the entries that differ most from that.
    """
    count, cell_height = max(1, len(subgoals)), TILE_SIZE + CAPTION_HEIGHT
    canvas = Image.new("RGB", (TILE_SIZE * min(COLUMN_COUNT, count), cell_height * -(-count // COLUMN_COUNT)), "white")
    draw = ImageDraw.Draw(canvas)
    for index in range(len(subgoals)):
        left, top = index % COLUMN_COUNT * TILE_SIZE, index // COLUMN_COUNT * cell_height
        tile = ImageOps.contain(_render_subgoal(subgoals, index, env), (TILE_SIZE - 2, TILE_SIZE - 2))
        canvas.paste(tile, (left + 1, top + 1))
        caption = f"#{index}  pellet: {subgoals.pellets.values[index]:.2g}\nvisits: {subgoals.pellets.visits[index]:,}"
        draw.text((left + 2, top + TILE_SIZE), caption, "black", spacing=1)
    return np.array(canvas)


def _render_subgoal(subgoals: Subgoals, index: int, env: gym.Env[Any, Any] | None) -> Image.Image:
    frames, snapshot = subgoals.partitions.frames, subgoals.partitions.snapshots[index]
    if env is not None and snapshot is not None:
        restore_state(env, snapshot)
        return Image.fromarray(np.asarray(env.render()))
    if layout := get_image_layout(subgoals.space):
        pixels = frames[index].reshape(layout.shape) * (255 / float(subgoals.space.high.max()))
        return _render_image(np.concatenate(list(pixels), axis=2))
    return _render_vector(np.array(frames, np.float64).reshape(len(frames), -1), index)


def _render_image(pixels: Frames) -> Image.Image:
    """Return an H x W x C array in color if it has 3 channels, and otherwise the maximum over its channels."""
    image = Image.fromarray((pixels if pixels.shape[2] == 3 else pixels.max(2)).astype(np.uint8))
    factor = max(1, TILE_SIZE // max(image.size))
    return image.resize((image.width * factor, image.height * factor), Image.Resampling.NEAREST)


def select_entries(fractions: NDArray[np.float64], index: int) -> list[int]:
    """Return the entries to list for row `index`: all if they fit, else those that differ most from row 0."""
    if fractions.shape[1] <= MAX_ENTRY_ROWS:
        return list(range(fractions.shape[1]))
    differences = np.abs(fractions[index] - (fractions[0] if index else fractions.mean(0)))
    largest = np.argsort(-differences, kind="stable")[:MAX_ENTRY_ROWS]
    return sorted(largest[differences[largest] > 0].tolist())


def _render_vector(vectors: NDArray[np.float64], index: int) -> Image.Image:
    ranges = np.ptp(vectors, axis=0)
    fractions = (vectors - vectors.min(0)) / np.where(ranges > 0, ranges, 1)
    tile = Image.new("RGB", (TILE_SIZE - 2, TILE_SIZE - 2), "#f2f2f2")
    draw = ImageDraw.Draw(tile)
    for row, entry in enumerate(select_entries(fractions, index)):
        y = ROW_HEIGHT * (row + 1)
        start_x, x = (AXIS_LEFT + (AXIS_RIGHT - AXIS_LEFT) * fractions[[0, index], entry]).tolist()
        draw.text((2, y), f"[{entry}]", "dimgray", anchor="lm")
        draw.text((AXIS_LEFT - 6, y), f"{vectors[index, entry]:.3g}", "black", anchor="rm")
        draw.line([(AXIS_LEFT, y), (AXIS_RIGHT, y)], "darkgray")
        draw.line([(start_x, y - 5), (start_x, y + 5)], "black")
        draw.ellipse((x - 3, y - 3, x + 3, y + 3), MARKER_COLOR)
    return tile


def decision_table(decisions: Sequence[Decision]) -> str:
    """Return `decisions` as a Markdown table."""
    lines = ["| step | verdict | nearest subgoal | distance | why |", "|---|---|---|---|---|"]
    for step, subgoal, nearest, distance, reason in decisions:
        verdict = "rejected" if subgoal is None else f"admitted as subgoal {subgoal}"
        lines.append(f"| {step:,} | {verdict} | {nearest} | {distance:.3g} | {reason} |")
    return "\n".join(lines)


class SubgoalLogger:
    """Writes the counts, the decisions and the gallery of `subgoals` to a run's TensorBoard.

    The subgoals of a MiniGrid task are rendered if they have snapshots.
    """

    def __init__(self, run: "TrainingRun", subgoals: Subgoals) -> None:
        self._run, self._subgoals = run, subgoals
        self._env = run.close_on_exit(run.task.make_env("rgb_array")) if run.task.facts.is_minigrid else None
        self._logged_decision_count = len(subgoals.partitions.decisions)
        self._gallery_step = subgoals.steps

    def log_epoch(self) -> None:
        """Log the counts and the new decisions; also the gallery if it is due or the run stops."""
        subgoals, decisions = self._subgoals, self._subgoals.partitions.decisions
        self._run.log_scalars(
            {
                "subgoals/count": len(subgoals),
                "subgoals/rejected": sum(decision.subgoal is None for decision in decisions),
                "subgoals/highest_pellet": float(subgoals.pellets.values[: len(subgoals)].max()),
                **({"losses/effort_loss": subgoals.learner.loss} if subgoals.learner else {}),
            }
        )
        if len(decisions) > self._logged_decision_count:
            self._run.log_text("subgoals/decisions", decision_table(decisions[self._logged_decision_count :]))
            self._logged_decision_count = len(decisions)
        is_due = self._run.plots_due and subgoals.steps >= GALLERY_GROWTH * self._gallery_step
        if (is_due or self._run.should_stop) and self._run.args.plots != "never" and not self._run.interrupted:
            self._run.log_image("subgoals/gallery", gallery(subgoals, self._env))
            self._gallery_step = subgoals.steps
