"""Runs changes to the model in tasks of their own, so that a client that disconnects cannot leave one half done."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, TypeVar

from core.errors import RequestError

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")
_RUNNING: set[asyncio.Task[Any]] = set()
"""The event loop keeps only weak references to its tasks."""


def detach(work: Coroutine[Any, Any, _Result]) -> asyncio.Task[_Result]:
    """Start `work`, and let it run to its end whether or not anything waits for it."""
    _RUNNING.add(task := asyncio.create_task(work))
    task.add_done_callback(_RUNNING.discard)
    return task


async def to_completion(work: Coroutine[Any, Any, _Result]) -> _Result:
    """Wait for `work`. If the caller is cancelled, it goes on, and its error goes to the log instead."""
    task = detach(work)
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        task.add_done_callback(_log_failure)
        raise
    return task.result()


def _log_failure(task: asyncio.Task[Any]) -> None:
    if not task.cancelled() and (error := task.exception()):
        fault = None if isinstance(error, RequestError) else error
        logger.warning("A call failed after its client had left: %s", error, exc_info=fault)
