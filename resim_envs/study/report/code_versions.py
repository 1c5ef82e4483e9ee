"""Telling apart the runs that different code produced."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from resim_envs.study.factors import CODE
from resim_envs.study.report.run_loader import RunData


def compare_code(runs: Mapping[int, RunData]) -> tuple[dict[int, str], list[str]]:
    """Return a level of the factor `CODE` for each run that uses a file with several versions, and warnings."""
    runs = {label: run for label, run in runs.items() if len(run.log)}
    levels, notes = {}, []
    if changed_files := sorted(_find_conflicts(run.sources for run in runs.values())):
        for label, run in runs.items():
            if hashes := [run.sources[name] for name in changed_files if name in run.sources]:
                levels[label] = "v" + hashlib.sha256(json.dumps(hashes).encode()).hexdigest()[:6]
        notes.append(
            f"Warning: these runs used different versions of {', '.join(changed_files)}. The factor {CODE} separates "
            "them; to pool them, omit it from --factors."
        )
    for library, counts in _find_conflicts(run.versions for run in runs.values()).items():
        versions = ", ".join(f"{version} ({count} runs)" for version, count in counts.items())
        notes.append(f"Warning: cells may pool runs of different versions of {library}: {versions}.")
    if resumed_names := [run.name for run in runs.values() if run.has_changed_code]:
        notes.append(
            f"Warning: code or libraries changed during {len(resumed_names)} runs, such as {resumed_names[0]}."
        )
    if 0 < (unrecorded_count := sum(not (run.versions or run.sources) for run in runs.values())) < len(runs):
        notes.append(f"Warning: {unrecorded_count} runs do not record their code, which may differ from the others'.")
    return levels, notes


def _find_conflicts(records: Iterable[Mapping[str, str]]) -> dict[str, Counter[str]]:
    """Return the count of each value, for the keys that have several values among `records`."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for record in records:
        for name, value in record.items():
            counts[name][str(value)] += 1
    return {name: value_counts for name, value_counts in counts.items() if len(value_counts) > 1}
