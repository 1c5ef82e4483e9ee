"""The names of factors, which are the columns that runs are grouped by, and of their levels."""

import json
import re
import unicodedata
from typing import Any

UNSET = "default"
"""The level of a factor in the runs that do not set its flag."""
TASK = "task"
CODE = "code"
"""The factor that separates runs which differ only in the version of the user's source files."""
DEFAULT_PART = "main"
DEFAULT_FACTORS = (TASK, "algo", "icm_weight")
"""Flags that are factors even where all runs share their value. The names of run directories contain them."""

_REACHER_ID = re.compile(r"(?:resim_envs:)?SparseReacher-(exp\d)")
_COLUMN_ALIASES = {"env_id": TASK, "algorithm": "algo"}


def normalize_column_name(name: str) -> str:
    """Return the column for a flag or a header: lower case, with underscores. `env-id` gives `task`."""
    name = re.sub(r"[\W_]+", "_", name.lower()).strip("_")
    return _COLUMN_ALIASES.get(name, name)


def format_level(column: str, value: Any) -> str:
    """Return the level of a flag's `value`. Text stays as typed, and equal numbers give equal text."""
    if value is None:
        return UNSET
    if not isinstance(value, str):
        is_integer = isinstance(value, float) and value.is_integer() and abs(value) < 1e15
        return json.dumps(int(value) if is_integer else value, sort_keys=True)
    if column == TASK and (match := _REACHER_ID.fullmatch(value)):
        return match[1]
    return unicodedata.normalize("NFC", value) or '""'
