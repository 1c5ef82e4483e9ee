"""Result files: one row per run, so that an interrupted benchmark can resume."""

import csv
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parent / "results"


class Results:
    """The rows of a CSV file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.rows = list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []

    def fill(self, key: dict[str, Any], measure: Callable[..., dict[str, Any]]) -> None:
        """Unless a row has the columns `key`, append one from `measure(**key)` and the CPU time that it took."""
        row = next((row for row in self.rows if all(row[name] == str(value) for name, value in key.items())), None)
        if row is None:
            start = time.process_time()
            row = key | measure(**key) | {"cpu_seconds": round(time.process_time() - start)}
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a", newline="") as file:
                writer = csv.DictWriter(file, list(row), lineterminator="\n")
                if not file.tell():
                    writer.writeheader()
                writer.writerow(row)
            self.rows.append(row)
        print("  ".join(f"{name} {value}" for name, value in row.items()), flush=True)
