"""The scheduler's state of each request, and the queue in which requests wait for admission."""

import time
from bisect import bisect_left, insort
from dataclasses import dataclass, field
from operator import attrgetter

from core.engine.step import Ints
from core.messages import Request


@dataclass(slots=True)
class Sequence:
    """A request's scheduling state. It survives preemption, unlike the request's index and pages."""

    request: Request
    urgency: tuple[int, int]
    """The priority, and then the negated order of arrival. The greatest is admitted first and preempted last."""
    seed: int
    tokens: Ints
    """The prompt and the generated tokens, as of the last time that the request joined the waiting queue."""
    next_scored: int
    """The first prompt position whose logprob is still to be computed; the prompt's length if there is none."""
    arrived: float = field(default_factory=time.monotonic)
    queued_s: float = 0.0
    cached_tokens: int = 0
    preemptions: int = 0
    saw_nan: bool = False
    """Whether the request's logits were once not finite. If so, it neither uses the prefix cache nor adds to it."""


_URGENCY = attrgetter("urgency")


class WaitingQueue:
    """The waiting requests, ordered by priority and then by arrival. A preempted request regains its place."""

    def __init__(self) -> None:
        self._by_id: dict[int, Sequence] = {}
        self._ordered: list[Sequence] = []
        """The most urgent comes last."""

    def __len__(self) -> int:
        return len(self._ordered)

    @property
    def first(self) -> Sequence | None:
        """The request to admit next."""
        return self._ordered[-1] if self._ordered else None

    def add(self, sequence: Sequence) -> None:
        self._by_id[sequence.request.id] = sequence
        insort(self._ordered, sequence, key=_URGENCY)

    def discard(self, request_id: int) -> None:
        if sequence := self._by_id.pop(request_id, None):
            del self._ordered[bisect_left(self._ordered, sequence.urgency, key=_URGENCY)]
