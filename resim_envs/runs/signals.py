"""Ctrl-C and SIGTERM as a request to stop at the end of an epoch."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

WORKER_GRACE_SECONDS = 60


class StopRequest:
    """The number and the `time.monotonic()` of the first signal, or None and infinity."""

    signal: int | None = None
    time = float("inf")


@contextmanager
def catch_stop_signals(request: StopRequest) -> Iterator[None]:
    """Record the first Ctrl-C or SIGTERM in `request`. A second Ctrl-C raises `KeyboardInterrupt`."""
    owner_pid = os.getpid()

    def handle_signal(number: int, _: object) -> None:
        if os.getpid() != owner_pid:
            # A forked environment worker. Schedulers signal every process, but the checkpoint needs its state.
            if number == signal.SIGTERM:
                signal.alarm(WORKER_GRACE_SECONDS)
        elif request.signal is None:
            request.signal, request.time = number, time.monotonic()
        elif number == signal.SIGINT:
            raise KeyboardInterrupt

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {number: signal.signal(number, handle_signal) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
