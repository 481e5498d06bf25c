"""What the engine is told and what it answers: the same objects in one process or over a socket."""

from pathlib import Path
from typing import Literal

from msgspec import Struct, field

from core.description import Modality
from core.sampling import SamplingParams

FinishReason = Literal["stop", "length", "abort"]


class Media(Struct, frozen=True):
    """An image or a clip, ready for its tower, and the positions of the prompt that it fills."""

    kind: Modality
    start: int
    stop: int
    data: bytes
    digest: bytes


class Request(Struct, frozen=True, tag=True):
    """Already checked against the vocabulary and the context."""

    id: int
    prompt: list[int]
    params: SamplingParams
    max_tokens: int
    stop_tokens: list[int]
    group: int = 0
    """The attention group that is to run it."""
    grammar: str | None = None
    """What its text must follow, in llguidance's JSON form. The `Vocabulary` has been sent before."""
    media: tuple[Media, ...] = ()
    cache_salt: str = ""
    """It shares cached prefixes only with requests that have the same."""


class Vocabulary(Struct, frozen=True, tag=True):
    """What grammars need to know of the tokenizer. It is sent once, before the first request that has one."""

    tokens: list[bytes]
    special: list[int]
    """They stand for no text."""
    ends: list[int]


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
    queued_s: float = 0.0
    """From its arrival to its first admission. All three are totals, sent with each chunk of its prompt."""
    finish_reason: FinishReason | None = None
    failure: str | None = None
    """Why the engine aborted it."""
    server_fault: bool = False
    """The failure is the model's, not the request's."""


class StepOutput(Struct, frozen=True, tag=True):
    tokens: dict[int, list[int]]
    """By request id, as are the details."""
    details: dict[int, Details]


class Status(Struct, frozen=True, tag=True, kw_only=True):
    """Each attention group sends one when it has changed: up to ten a second, and at once on falling idle."""

    place: int
    """The group's number, counted over all replicas."""
    running: int
    queued: int
    used_tokens: int
    """Held by running requests. What is only cached does not count."""
    prompt_tokens: int
    """Of the requests that have been admitted. This and the rest are totals since start-up."""
    cached_tokens: int
    generated_tokens: int
    preemptions: int
    decodes: int
    """One for each request in each decode step."""
    decoded_tokens: int
    """What those gave. Per decode, it is the accept length."""


class Alive(Struct, frozen=True, tag=True):
    """From `Ready` on, a replica sends about one a second, busy or idle, for as long as none of its ranks is stuck."""

    replica: int


class Flushed(Struct, frozen=True, tag=True):
    """One comes from each attention group of each replica."""

    done: bool
    free_tokens: int


class Ready(Struct, frozen=True, tag=True):
    kv_tokens: int
    """The pool's real size."""


class Failed(Struct, frozen=True, tag=True):
    """Start-up failed, and the engine is exiting."""

    message: str
    backend: str | None
    """The one that failed its probe, if that is the cause."""


Command = Request | Vocabulary | Abort | Flush
Event = StepOutput | Status | Alive | Flushed | Ready | Failed


class Meeting(Struct, frozen=True, kw_only=True):
    """Where a replica's ranks find each other: in a file, or at a store that rank 0 keeps."""

    file: str | None = None
    host: str = ""
    port: int = 0
    listener: int | None = None
    """Rank 0's file descriptor of that port."""
    interface: str | None
    """The network interface for collectives."""


def probe_note(folder: str, pid: int) -> Path:
    """The file in which a rank keeps a `Failed` for the probe that it is running, in case the kernel kills it."""
    return Path(folder, f"probe{pid}")


def addresses(folder: str, replica: int) -> tuple[str, str]:
    """The sockets for a replica's commands, and for everyone's events."""
    return f"ipc://{folder}/commands{replica}", f"ipc://{folder}/events"
