"""The format version of a curriculum's snapshot, and the migration from earlier formats."""

from __future__ import annotations

from typing import Any

import numpy as np

FORMAT = 2


def migrate_snapshot(data: dict[str, Any]) -> dict[str, Any]:
    """Return a curriculum's saved state in the current format. `data` is not modified."""
    version = data.get("format", 1)
    if version == 1:
        return _migrate_format_1(data)
    if version != FORMAT:
        raise ValueError(f"the curriculum has format {version!r:.40}, but this version reads formats 1 to {FORMAT}")
    return data


def _migrate_format_1(data: dict[str, Any]) -> dict[str, Any]:
    """In format 1 every start is a snapshot, steps have no values, and `none` saves first states too."""
    tracker, assignments = data["ledger"] | {"reports_success": False}, data["assignments"]
    if not data["strategies"]:
        tracker["open"] = (*tracker["open"][:4], None)
        tracker["finished"] = [(*batch[:6], None, *batch[7:]) for batch in tracker["finished"]]
    has_snapshot = assignments["arrays"][0] >= 0
    arrays = [*assignments["arrays"], has_snapshot, np.zeros_like(has_snapshot), np.zeros(len(has_snapshot))]
    return data | {
        "reset_info_keys": [],
        "ledger": tracker,
        "assignments": assignments | {"arrays": arrays, "uses_task_resets": False},
        "tape": data["tape"] and data["tape"] | {"values": []},
    }
