"""`--track`: the same metrics, in Weights & Biases."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any


class Tracker:
    """One W&B run for each process, grouped by the run's directory: W&B cannot truncate a history to a checkpoint."""

    def __init__(self, run_dir: Path, flags: dict[str, Any]) -> None:
        try:
            import wandb
        except ImportError:
            raise ImportError("--track needs Weights & Biases: pip install 'resim-envs[wandb]'") from None
        name = run_dir.resolve().name
        names = {"name": os.environ.get("WANDB_NAME", name), "group": os.environ.get("WANDB_RUN_GROUP", name)[-128:]}
        options = {"project": flags["wandb_project_name"], "entity": flags["wandb_entity"], **names}
        try:
            self._run = wandb.init(config=flags, dir=run_dir, settings=wandb.Settings(console="off"), **options)
        except wandb.Error as error:
            raise ConnectionError(f"--track failed: {error} (without a server, set WANDB_MODE=offline)") from None
        self._run.define_metric("*", step_metric="global_step")
        self._wandb, self._is_connected = wandb, True

    def log(self, make_values: Callable[[Any], dict[str, Any]], step: int) -> None:
        """Log `make_values(wandb)`. A failure of W&B's service process ends the tracking, not the run."""
        try:
            if self._is_connected:
                self._run.log({**make_values(self._wandb), "global_step": step})
        except Exception as error:
            self._is_connected = False
            print(f"warning: --track has stopped ({error!r:.200}); the run continues", file=sys.stderr)

    def close(self, error_type: object, *_: object) -> None:
        """Send the remaining data, and record whether the run failed."""
        try:
            self._run.finish(exit_code=int(error_type is not None))
        except Exception:  # the service process has exited, and W&B's exit handler would print a traceback
            with suppress(Exception):
                self._wandb.teardown()
