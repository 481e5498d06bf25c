"""Serves `Engine`'s async methods: one thread runs the steps, so that the event loop stays free."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from core.offline.driver import Driver
from core.text.generation import Generation, Output

_PAUSED_POLL_S = 0.01

Update = list[tuple[int, Output]]
"""New output, each with the index of its sequence."""


@dataclass(slots=True, eq=False)
class _Call:
    """The sequences of one async call. Only the step thread touches `unread`, and only the event loop `updates`."""

    streams: bool
    unread: dict[int, Generation] = field(default_factory=dict)
    updates: asyncio.Queue[Update | Exception | None] = field(default_factory=asyncio.Queue)
    """None marks the end."""

    def take(self) -> Update:
        ready = [
            index for index, each in self.unread.items() if each.finished or (self.streams and each.has_new_output)
        ]
        update = [(index, self.unread[index].take()) for index in ready]
        for index, output in update:
            if output.finish_reason:
                del self.unread[index]
        return update


class AsyncCalls:
    """Batches the requests of concurrent coroutines. One task asks for steps, and wakes only those that have output."""

    def __init__(self, driver: Driver, enter_thread: Callable[[], object] | None) -> None:
        """`enter_thread` runs first in the step thread, which starts with the first call."""
        self._driver = driver
        self._thread = ThreadPoolExecutor(1, "core-engine", initializer=enter_thread)
        self._open: set[_Call] = set()
        self._pump: asyncio.Task[None] | None = None

    async def updates(self, start: Callable[[], Sequence[Generation]], streams: bool) -> AsyncGenerator[Update, None]:
        """Submit what `start` returns, and yield its output until all has finished. Closing this aborts the rest."""
        call = _Call(streams)
        try:
            await asyncio.wrap_future(self._thread.submit(self._submit, call, start))
            self._open.add(call)
            if self._pump is None or self._pump.done():
                self._pump = asyncio.create_task(self._run_steps())
            while (update := await call.updates.get()) is not None:
                if isinstance(update, Exception):
                    raise update
                yield update
        finally:
            self._open.discard(call)
            self._thread.submit(lambda: self._driver.drop(list(call.unread.values())))

    def _submit(self, call: _Call, start: Callable[[], Sequence[Generation]]) -> None:
        call.unread = dict(enumerate(generations := start()))
        self._driver.submit(generations)

    async def _run_steps(self) -> None:
        while calls := list(self._open):
            try:
                taken = await asyncio.wrap_future(self._thread.submit(self._step, calls))
            except Exception as error:
                for call in calls:
                    call.updates.put_nowait(error)
                self._open.difference_update(calls)
                continue
            for call, update, is_last in taken:
                call.updates.put_nowait(update)
                if is_last:
                    call.updates.put_nowait(None)
                    self._open.discard(call)
            if self._driver.is_paused:
                await asyncio.sleep(_PAUSED_POLL_S)

    def _step(self, calls: Sequence[_Call]) -> list[tuple[_Call, Update, bool]]:
        with self._driver.lock:
            if any(not each.finished for call in calls for each in call.unread.values()):
                self._driver.step()
            return [(call, update, not call.unread) for call in calls if (update := call.take()) or not call.unread]
