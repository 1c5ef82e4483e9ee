"""TensorBoard event files that can be truncated to a checkpoint, which `SummaryWriter`'s thread does not allow."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from resim_envs.runs.run_directory import EVENTS, list_run_files


class TensorBoardWriter:
    """Writes one event file. Each resume starts another, so that an open TensorBoard follows it."""

    def __init__(self, run_dir: Path, lengths: Mapping[str, int], purge_step: int) -> None:
        """Truncate the run's event files to `lengths`, a result of `sync`. Open readers purge from `purge_step` on."""
        self._lengths = {}
        for path in list_run_files(run_dir):
            if path.name in lengths:
                self._lengths[path.name] = min(lengths[path.name], path.stat().st_size)
                os.truncate(path, self._lengths[path.name])
            elif path.name.startswith(EVENTS):
                path.unlink()
        self.file = (run_dir / f"{EVENTS}{time.time():.6f}").open("xb")  # TensorBoard reads in name order
        self._write(0, file_version="brain.Event:2")
        self._write(purge_step, session_log={"status": "START"})

    def write_scalars(self, values: Mapping[str, float], step: int) -> None:
        """Log a number for each tag."""
        self._write(step, summary={"value": [{"tag": tag, "simple_value": values[tag]} for tag in values]})

    def write_image(self, tag: str, encoded: bytes, size: tuple[int, int], step: int) -> None:
        """Log a PNG or GIF of `size` (width, height)."""
        image = {"width": size[0], "height": size[1], "colorspace": 3, "encoded_image_string": encoded}
        self._write(step, summary={"value": [{"tag": tag, "image": image}]})

    def write_text(self, tag: str, markdown: str, step: int) -> None:
        """Log a text."""
        value = {"tag": tag, "tensor": {"dtype": "DT_STRING", "string_val": [markdown.encode(errors="replace")]}}
        self._write(step, summary={"value": [value | {"metadata": {"plugin_data": {"plugin_name": "text"}}}]})

    def sync(self) -> dict[str, int]:
        """Write the events to disk, and return the length of each file."""
        os.fsync(self.file.fileno())
        return self._lengths | {Path(self.file.name).name: self.file.tell()}

    def _write(self, step: int, **fields: Any) -> None:
        RecordWriter(self.file).write(Event(wall_time=time.time(), step=step, **fields).SerializeToString())
        self.file.flush()
