"""What the engine sends back to the frontend."""

import struct
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from core.messages.control import ControlReply
from core.messages.handoff import HandoffEvent

FinishReason = Literal["stop", "length", "abort"]

_PAIR = struct.Struct("=if")


class PackedTop(Struct, frozen=True, gc=False):
    """Top logprobs, as an int32 token and a float32 logprob for each. It reads like a list of such pairs.

    As Python objects they would take fifteen times the memory, and making or freeing them would stall other requests.
    """

    data: bytes

    def __iter__(self) -> Iterator[tuple[int, float]]:
        return _PAIR.iter_unpack(self.data)

    def __len__(self) -> int:
        return len(self.data) // _PAIR.size

    def __getitem__(self, index: int) -> tuple[int, float]:
        return list(self)[index]


class Logprob(Struct, frozen=True, array_like=True):
    """One token's logprob, and the top logprobs at its position as `(token, logprob)` pairs."""

    token: int
    value: float | None
    """The logprob. It is None for the first token of a prompt, which nothing predicts."""
    top: list[tuple[int, float]] | PackedTop
    """The engine packs these. In the output of `Engine` they are always a list."""


class Details(Struct, omit_defaults=True):
    """What a step reports about a request besides its tokens. Most steps have no details for most requests."""

    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    prefilled: bool = False
    """Whether the step ran a chunk of the request's prompt, rather than decoding it."""
    cached_tokens: int = 0
    preemptions: int = 0
    queued_s: float = 0.0
    """Seconds from arrival to first admission. Like the two totals above, it is sent with each prompt chunk."""
    finish_reason: FinishReason | None = None
    failure: str | None = None
    """Why the engine aborted the request, if it did."""
    server_fault: bool = False
    """Whether `failure` is the model's fault rather than the request's."""
    embedding: bytes = b""
    """The float32 vector of an embedding model, or the one score of a cross-encoder."""

    def unpack(self) -> None:
        """Turn all packed top logprobs into lists."""
        for entries in (self.logprobs, self.prompt_logprobs):
            entries[:] = [replace(each, top=list(each.top)) for each in entries]


class StepOutput(Struct, frozen=True, tag=True):
    """The output of one step."""

    tokens: dict[int, list[int]]
    """The new tokens by request id. `details` has the same kind of key."""
    details: dict[int, Details]
    full_at: int | None = None
    """The number of running requests, if there is no room for the next waiting one. Otherwise None."""
    draft_tokens: int = 0
    """The number of draft tokens that were proposed for each decoding request."""


class Status(Struct, frozen=True, tag=True, kw_only=True):
    """A DP-attention group's load and totals. It is sent on change: up to ten times a second, and at once when idle."""

    dp_rank: int
    """The DP rank of the sending group, counted over all replicas."""
    running: int
    queued: int
    used_tokens: int
    """The KV cache tokens that running requests hold. Evictable pages of the prefix cache do not count."""
    used_state_slots: int
    """The slots of recurrent state that running requests hold, with those of the snapshots that they are writing."""
    snapshots: int
    """The snapshots of recurrent state that can be hit or evicted."""
    prompt_tokens: int
    """The prompt tokens of all admitted requests. This field and those below are totals since start-up."""
    cached_tokens: int
    generated_tokens: int
    preemptions: int
    decodes: int
    """The number of decodes: one for each request in each decode step."""
    decoded_tokens: int
    """The tokens that decodes produced. Divided by `decodes`, this is the accept length."""
    host_cached_tokens: int = 0
    """Those of `cached_tokens` that came from the host tier."""
    host_written_tokens: int = 0
    host_loaded_tokens: int = 0
    """The tokens loaded from the host tier, for new requests and for preempted ones."""
    host_used_tokens: int = 0
    """The tokens that the host tier holds now."""


class Alive(Struct, frozen=True, tag=True):
    """A replica's heartbeat. From `Ready` on it comes about once a second, busy or idle, unless a rank is stuck."""

    replica: int


class Ready(Struct, frozen=True, tag=True):
    """A replica has finished start-up, and takes requests."""

    kv_tokens: int
    """The KV pool's real size in tokens, which the plan could only estimate on a GPU."""


class Failed(Struct, frozen=True, tag=True):
    """Start-up failed, and the engine is exiting."""

    message: str
    backend: str | None
    """The backend that failed its probe, as `KIND:NAME`, if that is the cause."""


Event = StepOutput | Status | Alive | ControlReply | HandoffEvent | Ready | Failed
