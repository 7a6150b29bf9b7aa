"""Handles Ctrl-C and SIGTERM during a campaign, so that it stops soon and in a state that can be resumed."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# A round that is expected to take longer than this is not waited for, after a signal or at the time limit.
MAX_WAIT_SECONDS = 1.0


class RoundInterrupted(BaseException):
    """A signal has ended a slow round. Like `KeyboardInterrupt`, this is never reported as an error of the model."""


class Interrupts:
    """Records the first Ctrl-C or SIGTERM. A second signal acts as usual."""

    def __init__(self) -> None:
        self.received = False
        self._raises = False
        self._previous_handlers: dict[int, Any] = {}

    @contextmanager
    def installed(self) -> Iterator["Interrupts"]:
        """Handle the signals inside the block. Handlers that the calling program has installed are left alone."""
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    self._previous_handlers[number] = signal.signal(number, self._handle)
        try:
            yield self
        finally:
            for handled, handler in self._previous_handlers.items():
                signal.signal(handled, handler)

    @contextmanager
    def interruptible(self, expected_seconds: float) -> Iterator[None]:
        """Let a signal raise `RoundInterrupted` inside a slow block, which must not change the state of the search."""
        self._raises = expected_seconds > MAX_WAIT_SECONDS
        try:
            if self._raises and self.received:
                raise RoundInterrupted
            yield
        finally:
            self._raises = False

    def _handle(self, number: int, frame: object) -> None:
        self.received = True
        signal.signal(number, self._previous_handlers[number])
        if self._raises:
            raise RoundInterrupted
