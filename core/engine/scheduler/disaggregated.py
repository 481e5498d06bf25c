"""The schedulers of a prefill worker and a decode worker. `core.messages.handoff` describes how the two cooperate.

The prefill worker stops short of a prompt's last token, and the decode worker computes it as if all before were a
prefix cache hit. So only caches move: sampling, grammars and any speculative worker start as on a plain server.
"""

from collections import deque
from collections.abc import Iterable
from typing import Any, Protocol

from core.engine.cache.placement import Placement
from core.engine.scheduler.scheduler import Running, Scheduler
from core.engine.scheduler.waiting import Sequence
from core.engine.step import Admission, Chunk, Ints, Step, StepResult
from core.messages import Request, StepOutput


class Sender(Protocol):
    """What a prefill worker's scheduler needs of the threads that serve KV to decode workers."""

    def open(self, request: Request) -> None:
        """Expect reads of a request that has been admitted."""

    def publish(self, request: Request, placement: Placement, cached_tokens: int) -> None:
        """Let more of a request be read. The device has finished writing it."""

    def close(self, request: Request) -> None:
        """Stop reading a request's pages, since they are about to be released."""


class Receiver(Protocol):
    """What a decode worker's scheduler needs of the threads that read KV from prefill workers."""

    def open(self, request: Request, placement: Placement | None) -> None:
        """Await the KV of a request that has been admitted. Without a `placement`, the prefix cache had it all."""

    def arrivals(self) -> Iterable[tuple[int, int]]:
        """Return each request whose KV has now arrived on every rank, as its id and its `Source.cached_tokens`."""

    def close(self, request: Request) -> None:
        """Stop writing to a request's pages, since they are about to be released."""


class PrefillScheduler(Scheduler):
    """Prefills each request up to its handoff. The request then keeps its pages, unchanged, until it is aborted."""

    def __init__(self, sender: Sender, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._sender = sender

    def commit(self, result: StepResult, faults: Ints) -> StepOutput:
        chunks = self._in_flight[0].chunks
        output = super().commit(result, faults)
        for chunk in chunks:
            if (running := self._admitted(chunk.request_index)) and (handoff := running.sequence.request.handoff):
                placement = self.groups.placement(chunk.request_index, handoff.length)
                computed = placement.partial(chunk.stop, self._page_size)
                self._sender.publish(running.sequence.request, computed, running.sequence.cached_tokens)
        return output

    def _computed_from(self, sequence: Sequence) -> int:
        """Leave a chunk to run even after a full hit, since only a chunk puts a state in the request's own slot."""
        handoff = sequence.request.handoff
        return max(handoff.length - 1, 0) if handoff else super()._computed_from(sequence)

    def _admit(self) -> Admission | None:
        admission = super()._admit()
        if admission and self._prefilling and self._prefilling.sequence.request.handoff:
            self._sender.open(self._prefilling.sequence.request)
        return admission

    def _next_chunk(self, budget: int) -> Chunk | None:
        assert self._prefilling is not None
        if (handoff := self._prefilling.sequence.request.handoff) is None:
            return super()._next_chunk(budget)
        left = handoff.length - int(self._table.scheduled[self._prefilling.request_index])
        chunk = super()._next_chunk(min(budget, left)) if left else None
        if not left or (chunk and chunk.stop == handoff.length):
            self._prefilling = None
        return chunk

    def _end(self, request_id: int) -> None:
        self._sender.close(self._running[request_id].sequence.request)
        super()._end(request_id)


class DecodeScheduler(Scheduler):
    """Admits each request with all of its prompt's pages, and runs it once the prefill worker's KV has filled them.

    A request that is preempted, or retried after a fault, is computed here from then on.
    """

    def __init__(self, receiver: Receiver, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._receiver = receiver
        self._awaited: set[int] = set()
        """The ids of the requests that are to get their KV from a prefill worker once they are admitted."""
        self._arrived: deque[Running] = deque()
        """The requests that have their KV, and wait to compute the rest of their prompt."""

    def add(self, request: Request) -> None:
        super().add(request)
        if request.handoff:
            self._awaited.add(request.id)

    def abort(self, request_id: int) -> None:
        super().abort(request_id)
        self._awaited.discard(request_id)

    def schedule(self) -> Step | None:
        for request_id, cached_tokens in self._receiver.arrivals():
            running = self._running[request_id]
            sequence = running.sequence
            assert sequence.request.handoff is not None
            # Until now the pages did not count as computed, so an abort could not put them in the prefix cache.
            self._table.scheduled[running.request_index] = sequence.request.handoff.length
            sequence.cached_tokens = max(sequence.cached_tokens, cached_tokens)
            self._arrived.append(running)
        return super().schedule()

    def _choose_prefill(self, admissions: list[Admission]) -> bool:
        if self._arrived:
            self._prefilling = self._arrived.popleft()
        while not self._prefilling:
            if not super()._choose_prefill(admissions):
                return False
            self._await_kv()
        return True

    def _await_kv(self) -> None:
        """Set the request that was just admitted aside, if a prefill worker is to compute some of it."""
        running = self._prefilling
        assert running is not None
        request, request_index = running.sequence.request, running.request_index
        if request.id not in self._awaited or not request.handoff:
            return
        self._awaited.remove(request.id)
        placement = None
        if (length := request.handoff.length) > self._table.scheduled[request_index]:
            self.groups.skip_to(request_index, length)
            placement = self.groups.placement(request_index, length, running.prefix_lock.page_count)
            self._prefilling = None
        self._receiver.open(request, placement)

    def _end(self, request_id: int) -> None:
        self._receiver.close((running := self._running[request_id]).sequence.request)
        if running in self._arrived:
            self._arrived.remove(running)
        super()._end(request_id)
