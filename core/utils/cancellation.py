"""Lets one thread cancel the work of another, such as tokenizing for a client that has gone."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

Result = TypeVar("Result")


class Cancellation:
    """The means to cancel one piece of work, which stops at its next `check_cancelled` or is interrupted."""

    def __init__(self) -> None:
        self.is_cancelled = False
        self._lock = threading.Lock()
        self._interrupt: Callable[[], None] | None = None

    def run(self, work: Callable[[], Result]) -> Result:
        """Run `work` in the calling thread, where `check_cancelled` and `interrupted_by` then refer to this object."""
        token = _current.set(self)
        try:
            return work()
        finally:
            _current.reset(token)

    def cancel(self) -> None:
        with self._lock:
            self.is_cancelled = True
            if self._interrupt:
                self._interrupt()

    def set_interrupt(self, interrupt: Callable[[], None] | None) -> None:
        """Have `cancel` call `interrupt`, or call it now if the work is already cancelled."""
        with self._lock:
            self._interrupt = interrupt
            if interrupt and self.is_cancelled:
                interrupt()


_current: ContextVar[Cancellation | None] = ContextVar("cancellation", default=None)


def check_cancelled() -> None:
    """Raise `CancelledError` if the calling thread's work has been cancelled."""
    if (cancellation := _current.get()) and cancellation.is_cancelled:
        raise CancelledError


@contextmanager
def interrupted_by(interrupt: Callable[[], None]) -> Iterator[None]:
    """Call `interrupt` if the calling thread's work is cancelled during this block, which waits for something."""
    cancellation = _current.get() or Cancellation()
    cancellation.set_interrupt(interrupt)
    try:
        yield
    finally:
        cancellation.set_interrupt(None)
