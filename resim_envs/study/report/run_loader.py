"""Reading one run's files."""

import dataclasses
import io
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from resim_envs.runs.run_directory import CONFIG, FINISHED, PROGRESS, read_config, read_json
from resim_envs.study.files import read_text
from resim_envs.study.name_validation import require_known
from resim_envs.study.report.run_discovery import RunEntry
from resim_envs.study.statistics.scoring import SCORE_TYPES, Scoring

_EVALUATION_COLUMNS = ["eval_return", "eval_success", "eval_episodes"]
_NUMERIC_COLUMNS = ["global_step", "seconds", "primary_return", "primary_success", "primary_episodes"]


@dataclasses.dataclass
class RunData:
    """What a run has recorded. `log` has no rows if it has not started, and the mappings may be empty.

    `final_metrics` are those of `finished.json`, and `sources` the hashes of the user's files by name.
    """

    name: str
    scoring: Scoring
    is_finished: bool
    has_failed: bool
    log: pd.DataFrame = dataclasses.field(default_factory=lambda: pd.DataFrame({"global_step": []}))
    flags: dict[str, Any] = dataclasses.field(default_factory=dict)
    final_metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    sources: dict[str, str] = dataclasses.field(default_factory=dict)
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    has_changed_code: bool = False


def load_run_data(entry: RunEntry, scoring: Scoring) -> RunData:
    """Read the run's files. Raises `ValueError` or `OSError`, naming the file, if one is damaged."""
    directory, is_finished = entry.directory, entry.is_finished
    run = RunData(entry.name, scoring, is_finished, not is_finished and bool(entry.job and entry.job.failed.exists()))
    if entry.job and (record := entry.job.read_record()):
        run.sources, run.versions = record.sources, record.versions
    # In a sweep of a command, a file of this name may be the command's own.
    if (directory / CONFIG).exists() and (entry.job is None or _is_agent_config(directory)):
        _load_config(run, directory)
    if is_finished or (directory / PROGRESS).exists():
        run.log = _read_progress(directory / PROGRESS, scoring.score, is_finished)
    if is_finished and run.flags and (directory / FINISHED).exists():
        run.final_metrics = dict(read_json(directory / FINISHED).get("metrics", {}))
    if run.final_metrics.get("eval_episodes"):
        # The final evaluation follows the last row of the log.
        is_evaluated = run.log["global_step"] == run.final_metrics.get("eval_step")
        run.log.loc[is_evaluated, _EVALUATION_COLUMNS] = np.array(
            [run.final_metrics.get(name) for name in _EVALUATION_COLUMNS], float
        )
    return run


def _is_agent_config(directory: Path) -> bool:
    return '"agent"' in read_text(directory / CONFIG, limit_mb=100)


def _load_config(run: RunData, directory: Path) -> None:
    config = read_config(directory)
    run.flags, provenance = config.args, config.provenance
    run.has_changed_code = bool(provenance.get("changed_on_resume"))
    try:
        run.sources = {
            f"{name.replace('.', '/')}.py": str(value) for name, value in provenance.get("source_hashes", {}).items()
        } | run.sources
        run.versions = {name: str(value) for name, value in provenance.get("versions", {}).items()} | run.versions
    except AttributeError:
        raise ValueError(f"{directory / CONFIG} is damaged: source_hashes and versions must be JSON objects") from None
    if agent_hash := provenance.get("agent_hash"):
        run.sources[f"{config.agent}.py"] = str(agent_hash)


def _read_progress(path: Path, score: str | None, is_finished: bool) -> pd.DataFrame:
    text = read_text(path, limit_mb=100)
    if not is_finished:
        text = text[: text.rfind("\n") + 1]  # The last line may be half written.
    lines = text.split()
    if len(lines) < 2 and not is_finished:
        return pd.DataFrame({"global_step": []})
    try:
        if len(lines) < 2:
            raise ValueError("it contains no epochs")
        if not text.endswith("\n") and text.rpartition("\n")[2].count(",") < text.partition("\n")[0].count(","):
            raise ValueError("its last line is truncated")
        with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
            log = pd.read_csv(io.StringIO(text), index_col=False, skipinitialspace=True, low_memory=False)
        require_known("global_step", log.columns, "column")
        if score not in (None, *SCORE_TYPES):
            require_known(str(score), log.columns, "column")
        elif not any(f"{source}_{name}" in log for source in ("eval", "primary") for name in SCORE_TYPES):
            require_known("primary_return", log.columns, "column")
        log = log.astype({name: float for name in (*_NUMERIC_COLUMNS, *_EVALUATION_COLUMNS, score) if name in log})
        if not (is_valid := np.isfinite(log["global_step"]) & (np.diff(log["global_step"], prepend=0) >= 0)).all():
            raise ValueError(f"global_step does not increase in row {is_valid.argmin() + 1}")
    except (ValueError, pd.errors.ParserWarning) as error:
        raise ValueError(f"{path} cannot be read: {str(error).strip()}") from None
    return log
