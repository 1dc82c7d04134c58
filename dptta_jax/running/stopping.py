"""Turns SIGTERM and Ctrl-C into a request to stop at the next step that all hosts agree on."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


class Stopped(Exception):
    """The job saved its state and stopped early."""

    def __init__(self, signal_number: int) -> None:
        super().__init__("Stopped and saved. Run the same command, with this workdir, to carry on.")
        self.exit_code = 128 + signal_number


class StopRequest:
    signal_number = 0  # 0 until a stop is asked for

    def __call__(self, number: int, frame: Any) -> None:
        if self.signal_number == number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait; the last checkpoint stands
        self.signal_number = number


@contextlib.contextmanager
def stop_requests() -> Iterator[StopRequest]:
    request = StopRequest()
    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, request) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
