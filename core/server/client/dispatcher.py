"""Decides which HTTP requests reach the engine, hands out its events, and ends requests on a failure or a drain."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from core.errors import CoreError, RequestError
from core.messages import ControlReply, Flush, Flushed, Status, StepOutput, Vocabulary
from core.messages.handoff import HandoffEvent
from core.plan import Layout
from core.server.client.controls import Controls
from core.server.client.engine_process import EngineProcesses
from core.server.client.in_flight import InFlight
from core.server.client.job import Job
from core.server.client.metrics import Metrics
from core.server.client.queue_limit import QueueLimit
from core.server.client.weights_state import WeightsState

logger = logging.getLogger(__name__)

SHUTTING_DOWN = "the server is shutting down"
_QUEUE_FULL = "The request queue is full."


class Dispatcher:
    """The routes' way to the engine. It limits the queue and tracks the open jobs, whose sequences are `in_flight`."""

    def __init__(self, engine: EngineProcesses, layout: Layout, max_running: int, max_queued: int | None) -> None:
        """`max_running` limits each DP rank's running sequences; `max_queued` limits the queue over all ranks."""
        self.metrics = Metrics()
        self.controls = Controls(engine, layout)
        self.weights = WeightsState()
        self.on_close: Callable[[], None] = lambda: None
        """A callback for when the dispatcher stops accepting requests, on a failure or a drain."""
        self._engine = engine
        self._layout = layout
        self._max_running = max_running
        self._dp_ranks = layout.replicas * layout.attention_dp
        self._max_queued = max_queued
        self._queue_limit = QueueLimit(max_queued or 0)
        self._on_trial: dict[Job, None] = {}
        """The jobs that have been sent to the engine but may yet overfill the queue, oldest first."""
        self.in_flight = InFlight(engine, layout, self.metrics, self._queue_limit)
        self._unfinished = self.in_flight.unfinished
        self._jobs = 0
        """The number of open jobs. A job stays open until its response is written, which a slow client delays."""
        self._drained: asyncio.Event | None = None
        """None until a drain begins; then an event that is set when the last open job ends."""
        self._failure: RequestError | None = None
        self._vocabulary_sent = False
        self.unloaded_adapters: set[int] = set()
        """The ids of the LoRA adapters that have been unloaded, which a request may have chosen just before."""

    async def run(self) -> NoReturn:
        """Receive and handle the engine's events forever. If the engine fails, fail all open requests and raise."""
        try:
            while True:
                await self._handle_events()
        except CoreError as error:
            self.fail(str(error))
            raise

    async def try_model(self, vocab_size: int) -> None:
        """Find out whether the model can answer anything, for `health`. Call this before `run`."""
        self.in_flight.health.start(vocab_size)
        while self.in_flight.health.is_trying:
            await self._handle_events()

    async def _handle_events(self) -> None:
        for event in await self._engine.receive():
            if isinstance(event, StepOutput):
                self.in_flight.deliver(event, self.weights.version)
            elif isinstance(event, Status):
                self.metrics.statuses[event.dp_rank] = event
            elif isinstance(event, ControlReply):
                self.controls.deliver(event)
            elif isinstance(event, HandoffEvent) and self.in_flight.handoffs:
                self.in_flight.handoffs.observe(event)
        self._decide_trials()

    def fail(self, cause: str) -> None:
        """End every open request with a 503 error, and reject new ones. If called again, the first cause is kept."""
        self._failure = self._failure or RequestError(cause, status=503)
        self.on_close()
        self.fail_open_requests(self._failure)
        self.controls.fail(self._failure)

    def fail_open_requests(self, failure: RequestError) -> None:
        for each in self._unfinished.values():
            each.job.wake(failure)

    @property
    def open_sequences(self) -> int:
        return len(self._unfinished)

    async def drain(self, timeout: float) -> None:
        """Reject new requests, and wait up to `timeout` seconds for the open ones to finish."""
        self._drained = asyncio.Event()
        self.on_close()
        if self._jobs:
            logger.info("Stopping: %d open requests get %g s to finish", self._jobs, timeout)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._drained.wait(), timeout)

    def check_open(self) -> None:
        """Raise a 503 `RequestError` if the engine has failed or the server is draining."""
        if self._failure or self._drained:
            raise RequestError(str(self._failure or SHUTTING_DOWN), status=503)

    def check_capacity(self, sequences: int) -> None:
        """Raise `RequestError` if the server is closed, or this many more sequences would overflow the queue.

        Sequences are counted here as they arrive, because the engine's status reports would lag behind a burst.
        """
        self.check_open()
        self.weights.check_usable()
        if self._max_queued is None:
            return
        if sequences > (most := self._max_running * self._dp_ranks + self._max_queued):
            # This request can never fit, so it gets a 400: a client would retry a 503 forever.
            message = f"prompts times n is {sequences}, but at most {most} sequences may be running and queued"
            raise RequestError(f"{message} (--max-running-requests, --max-queued-requests); split the request", "n")
        if not self._unfinished:
            return  # Nothing is in flight, even if stale status reports still show a queue.
        # A DP rank that has queued requests, as when its KV pool is full, can run no more than it is running now.
        saturated = [max(each.running, 1) for each in self.metrics.statuses.values() if each.queued]
        capacity = sum(saturated) + self._max_running * (self._dp_ranks - len(saturated))
        if len(self._unfinished) + sequences > capacity + self._max_queued:
            self.metrics.refused += 1
            raise RequestError(_QUEUE_FULL, status=503)

    def send_vocabulary(self, vocabulary: Vocabulary) -> None:
        """Send the vocabulary to every replica, once. The engine needs it before the first request with a grammar."""
        for replica in range(0 if self._vocabulary_sent else self._layout.replicas):
            self._engine.send(replica, [vocabulary])
        self._vocabulary_sent = True

    @contextmanager
    def running(self, job: Job) -> Iterator[None]:
        """Submit a job's sequences to the engine. On exit, as after a disconnect, abort any that are unfinished."""
        self.check_capacity(len(job.generations))
        if any(each.request.adapter in self.unloaded_adapters for each in job.generations):
            raise RequestError("the request's LoRA adapter has just been unloaded", "lora_path")
        self._jobs += 1
        try:
            self.in_flight.start(job)
            if self._max_queued is None or len(self._unfinished) <= self._max_queued:
                job.accept()
            else:
                self._on_trial[job] = None
            yield
        finally:
            self._on_trial.pop(job, None)
            self.in_flight.drop(job.request_ids, "error" if self._failure else "abort")
            self._jobs -= 1
            if self._drained and not self._jobs:
                self._drained.set()

    def uses_adapter(self, adapter_id: int) -> bool:
        """Whether any unfinished sequence uses this LoRA adapter."""
        return any(each.generation.request.adapter == adapter_id for each in self._unfinished.values())

    def abort(self, name: str | None) -> None:
        """Abort the sequences whose `rid` is `name`, or all of them if it is None. Each returns its output so far."""
        chosen = {key: each for key, each in self._unfinished.items() if name in (None, each.name)}
        for each in chosen.values():
            each.generation.finish("abort")
            each.job.wake()
        self.in_flight.drop(chosen, "abort")
        self._decide_trials()

    def end(self, request_id: int, failure: str | None) -> None:
        """End a sequence for its handoff's sake: with a 503 if there is a `failure`, or else with no more output."""
        if entry := self._unfinished.get(request_id):
            if not failure:
                entry.generation.finish("length")
            entry.job.wake(RequestError(failure, status=503) if failure else None)
            self.in_flight.drop([request_id], "error" if failure else "done")
            self._decide_trials()

    async def flush_cache(self) -> Flushed | None:
        """Flush every prefix cache. Return the answer of the fullest pools, or None if a request may hold KV."""
        while not self._failure and (not self._unfinished or self.weights.pause in ("abort", "retract")):
            answers = [each for each in await self.controls.run(Flush()) if isinstance(each, Flushed)]
            # An engine also refuses while it finishes a step for a request that has already ended, so retry.
            if all(each.done for each in answers):
                return min(answers, key=lambda each: (each.free_tokens, each.free_state_slots or 0))
        if self._failure:
            raise self._failure
        return None

    def _decide_trials(self) -> None:
        """Accept each job on trial that is now sure of a place in the queue, and refuse each that is sure of none."""
        if not self._on_trial:
            return
        for job, has_place in list(self._queue_limit.decide(self._on_trial, self._unfinished.values())):
            del self._on_trial[job]
            if has_place:
                job.accept()
                continue
            self.in_flight.drop(job.request_ids, "refused")
            if self._jobs > 1:
                self.metrics.refused += 1
                job.wake(RequestError(_QUEUE_FULL, status=503))
            else:
                message = "these sequences do not fit the KV pool and the queue (--max-queued-requests) together"
                job.wake(RequestError(f"{message}; split the request", "n"))
