"""Hands the engine's output to the HTTP requests that wait for it."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from core.errors import CoreError, RequestError
from core.messages import Abort, Command, Flush, Flushed, StepOutput
from core.server.engine_process import EngineProcess
from core.text.generation import Generation, Output


class Job:
    """The generations of one HTTP request, each with the name that `/abort_request` knows it by."""

    def __init__(self, generations: Sequence[Generation], names: Sequence[str], streaming: bool) -> None:
        self.generations = generations
        self.names = names
        self.streaming = streaming
        self._changed = asyncio.Event()
        self._failure: RequestError | None = None

    def wake(self, failure: RequestError | None = None) -> None:
        self._failure = failure or self._failure
        self._changed.set()

    async def updates(self) -> AsyncIterator[list[tuple[int, Output]]]:
        """New output, by index. A reader that falls behind gets fewer and larger updates, not a queue."""
        unfinished = len(self.generations)
        while unfinished:
            await self._changed.wait()
            self._changed.clear()
            if self._failure:
                raise self._failure
            news = [
                (index, each.take())
                for index, each in enumerate(self.generations)
                if each.has_news and (self.streaming or each.finished)
            ]
            unfinished -= sum(output.finish_reason is not None for _, output in news)
            if news:
                yield news

    async def outputs(self) -> list[Output]:
        finished = {index: output async for news in self.updates() for index, output in news}
        return [finished[index] for index in range(len(finished))]


class Dispatcher:
    def __init__(self, engine: EngineProcess) -> None:
        self._engine = engine
        self._unfinished: dict[int, tuple[Generation, Job, str]] = {}
        self._flushes: deque[asyncio.Future[bool]] = deque()
        self._failure: RequestError | None = None

    @property
    def alive(self) -> bool:
        return self._failure is None

    async def run(self) -> NoReturn:
        try:
            while True:
                for event in await self._engine.receive():
                    if isinstance(event, StepOutput):
                        self._deliver(event)
                    elif isinstance(event, Flushed) and not (waiter := self._flushes.popleft()).done():
                        waiter.set_result(event.done)
        except CoreError as error:
            self.fail(str(error))
            raise

    def fail(self, cause: str) -> None:
        """End every open request with an error, and take no more."""
        self._failure = RequestError(cause, status=503)
        for _, job, _ in self._unfinished.values():
            job.wake(self._failure)
        for waiter in self._flushes:
            if not waiter.done():
                waiter.set_exception(self._failure)

    @contextmanager
    def running(self, job: Job) -> Iterator[None]:
        """Whatever is unfinished when the block is left, as on a disconnect, is aborted."""
        if self._failure:
            job.wake(self._failure)
        for generation, name in zip(job.generations, job.names, strict=True):
            self._unfinished[generation.request.id] = generation, job, name
        self._engine.send([generation.request for generation in job.generations])
        try:
            yield
        finally:
            self._drop([generation.request.id for generation in job.generations])

    def abort(self, name: str | None) -> None:
        """Finish the requests of that name, or all of them, with what they have so far."""
        chosen = {key: entry for key, entry in self._unfinished.items() if name in (None, entry[2])}
        for generation, job, _ in chosen.values():
            generation.finish("abort")
            job.wake()
        self._drop(list(chosen))

    async def flush_cache(self) -> bool:
        """False if a request is open. The engine also refuses during a step for one that has ended: ask again."""
        while not (self._failure or self._unfinished):
            self._flushes.append(waiter := asyncio.get_running_loop().create_future())
            self._engine.send([Flush()])
            if await waiter:
                return True
        if self._failure:
            raise self._failure
        return False

    def _deliver(self, step: StepOutput) -> None:
        for request_id in step.tokens.keys() | step.details.keys():
            if entry := self._unfinished.get(request_id):
                generation, job, _ = entry
                details = step.details.get(request_id)
                generation.add(step.tokens.get(request_id, []), details)
                if details and details.finish_reason:
                    del self._unfinished[request_id]
                elif generation.finished:
                    self._drop([request_id])
                if job.streaming or generation.finished:
                    job.wake()

    def _drop(self, request_ids: list[int]) -> None:
        aborts: list[Command] = [Abort(key) for key in request_ids if self._unfinished.pop(key, None)]
        if aborts:
            self._engine.send(aborts)
