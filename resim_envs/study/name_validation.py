"""Errors for misspelt names and for keys of the wrong type."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

_TYPE_NAMES = {str: "text in quotes", int: "an integer", float: "a number", list: "a list", dict: "a table"}


def require_known(name: str, known_names: Iterable[str], description: str) -> None:
    """Raise a `ValueError` that suggests the closest of `known_names`, or lists them, unless `name` is one."""
    known_names = list(known_names)
    if name in known_names:
        return
    closest = difflib.get_close_matches(name.lower()[:100], known_names, n=1)
    advice = f"did you mean {closest[0]!r}?" if closest else f"choose from: {', '.join(known_names[:30]) or 'nothing'}"
    raise ValueError(f"unknown {description} {name[:80]!r}; {advice}")


def validate_keys(table: Any, key_types: Mapping[str, type | tuple[type, ...]], table_name: str) -> None:
    """Raise `ValueError` unless `table` is a dict whose keys are in `key_types`, with values of those types."""
    if not isinstance(table, dict):
        raise ValueError(f"{table_name} must be a table, not {table!r:.80}")
    for key, value in table.items():
        require_known(key, key_types, f"key of {table_name}")
        types = key_types[key]
        types = types if isinstance(types, tuple) else (types,)
        if type(value) not in types:
            raise ValueError(f"{key} must be {' or '.join(map(_TYPE_NAMES.__getitem__, types))}, not {value!r:.80}")
