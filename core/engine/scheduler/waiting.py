"""The scheduler's state of each request, and the queue in which requests wait for admission."""

import time
from bisect import bisect_left, insort
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter

from core.engine.step import Ints
from core.messages import Request


@dataclass(slots=True, eq=False)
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
    loaded_tokens: int = 0
    """How many tokens the host tier has added to the request's hit."""
    preemptions: int = 0
    saw_nan: bool = False
    """Whether the request's logits were once not finite. If so, it neither uses the prefix cache nor adds to it."""
    overtaken: int = 0
    """How many later requests were admitted while this one, at the head of the queue, had no slot for its adapter."""


_URGENCY = attrgetter("urgency")
_LOOKAHEAD = 256


class WaitingQueue:
    """The waiting requests, ordered by priority and then by arrival. A preempted request regains its place."""

    def __init__(self, has_slot: Callable[[int], bool], patience: int) -> None:
        """`has_slot` says whether a LoRA adapter can run now. Up to `patience` requests overtake one whose cannot."""
        self._has_slot = has_slot
        self._patience = patience
        self._by_id: dict[int, Sequence] = {}
        self._ordered: list[Sequence] = []
        """The most urgent comes last."""

    def __len__(self) -> int:
        return len(self._ordered)

    @property
    def first(self) -> Sequence | None:
        """The most urgent request."""
        return self._ordered[-1] if self._ordered else None

    def next_admissible(self) -> Sequence | None:
        """Return the request to admit next: the first or, while its adapter has no slot, one of the same priority.

        Overtaking keeps batches full when there are more adapters than slots. It is limited, so that a slot drains.
        """
        if (first := self.first) is None or self._has_slot(first.request.adapter):
            return first
        for each in islice(reversed(self._ordered), _LOOKAHEAD if first.overtaken < self._patience else 0):
            if each.request.priority == first.request.priority and self._has_slot(each.request.adapter):
                return each
        return None

    def take(self, sequence: Sequence) -> None:
        """Remove a request that is being admitted."""
        self._ordered[-1].overtaken += sequence is not self._ordered[-1]
        self.discard(sequence.request.id)

    def add(self, sequence: Sequence) -> None:
        self._by_id[sequence.request.id] = sequence
        insort(self._ordered, sequence, key=_URGENCY)

    def discard(self, request_id: int) -> None:
        if sequence := self._by_id.pop(request_id, None):
            del self._ordered[bisect_left(self._ordered, sequence.urgency, key=_URGENCY)]
