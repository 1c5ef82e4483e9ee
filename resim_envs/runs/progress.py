"""`progress.csv`, which has one row an epoch and is truncated to the checkpoint on a resume, and the progress bar."""

import math
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from resim_envs.runs.episode_statistics import RecentEpisodes

LEADING_COLUMNS = ("epoch", "global_step", "seconds", "primary_episodes", "primary_return", "primary_success")
MAX_LINE_BYTES = 1 << 16


class ProgressLog:
    """Appends rows of numbers. The first row fixes the columns."""

    def __init__(self, path: Path, state: Mapping[str, Any] | None) -> None:
        """Validate the rows that `state` counted. Without `state`, or if the file was deleted, the log is empty."""
        self.columns: list[str] = []
        self._path, self._row_count, self._last_step, self._length = path, 0, 0, 0
        if state is None or not state["rows"] or not path.exists():
            return
        self.columns, self._row_count, self._last_step = state["columns"], state["rows"], state["last_step"]
        advice = "restore the original, or move it away to start a new log from the checkpoint"
        with path.open("rb") as file:
            line = file.readline(MAX_LINE_BYTES)
            if line.decode("utf-8-sig", "replace").strip().split(",") != self.columns:
                raise ValueError(f"{path} does not start with its comma-separated header; {advice}")
            for index in range(self._row_count):
                line = file.readline(MAX_LINE_BYTES)
                if not line.endswith(b"\n") or line.count(b",") != len(self.columns) - 1:
                    raise ValueError(
                        f"{path} is truncated or damaged at row {index + 1} of {self._row_count}; {advice}"
                    )
            if line.split(b",")[1] != b"%d" % self._last_step:
                raise ValueError(f"{path} has rows added, removed or reordered; {advice}")
            self._length = file.tell()

    def open(self) -> Any:
        """Remove the rows after the checkpoint, and return the open file for the caller to close."""
        self._file = self._path.open("ab")
        self._file.truncate(self._length)
        return self._file

    def append(self, row: Mapping[str, float]) -> None:
        """Write and flush a row. Raises `ValueError` if its keys are not the columns."""
        columns = self.columns or [*LEADING_COLUMNS, *(name for name in row if name not in LEADING_COLUMNS)]
        if difference := row.keys() ^ columns:
            raise ValueError(
                f"a row of progress.csv lacks or adds {sorted(difference)}; give the same columns each time"
            )
        header = "" if self.columns else ",".join(columns) + "\n"
        self._file.write((header + ",".join([str(row[name]) for name in columns]) + "\n").encode())
        self._file.flush()
        self.columns, self._row_count, self._last_step = columns, self._row_count + 1, int(row["global_step"])

    def sync(self) -> dict[str, Any]:
        """Write the rows to disk, and return the state that retains them."""
        os.fsync(self._file.fileno())
        return {"columns": self.columns, "rows": self._row_count, "last_step": self._last_step}


class ProgressBar:
    """Shows the steps, and the mean return and success of the last 100 primary episodes."""

    def __init__(self, total: int, initial: int) -> None:
        from tqdm import tqdm

        interval = 0.2 if sys.stderr.isatty() else 10.0
        self.bar = tqdm(total=total, initial=initial, unit=" steps", unit_scale=True, mininterval=interval)
        self._recent = RecentEpisodes()

    def update(self, row: Mapping[str, float]) -> None:
        """Count a row of `progress.csv`."""
        if count := min(int(row["primary_episodes"]), 100):
            self._recent.add([row["primary_return"]] * count, [row["primary_success"]] * count)
            mean_return, success_rate = (values.mean() for values in self._recent.state_dict().values())
            success = "" if math.isnan(success_rate) else f", success {success_rate:.0%}"
            self.bar.set_postfix_str(f"primary return {mean_return:.2f}{success}", refresh=False)
        self.bar.total = max(self.bar.total, row["global_step"])  # tqdm drops the bar past its total
        self.bar.update(row["global_step"] - self.bar.n)
