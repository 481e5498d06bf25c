"""What the engine is told and what it answers: the same objects in one process or over a socket."""

from typing import Literal

from msgspec import Struct, field

from core.sampling import SamplingParams

FinishReason = Literal["stop", "length", "abort"]


class Request(Struct, frozen=True, tag=True):
    """Already checked against the vocabulary and the context."""

    id: int
    prompt: list[int]
    params: SamplingParams
    max_tokens: int
    stop_tokens: list[int]


class Abort(Struct, frozen=True, tag=True):
    """Drop a request. It gets no answer, and an id that has already finished is ignored."""

    id: int


class Flush(Struct, frozen=True, tag=True):
    """Empty the prefix cache, if no request is running or waiting."""


class Logprob(Struct, frozen=True, array_like=True):
    token: int
    value: float | None
    """None for the first token of a prompt, which nothing predicts."""
    top: list[tuple[int, float]]


class Details(Struct, omit_defaults=True):
    """What a step has to say about a request besides its tokens. Most steps say nothing of most requests."""

    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    prefilled: bool = False
    """The step ran a chunk of its prompt, and did not decode it."""
    cached_tokens: int = 0
    preemptions: int = 0
    """Both are totals, sent with the first token after each admission."""
    finish_reason: FinishReason | None = None


class StepOutput(Struct, frozen=True, tag=True):
    tokens: dict[int, list[int]]
    """By request id, as are the details."""
    details: dict[int, Details]


class Flushed(Struct, frozen=True, tag=True):
    done: bool


class Ready(Struct, frozen=True, tag=True):
    kv_tokens: int
    """The pool's real size."""


class Failed(Struct, frozen=True, tag=True):
    """Start-up failed, and the engine is exiting."""

    message: str
    backend: str | None
    """The one that failed its probe, if that is the cause."""


Command = Request | Abort | Flush
Event = StepOutput | Flushed | Ready | Failed


def addresses(folder: str) -> tuple[str, str]:
    """The sockets for commands and for events."""
    return f"ipc://{folder}/commands", f"ipc://{folder}/events"
