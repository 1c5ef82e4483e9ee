"""Writing files so that a crash or a full disk leaves the old ones intact."""

import os
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

DRAFTS = ".*.partial"
"""The names of what a killed process may leave behind."""


def replace_files(contents: Mapping[Path, Iterable[Any]]) -> None:
    """Write each file's chunks of bytes. None is replaced until all are on disk. An `OSError` names the file."""
    # Processes on different machines may write the same file of a shared directory at once, and can share a process id.
    drafts = {path: path.parent / DRAFTS.replace("*", uuid.uuid4().hex) for path in contents}
    try:
        for path, draft in drafts.items():
            with draft.open("xb") as file:
                file.writelines(contents[path])
                file.flush()
                os.fsync(file.fileno())
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None
    finally:
        for draft in drafts.values():
            if draft.exists():
                draft.unlink()
