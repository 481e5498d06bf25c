"""Hands the engine's output to the HTTP requests that wait for it."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from msgspec.structs import replace

from core.errors import CoreError, RequestError
from core.messages import Abort, Command, Flush, Flushed, StepOutput, Vocabulary
from core.plan import Layout
from core.server.engine_process import EngineProcesses
from core.server.router import Router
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
    def __init__(self, engine: EngineProcesses, layout: Layout) -> None:
        self._engine = engine
        self._layout = layout
        self._router = Router(layout.replicas * layout.attention_dp)
        self._places: dict[int, int] = {}
        self._unfinished: dict[int, tuple[Generation, Job, str]] = {}
        self._flushing = asyncio.Lock()
        self._flushed: asyncio.Queue[Flushed | None] = asyncio.Queue()
        """None if the engine has failed."""
        self._failure: RequestError | None = None
        self._taught = False

    @property
    def alive(self) -> bool:
        return self._failure is None

    async def run(self) -> NoReturn:
        try:
            while True:
                for event in await self._engine.receive():
                    if isinstance(event, StepOutput):
                        self._deliver(event)
                    elif isinstance(event, Flushed):
                        self._flushed.put_nowait(event)
        except CoreError as error:
            self.fail(str(error))
            raise

    def fail(self, cause: str) -> None:
        """End every open request with an error, and take no more."""
        self._failure = RequestError(cause, status=503)
        for _, job, _ in self._unfinished.values():
            job.wake(self._failure)
        self._flushed.put_nowait(None)

    def teach(self, vocabulary: Vocabulary) -> None:
        """Before the first request that has a grammar."""
        for replica in range(0 if self._taught else self._layout.replicas):
            self._engine.send(replica, [vocabulary])
        self._taught = True

    @contextmanager
    def running(self, job: Job) -> Iterator[None]:
        """Whatever is unfinished when the block is left, as on a disconnect, is aborted."""
        if self._failure:
            job.wake(self._failure)
        commands: defaultdict[int, list[Command]] = defaultdict(list)
        for generation, name in zip(job.generations, job.names, strict=True):
            request = generation.request
            self._unfinished[request.id] = generation, job, name
            self._places[request.id] = self._router.place(request.prompt)
            replica, group = divmod(self._places[request.id], self._layout.attention_dp)
            commands[replica].append(replace(request, group=group))
        for replica, own in commands.items():
            self._engine.send(replica, own)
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

    async def flush_cache(self) -> int | None:
        """The free tokens of the fullest pool, or None if a request is open."""
        while not (self._failure or self._unfinished):
            answers = await asyncio.shield(self._ask_all_to_flush())
            # An engine also refuses during a step for a request that has ended: ask again.
            if answers and all(each.done for each in answers):
                return min(each.free_tokens for each in answers)
        if self._failure:
            raise self._failure
        return None

    async def _ask_all_to_flush(self) -> list[Flushed]:
        async with self._flushing:
            answers: list[Flushed] = []
            for replica in range(self._layout.replicas):
                self._engine.send(replica, [Flush()])
            while not self._failure and len(answers) < self._layout.replicas * self._layout.attention_dp:
                answers += filter(None, [await self._flushed.get()])
            return [] if self._failure else answers

    def _deliver(self, step: StepOutput) -> None:
        for request_id in step.tokens.keys() | step.details.keys():
            if entry := self._unfinished.get(request_id):
                generation, job, _ = entry
                details = step.details.get(request_id)
                generation.add(step.tokens.get(request_id, []), details)
                if details and details.finish_reason:
                    self._forget(request_id)
                elif generation.finished:
                    self._drop([request_id])
                if job.streaming or generation.finished:
                    job.wake(RequestError(details.failure) if details and details.failure else None)

    def _drop(self, request_ids: list[int]) -> None:
        aborts: defaultdict[int, list[Command]] = defaultdict(list)
        for request_id in request_ids:
            if request_id in self._unfinished:
                aborts[self._forget(request_id) // self._layout.attention_dp].append(Abort(request_id))
        for replica, own in aborts.items():
            self._engine.send(replica, own)

    def _forget(self, request_id: int) -> int:
        """Returns where it ran."""
        del self._unfinished[request_id]
        self._router.release(place := self._places.pop(request_id))
        return place
