"""The scheduler of an embedding model or a cross-encoder, which packs whole texts end to end into steps.

Nothing is decoded, so a text needs its KV pages only during its own step, and every step may use the whole pool.
"""

import heapq
import itertools
import time
from collections import deque
from dataclasses import asdict, dataclass

import numpy as np
from numpy.typing import NDArray

from core.engine.scheduler.totals import Totals
from core.engine.step import PackedStep
from core.messages import Details, Request, Status, StepOutput
from core.plan import Plan

_NOT_FINITE = "the model's output was not finite: its weights may be damaged, or its numbers may overflow their type"


@dataclass(slots=True)
class _Text:
    request: Request
    arrived: float
    queued_s: float = 0.0


class PackingScheduler:
    """Fills each step with texts in order of priority and arrival, without padding.

    A text that is longer than a step, which only a causal model can be given, runs alone in consecutive steps.
    """

    def __init__(self, plan: Plan) -> None:
        self._page_size = plan.kv.page_size
        self._pages = plan.kv.tokens // plan.kv.page_size
        self._chunk_size = plan.chunk_size
        self._max_sequences = plan.max_sequences
        self._arrivals = itertools.count()
        self._order: list[tuple[int, int, int]] = []
        """A heap of negated priority, arrival and id. An aborted request's entry stays until it comes up."""
        self._waiting: dict[int, _Text] = {}
        self._running: dict[int, _Text] = {}
        self._unfinished: tuple[_Text, int] | None = None
        """The long text that the last step left partly computed, and how many of its tokens have been scheduled."""
        self._in_flight: deque[list[_Text]] = deque()
        """The texts that end in each step that has not been committed."""
        self._is_dirty = False
        self._totals = Totals()

    @property
    def idle(self) -> bool:
        return not (self._waiting or self._running or self._in_flight)

    def status(self, dp_rank: int) -> Status:
        held = sum(len(each.request.prompt) for each in self._running.values())
        return Status(
            dp_rank=dp_rank,
            running=len(self._running),
            queued=len(self._waiting),
            used_tokens=min(held, self._pages * self._page_size),
            used_state_slots=0,
            snapshots=0,
            **asdict(self._totals),
        )

    def add(self, request: Request) -> None:
        self._waiting[request.id] = _Text(request, time.monotonic())
        heapq.heappush(self._order, (-request.priority, next(self._arrivals), request.id))

    def abort(self, request_id: int) -> None:
        """Drop a waiting or running request. An unknown id is ignored."""
        self._waiting.pop(request_id, None)
        self._running.pop(request_id, None)
        if self._unfinished and self._unfinished[0].request.id == request_id:
            self._unfinished = None

    def schedule(self) -> PackedStep | None:
        """Build the next step, or return None if no text is waiting."""
        texts, start = ([self._unfinished[0]], self._unfinished[1]) if self._unfinished else (self._admit(), 0)
        if not texts:
            return None
        stop = start + self._chunk_size
        is_last = len(texts[0].request.prompt) <= stop
        self._unfinished = None if is_last else (texts[0], stop)
        self._in_flight.append(texts if is_last else [])
        pieces = [each.request.prompt[start:stop] for each in texts]
        counts = np.fromiter(map(len, pieces), np.int32, len(pieces))
        zeroes_pages = self._is_dirty and not start
        self._is_dirty &= not zeroes_pages
        return PackedStep(
            tokens=np.fromiter(itertools.chain.from_iterable(pieces), np.int32, counts.sum()),
            counts=counts,
            second_segments=np.array([each.request.second_segment for each in texts], np.int32),
            start=start,
            is_last=is_last,
            zeroes_pages=zeroes_pages,
        )

    def commit(self, vectors: NDArray[np.float32]) -> StepOutput:
        """Return the output of the oldest step in flight, given a vector for each text that ends in it."""
        details, finite = {}, np.asarray(np.isfinite(vectors).all(axis=1)).tolist()
        for text, vector, is_finite in zip(self._in_flight.popleft(), vectors, finite, strict=True):
            self._is_dirty |= not is_finite
            if self._running.pop(text.request.id, None):
                details[text.request.id] = (
                    Details(prefilled=True, queued_s=text.queued_s, finish_reason="stop", embedding=vector.tobytes())
                    if is_finite
                    else Details(finish_reason="abort", failure=_NOT_FINITE, server_fault=True)
                )
        return StepOutput({}, details)

    def _admit(self) -> list[_Text]:
        """Take as many of the first waiting texts as fit in a step, and at least one."""
        texts: list[_Text] = []
        tokens, pages, now = 0, 0, time.monotonic()
        while self._order and len(texts) < self._max_sequences:
            if text := self._waiting.get(request_id := self._order[0][2]):
                length = len(text.request.prompt)
                pages += -(-length // self._page_size)
                if texts and (tokens + length > self._chunk_size or pages > self._pages):
                    break
                tokens += length
                text.queued_s = now - text.arrived
                self._running[request_id] = self._waiting.pop(request_id)
                texts.append(text)
            heapq.heappop(self._order)
        self._totals.prompt_tokens += tokens
        # A kernel can then take texts of one length in one call.
        return sorted(texts, key=lambda each: len(each.request.prompt), reverse=True)
