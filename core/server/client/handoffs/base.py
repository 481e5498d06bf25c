"""`Handoffs`, the interface between the dispatcher and the frontend of a prefill or decode worker."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol

from core.messages import Command, Request
from core.messages.handoff import HandoffEvent
from core.planning.solve.features.pairing import Profile, differences

Send = Callable[[Command], None]
"""Sends a command to the replica that a request was routed to."""
_MAX_NAMED = 4


class Sequences(Protocol):
    """What a worker's frontend needs of the dispatcher."""

    def end(self, request_id: int, failure: str | None) -> None:
        """End a sequence, with a 503 if there is a `failure`. This calls `Handoffs.close`."""

    def check_open(self) -> None:
        """Raise a `RequestError` if the server takes no more requests."""


class Handoffs(ABC):
    """Takes each sequence from the dispatcher, and runs it in the engine in step with the other worker."""

    def __init__(self, sequences: Sequences, timeout: float) -> None:
        self.profile: Profile | None = None
        """What this worker's KV depends on. It is set once the model has loaded."""
        self._sequences = sequences
        self._timeout = timeout

    @abstractmethod
    def open(self, request: Request, send: Send) -> None:
        """Start a sequence's handoff. Raises `RequestError` if another sequence has its room."""

    @abstractmethod
    def observe(self, event: HandoffEvent) -> None:
        """Pass an event of the engine on to the other worker."""

    @abstractmethod
    def close(self, request_id: int) -> None:
        """Forget a sequence that has ended. If its handoff has not, tell the other worker. An unknown id is ignored."""

    @abstractmethod
    def stop(self) -> None:
        """Close every connection to other workers, which then fail the requests that they share with this one."""


def refusal(prefill: Profile, decode: Profile) -> str | None:
    """Say why two workers cannot serve together, or return None if they can."""
    if not (found := differences(prefill, decode)):
        return None
    more = f"; and {len(found) - _MAX_NAMED} more" if len(found) > _MAX_NAMED else ""
    return f"the workers do not match: {'; '.join(str(each)[:400] for each in found[:_MAX_NAMED])}{more}"
