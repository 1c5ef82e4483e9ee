"""How a command ends on an error: one line for bad input, and the traceback for a bug in the user's code."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from gymnasium.error import Error

from resim_envs.runs.provenance import is_package_file, is_user_file


class NothingToDo(SystemExit):
    """Ends a command early, with success."""


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Turn the errors that bad input causes into one line on stderr and `SystemExit(1)`; Ctrl-C gives status 130.

    Those are `ValueError`, `TypeError`, `OSError`, `ImportError`, `MemoryError`, `FloatingPointError` and Gymnasium's
    own. One that the user's code raises prints its traceback. With `RESIM_TRACEBACK=1` all of them pass through.
    """
    try:
        yield
    except NothingToDo:
        return
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        raise SystemExit(130) from None
    except (ValueError, TypeError, OSError, ImportError, MemoryError, FloatingPointError, Error) as error:
        if os.environ.get("RESIM_TRACEBACK") == "1":
            raise
        if _is_from_user_code(error):
            traceback.print_exception(error)
        else:
            text = str(error) or type(error).__name__
            if isinstance(error, OSError) and error.strerror:
                text = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
            print("error:", *"; ".join([text, *getattr(error, "__notes__", [])]).split(), file=sys.stderr)
        raise SystemExit(1) from None


def _is_from_user_code(error: BaseException) -> bool:
    """Return whether `error` or its cause passed through the user's code, and is not this package's own message."""
    for depth, frame in enumerate(reversed(traceback.extract_tb(error.__traceback__))):
        if is_user_file(frame.filename):
            return frame.name not in ("__post_init__", "validate")  # these check flags
        is_message = not depth and (frame.line or "").startswith("raise")
        if is_package_file(frame.filename) and (is_message or not isinstance(error, ValueError | TypeError)):
            break
    return error.__cause__ is not None and _is_from_user_code(error.__cause__)
