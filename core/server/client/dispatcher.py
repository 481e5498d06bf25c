"""Hands the engine's output to the HTTP requests that wait for it."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NoReturn

from msgspec.structs import replace

from core.errors import CoreError, RequestError
from core.messages import Abort, Command, Details, Flush, Flushed, Status, StepOutput, Vocabulary
from core.plan import Layout
from core.server.client import request_log
from core.server.client.engine_process import EngineProcesses
from core.server.client.job import Job
from core.server.client.metrics import Metrics, Outcome
from core.server.client.router import Router
from core.text.generation import Generation

logger = logging.getLogger(__name__)

SHUTTING_DOWN = "the server is shutting down"
SERVER_FAULT = "the server failed; its log has the cause"


@dataclass(slots=True)
class _Open:
    generation: Generation
    job: Job
    name: str
    dp_rank: int
    answered: bool = False
    """Its first token has come."""


class Dispatcher:
    def __init__(self, engine: EngineProcesses, layout: Layout, max_running: int, max_queued: int | None) -> None:
        """`max_running` holds for each attention group, and `max_queued` for all together."""
        self.metrics = Metrics()
        self.on_close: Callable[[], None] = lambda: None
        """Called when it stops taking requests."""
        self._engine = engine
        self._layout = layout
        self._max_running = max_running
        self._max_queued = max_queued
        self._router = Router(layout.replicas * layout.attention_dp)
        self._last_steps = [0.0] * (layout.replicas * layout.attention_dp)
        self._unfinished: dict[int, _Open] = {}
        self._jobs = 0
        """A job lasts until its reply is written, which a slow reader delays."""
        self._drained: asyncio.Event | None = None
        """None until a drain begins."""
        self._flushing = asyncio.Lock()
        self._flushed: asyncio.Queue[Flushed | None] = asyncio.Queue()
        """None if the engine has failed."""
        self._failure: RequestError | None = None
        self._taught = False

    async def run(self) -> NoReturn:
        try:
            while True:
                for event in await self._engine.receive():
                    if isinstance(event, StepOutput):
                        self._deliver(event)
                    elif isinstance(event, Status):
                        self.metrics.statuses[event.dp_rank] = event
                    elif isinstance(event, Flushed):
                        self._flushed.put_nowait(event)
        except CoreError as error:
            self.fail(str(error))
            raise

    def fail(self, cause: str) -> None:
        """End every open request with an error, and take no more. The first cause stands."""
        self._failure = self._failure or RequestError(cause, status=503)
        self.on_close()
        for each in self._unfinished.values():
            each.job.wake(self._failure)
        self._flushed.put_nowait(None)

    async def drain(self, timeout: float) -> None:
        """Take no more requests, and wait for those that are open."""
        self._drained = asyncio.Event()
        self.on_close()
        if self._jobs:
            logger.info("Stopping: %d open requests get %g s to finish", self._jobs, timeout)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._drained.wait(), timeout)

    def check_open(self) -> None:
        if self._failure or self._drained:
            raise RequestError(str(self._failure or SHUTTING_DOWN), status=503)

    def check_room(self, sequences: int) -> None:
        """Sequences are counted here as they come, since a burst would outrun the engine's reports."""
        self.check_open()
        if self._max_queued is None:
            return
        if sequences > (most := self._max_running * len(self._last_steps) + self._max_queued):
            # Not a 503, which a client would retry for ever.
            message = f"prompts times n is {sequences}, but at most {most} sequences may be running and queued"
            raise RequestError(f"{message} (--max-running-requests, --max-queued-requests); split the request", "n")
        if not self._unfinished:
            return  # The last reports may still tell of a queue.
        # A group that keeps some waiting, as when its KV pool is full, has no more seats than it is using.
        crowded = [max(each.running, 1) for each in self.metrics.statuses.values() if each.queued]
        seats = sum(crowded) + self._max_running * (len(self._last_steps) - len(crowded))
        if len(self._unfinished) + sequences > seats + self._max_queued:
            self.metrics.refused += 1
            raise RequestError("The request queue is full.", status=503)

    def teach(self, vocabulary: Vocabulary) -> None:
        """Before the first request that has a grammar."""
        for replica in range(0 if self._taught else self._layout.replicas):
            self._engine.send(replica, [vocabulary])
        self._taught = True

    @contextmanager
    def running(self, job: Job) -> Iterator[None]:
        """Whatever is unfinished when the block is left, as on a disconnect, is aborted."""
        self.check_room(len(job.generations))
        commands: defaultdict[int, list[Command]] = defaultdict(list)
        for generation, name in zip(job.generations, job.names, strict=True):
            request = generation.request
            dp_rank = self._router.route(request.prompt, request.cache_salt)
            self._unfinished[request.id] = _Open(generation, job, name, dp_rank)
            replica, group = divmod(dp_rank, self._layout.attention_dp)
            commands[replica].append(replace(request, group=group))
        self._jobs += 1
        try:
            for replica, own in commands.items():
                self._engine.send(replica, own)
            yield
        finally:
            self._drop([generation.request.id for generation in job.generations], "error" if self._failure else "abort")
            self._jobs -= 1
            if self._drained and not self._jobs:
                self._drained.set()

    def abort(self, name: str | None) -> None:
        """Finish the requests of that name, or all of them, with what they have so far."""
        chosen = {key: each for key, each in self._unfinished.items() if name in (None, each.name)}
        for each in chosen.values():
            each.generation.finish("abort")
            each.job.wake()
        self._drop(list(chosen), "abort")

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
        now, dp_rank, decodes, decoded = time.monotonic(), None, 0, 0
        for request_id in step.tokens.keys() | step.details.keys():
            if entry := self._unfinished.get(request_id):
                dp_rank, tokens, details = entry.dp_rank, step.tokens.get(request_id, []), step.details.get(request_id)
                if tokens and not (details and details.prefilled):
                    decodes, decoded = decodes + 1, decoded + len(tokens)
                elif tokens and details and not entry.answered:
                    entry.answered = True
                    self.metrics.answered(entry.job.streaming, now - entry.job.arrived, details.queued_s)
                self._advance(request_id, entry, tokens, details)
        if dp_rank is not None:
            # Whatever decodes in a step was in the step before, so one measurement serves them all.
            if decodes:
                self.metrics.inter_token.add((now - self._last_steps[dp_rank]) * decodes / decoded, decoded)
            self._last_steps[dp_rank] = now

    def _advance(self, request_id: int, entry: _Open, tokens: list[int], details: Details | None) -> None:
        try:
            entry.generation.add(tokens, details)
        except Exception:
            logger.exception("A request's tokens could not be turned into text")
            entry.job.wake(RequestError(SERVER_FAULT, status=500))
            self._drop([request_id], "error")
            return
        if details and details.failure:
            entry.job.wake(RequestError(details.failure, status=500 if details.server_fault else 400))
            self._forget(request_id, "error")
        elif entry.generation.finished:
            entry.job.wake()
            if details and details.finish_reason:
                self._forget(request_id, "done")
            else:
                self._drop([request_id], "done")
        elif entry.job.streaming:
            entry.job.wake()

    def _drop(self, request_ids: list[int], outcome: Outcome) -> None:
        """End those that the engine does not know to have ended."""
        aborts: defaultdict[int, list[Command]] = defaultdict(list)
        for request_id in request_ids:
            if request_id in self._unfinished:
                aborts[self._forget(request_id, outcome) // self._layout.attention_dp].append(Abort(request_id))
        for replica, own in aborts.items():
            self._engine.send(replica, own)

    def _forget(self, request_id: int, outcome: Outcome) -> int:
        """Returns where it ran."""
        entry = self._unfinished.pop(request_id)
        self._router.release(entry.dp_rank)
        seconds = time.monotonic() - entry.job.arrived
        self.metrics.ended(entry.job.streaming, seconds, outcome, entry.generation.totals)
        request_log.ended(entry.name, outcome, seconds)
        return entry.dp_rank
