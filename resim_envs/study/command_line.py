"""Argument parsing and exit statuses that `resim sweep` and `resim report` share."""

import argparse
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn


class CommandParser(argparse.ArgumentParser):
    """An argument parser whose errors are one line."""

    def error(self, message: str) -> NoReturn:
        """Exit with status 2."""
        self.exit(2, f"{self.prog}: {message} (see --help)\n")

    def run_command(self, command: Callable[[argparse.Namespace], int], argv: Sequence[str] | None) -> int:
        """Call `command` on the parsed `argv`. Returns its status, 2 for bad input, or 130 after Ctrl-C."""
        try:
            return command(self.parse_args(argv))
        except BrokenPipeError:
            return 141
        except (ValueError, OSError) as error:
            print(f"{self.prog}: {' '.join(str(error).splitlines())}", file=sys.stderr)
            return 2
        except KeyboardInterrupt:
            print(f"{self.prog}: interrupted; run the same command again to continue", file=sys.stderr)
            return 130


def parse_count(text: str) -> int:
    """Parse an integer of at least 1, which may be written like 200_000 or 2e5."""
    try:
        value = float(text)
    except ValueError:
        value = 0.0
    if not (1 <= value < 1e15 and value.is_integer()):
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer of at least 1")
    return int(value)
