"""The sequences that are in the engine: where each one runs, what each step gives it, and how it ends."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from core.errors import RequestError
from core.messages import Abort, Command, Details, Request, StepOutput
from core.plan import Layout
from core.server.client import request_log
from core.server.client.engine_process import EngineProcesses
from core.server.client.handoffs.base import Handoffs
from core.server.client.job import Job
from core.server.client.metrics import Metrics, Outcome
from core.server.client.model_health import ModelHealth
from core.server.client.queue_limit import QueueLimit
from core.server.client.router import Router
from core.text.generation import Generation

logger = logging.getLogger(__name__)

SERVER_FAULT = "the server failed; its log has the cause"


@dataclass(slots=True)
class Entry:
    """A sequence that has been sent to the engine and has not finished."""

    generation: Generation
    job: Job
    name: str
    dp_rank: int
    has_started: bool = False
    """Whether the engine has admitted the sequence, and run a chunk of its prompt."""
    has_first_token: bool = False
    """Whether the first token has arrived, so that the time to first token is recorded only once."""


class InFlight:
    """Routes sequences to DP ranks, passes each step's output to their jobs, and records them in the metrics."""

    def __init__(self, engine: EngineProcesses, layout: Layout, metrics: Metrics, queue_limit: QueueLimit) -> None:
        dp_ranks = layout.replicas * layout.attention_dp
        self.unfinished: dict[int, Entry] = {}
        """By request id."""
        self.health = ModelHealth(dp_ranks, self._send_to_rank)
        self.handoffs: Handoffs | None = None
        """On a prefill or decode worker, what passes each sequence to the engine."""
        self._engine = engine
        self._layout = layout
        self._metrics = metrics
        self._queue_limit = queue_limit
        self._router = Router(dp_ranks)
        self._last_steps = [0.0] * dp_ranks

    def start(self, job: Job) -> None:
        """Send each of a job's sequences to a DP rank. They must be dropped later, even if this raises."""
        commands: defaultdict[int, list[Request]] = defaultdict(list)
        for generation, name in zip(job.generations, job.names, strict=True):
            request = generation.request
            dp_rank = self._router.route(request.prompt, request.cache_namespace)
            self.unfinished[request.id] = Entry(generation, job, name, dp_rank)
            replica, group = divmod(dp_rank, self._layout.attention_dp)
            commands[replica].append(replace(request, group=group))
        for replica, own in commands.items():
            self._submit(replica, own)

    def deliver(self, step: StepOutput, weight_version: str) -> None:
        """Pass one step's tokens to their generations, and record the latency metrics."""
        now, dp_rank, decodes, decoded = time.monotonic(), None, 0, 0
        for request_id in step.tokens.keys() | step.details.keys():
            if entry := self.unfinished.get(request_id):
                dp_rank, tokens, details = entry.dp_rank, step.tokens.get(request_id, []), step.details.get(request_id)
                entry.has_started = True
                if tokens and not (details and details.prefilled):
                    decodes, decoded = decodes + 1, decoded + len(tokens)
                elif details and (tokens or details.embedding) and not entry.has_first_token:
                    entry.has_first_token = True
                    self._metrics.record_first_token(entry.job.streaming, now - entry.job.arrived, details.queued_s)
                self._advance(entry, tokens, details, weight_version, step.draft_tokens)
        if dp_rank is not None:
            self._queue_limit.record_room(dp_rank, step.full_at)
            if step.tokens or any(each.embedding for each in step.details.values()):
                self.health.record_success(dp_rank)
            # Every sequence that decodes in a step was also in the previous step, so one interval applies to all.
            if decodes:
                self._metrics.inter_token.add((now - self._last_steps[dp_rank]) * decodes / decoded, decoded)
            self._last_steps[dp_rank] = now
        self.health.read_trials(step)

    def drop(self, request_ids: Iterable[int], outcome: Outcome) -> None:
        """Stop tracking these sequences, and send the engine an abort for each, since it is still running them."""
        aborts: defaultdict[int, list[Command]] = defaultdict(list)
        for request_id in request_ids:
            if request_id in self.unfinished:
                aborts[self._forget(request_id, outcome) // self._layout.attention_dp].append(Abort(request_id))
        for replica, own in aborts.items():
            self._engine.send(replica, own)

    def _submit(self, replica: int, requests: list[Request]) -> None:
        if self.handoffs is None:
            self._engine.send(replica, list(requests))
            return
        for request in requests:
            self.handoffs.open(request, lambda command: self._engine.send(replica, [command]))

    def _send_to_rank(self, dp_rank: int, requests: list[Request]) -> None:
        replica, group = divmod(dp_rank, self._layout.attention_dp)
        self._engine.send(replica, [replace(each, group=group) for each in requests])

    def _advance(
        self, entry: Entry, tokens: list[int], details: Details | None, weight_version: str, draft_tokens: int
    ) -> None:
        """Add a step's tokens to one sequence, wake its job if there is output to send, and end it if it is done."""
        request_id = entry.generation.request.id
        try:
            entry.generation.add(tokens, details, weight_version, draft_tokens)
        except Exception:
            logger.exception(
                "A request's tokens could not be turned into text", extra={"request_id": entry.job.request_id}
            )
            entry.job.wake(RequestError(SERVER_FAULT, status=500))
            self.drop([request_id], "error")
            return
        if details and details.failure:
            if details.server_fault:
                self.health.record_failure(entry.dp_rank, details.failure)
            entry.job.wake(RequestError(details.failure, status=500 if details.server_fault else 400))
            self._forget(request_id, "error")
        elif entry.generation.finished:
            entry.job.wake()
            if details and details.finish_reason:
                self._forget(request_id, "done")
            else:
                self.drop([request_id], "done")
        elif entry.job.streaming:
            entry.job.wake()

    def _forget(self, request_id: int, outcome: Outcome) -> int:
        """Stop tracking a sequence, record it in the metrics and the request log, and return its DP rank."""
        entry = self.unfinished.pop(request_id)
        self._router.release(entry.dp_rank)
        if self.handoffs:
            self.handoffs.close(request_id)
        if entry.has_started:
            self._queue_limit.record_room(entry.dp_rank, None)
        seconds = time.monotonic() - entry.job.arrived
        self._metrics.record_end(entry.job.streaming, seconds, outcome, entry.generation.totals)
        request_log.ended(entry.job, entry.name, outcome, seconds)
        return entry.dp_rank
