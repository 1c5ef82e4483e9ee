"""Reading and writing the small files of a study."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from resim_envs.state.atomic import replace_files

FORMAT = 2
"""The version of the JSON records. Format 1 has a subset of its keys."""


def read_text(path: Path, limit_mb: int) -> str:
    """Return the text of a UTF-8 file. Raises `ValueError` for another encoding, or a size above `limit_mb`."""
    if path.stat().st_size > limit_mb * 2**20:
        raise ValueError(f"{path} is larger than {limit_mb} MB, the limit for this type of file")
    with contextlib.suppress(UnicodeDecodeError):
        if "\0" not in (text := path.read_text(encoding="utf-8-sig")):
            return text
    raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8 (in a spreadsheet: CSV UTF-8)")


def read_record(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`. Raises `ValueError` if it is damaged or has an unknown format."""
    try:
        record = json.loads(read_text(path, limit_mb=256))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if not isinstance(record, dict) or record.get("format") not in range(1, FORMAT + 1):
        raise ValueError(f"{path} is damaged or too new: this version reads the formats 1 to {FORMAT}")
    return record


def encode_record(record: Mapping[str, Any]) -> bytes:
    """Return the contents of a file for `read_record`."""
    return (json.dumps({"format": FORMAT, **record}, indent=1) + "\n").encode()


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Write several files. None is replaced until all are on disk, so a full disk leaves the old ones intact."""
    try:
        for path in contents:
            path.parent.mkdir(parents=True, exist_ok=True)
        replace_files({path: [data] for path, data in contents.items()})
    except OSError as error:
        raise OSError(f"cannot write {error.filename}: {error.strerror}") from None
