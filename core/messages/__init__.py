"""Messages between the frontend and the engine. They are the same objects in one process and over ZeroMQ."""

from core.messages.commands import Abort, Command, Media, Request, Vocabulary
from core.messages.control import Control, ControlReply, Flush, Flushed
from core.messages.endpoints import Rendezvous, addresses, probe_note
from core.messages.events import (
    Alive,
    Details,
    Event,
    Failed,
    FinishReason,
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
    "Control",
    "ControlReply",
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
