"""What the engine sends back to the frontend."""

from typing import Literal

from msgspec import Struct, field

FinishReason = Literal["stop", "length", "abort"]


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

    dp_rank: int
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


Event = StepOutput | Status | Alive | Flushed | Ready | Failed
