"""Lets a signal end a launcher only where that is safe, so that none can cut its cleaning up short."""

import contextlib
import signal
import sys
from collections.abc import Iterator

from common import say


class Interruptions:
    """Holds Ctrl-C, SIGTERM and a closed terminal back until the next `allowed` block, which they end."""

    def __init__(self) -> None:
        self._pending, self._is_allowed = 0, False
        for number in signal.Signals:
            # One that is ignored, as under nohup, stays so.
            if number.name in ("SIGINT", "SIGTERM", "SIGHUP") and signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._receive)

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        self._is_allowed = True
        try:
            if self._pending:
                self._stop()
            yield
        finally:
            self._is_allowed = False

    def _receive(self, number: int, frame: object) -> None:
        self._pending = number
        if self._is_allowed:
            self._stop()

    def _stop(self) -> None:
        self._is_allowed = False
        say("Interrupted.", sys.stderr)
        sys.exit(128 + self._pending)
