"""Messages between the frontend and the engine. They are the same objects in one process and over ZeroMQ."""

from core.messages.commands import Abort, Command, Flush, Media, Request, Vocabulary
from core.messages.endpoints import Rendezvous, addresses, probe_note
from core.messages.events import (
    Alive,
    Details,
    Event,
    Failed,
    FinishReason,
    Flushed,
    Logprob,
    PackedTop,
    Ready,
    Status,
    StepOutput,
)

__all__ = [
    "Abort",
    "Alive",
    "Command",
    "Details",
    "Event",
    "Failed",
    "FinishReason",
    "Flush",
    "Flushed",
    "Logprob",
    "Media",
    "PackedTop",
    "Ready",
    "Rendezvous",
    "Request",
    "Status",
    "StepOutput",
    "Vocabulary",
    "addresses",
    "probe_note",
]
