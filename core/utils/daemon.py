"""Runs a call that may never return."""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import Any, TypeVar

_Result = TypeVar("_Result")


def in_daemon_thread(function: Callable[..., _Result], *arguments: Any) -> Future[_Result]:
    """Call a function in a daemon thread. Unlike an executor's, it cannot keep the process from exiting."""
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future
