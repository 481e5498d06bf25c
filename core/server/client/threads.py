"""Runs slow work off the event loop, so that small work never waits for large, and nobody waits for abandoned work."""

import asyncio
import threading
from bisect import bisect_right
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

from core.utils.cancellation import Cancellation

Result = TypeVar("Result")


async def in_thread(work: Callable[[], Result], on_exit: Callable[[], None] = lambda: None) -> Result:
    """Run `work` in a new thread, and cancel it if the caller is cancelled.

    `on_exit` runs on the event loop once the work has really ended. The thread is a daemon, unlike those of
    `ThreadPoolExecutor`, so that work which cannot be interrupted does not keep the server from stopping.
    """
    loop, cancellation, outcome = asyncio.get_running_loop(), Cancellation(), Future[Result]()

    def run() -> None:
        try:
            if outcome.set_running_or_notify_cancel():
                outcome.set_result(cancellation.run(work))
        except BaseException as error:
            outcome.set_exception(error)
        with suppress(RuntimeError):  # The event loop has closed.
            loop.call_soon_threadsafe(on_exit)

    try:
        threading.Thread(target=run, daemon=True).start()
    except RuntimeError:  # The system has no more threads.
        on_exit()
        raise
    try:
        return await asyncio.wrap_future(outcome)
    except asyncio.CancelledError:
        cancellation.cancel()
        raise


class SizedPools:
    """A thread pool for each range of sizes. Work waits only for other work of about its own size.

    Tokenizing takes about a hundred bytes for each character, so larger work gets fewer threads, which bounds memory.
    """

    def __init__(self, cores: int) -> None:
        self._bounds = [2**15, 2**18, 2**21]
        threads = [min(cores + 2, 32), min(cores // 2 + 1, 16), min(cores // 4 + 1, 4), 1]
        self._pools = list(map(asyncio.Semaphore, threads))

    async def run(self, size: int, work: Callable[[], Result]) -> Result:
        """Run `work`, whose `size` is in characters or tokens. If it is cancelled while it waits, it never starts."""
        pool = self._pools[bisect_right(self._bounds, size)]
        await pool.acquire()
        return await in_thread(work, on_exit=pool.release)


class TimedPools:
    """Two thread pools for work whose size does not predict its time, and which stops at once when cancelled.

    All work starts in the pool for quick work, and has to leave it after `quick_s` seconds. It then continues in the
    pool for slow work, or, if that is full, is cancelled and starts again when its turn comes.
    """

    def __init__(self, quick: int, slow: int, quick_s: float) -> None:
        self._quick = asyncio.Semaphore(quick)
        self._slow = asyncio.Semaphore(slow)
        self._quick_s = quick_s

    async def run(self, work: Callable[[], Result]) -> Result:
        await self._quick.acquire()
        attempt = asyncio.create_task(in_thread(work))
        try:
            try:
                await asyncio.wait([attempt], timeout=self._quick_s)
            finally:
                self._quick.release()
            if attempt.done():
                return attempt.result()
            if must_wait := self._slow.locked():
                attempt.cancel()
            async with self._slow:
                return await (in_thread(work) if must_wait else attempt)
        finally:
            attempt.cancel()
