"""What the frontend and the engine of a prefill or decode worker tell each other about a request's KV.

A handoff goes in this order. The frontends pass each message on to the other worker, by `core.messages.bootstrap`.

1. The decode engine admits the request, allocates its pages, and says `Reserved`.
2. Only then does the prefill engine get the request. So neither worker holds pages while it waits for the other's.
3. After each chunk, the prefill engine says `Computed`, which reaches the decode engine as `Fetch`.
4. The decode ranks read what is new from the prefill ranks, while those compute the next chunk.
5. The decode engine says `Received`, and the prefill frontend releases the pages by an `Abort`.
"""

from typing import Annotated

from msgspec import Meta, Struct

Host = Annotated[str, Meta(max_length=255)]
Port = Annotated[int, Meta(ge=1, le=65535)]
Length = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Ticket = Annotated[bytes, Meta(max_length=32)]
Room = tuple[int, int]
"""What both workers call one sequence: the router's `bootstrap_room`, and the sequence's index in its HTTP request."""


class Handoff(Struct, frozen=True, kw_only=True):
    """The part of a `Request` that pairs it with the same request on another worker."""

    host: str
    """The prefill worker's address. `port` is its bootstrap port."""
    port: int
    room: Room
    length: int
    """How many positions the prefill worker computes. The decode worker computes the rest, which is at least one."""
    digest: bytes
    """A hash of all that the KV of those positions depends on, which must be the same on both workers."""
    ticket: bytes = b""
    """On the prefill worker, the secret that a decode rank must show to read the request's KV."""


class Source(Struct, frozen=True):
    """Where a request's KV can be read, and how much of it so far."""

    ticket: Ticket
    ranks: Annotated[list[tuple[Host, Port]], Meta(min_length=1, max_length=1024)]
    """The address of each rank of the DP-attention group. An empty host stands for the prefill worker's own."""
    length: Length
    cached_tokens: Length
    """How many of the prompt's tokens hit the prefill worker's prefix cache."""


class Reserved(Struct, frozen=True, tag=True):
    """A decode engine has allocated the pages for a request's KV."""

    id: int


class Computed(Struct, frozen=True, tag=True):
    """A prefill engine has finished a chunk of a request."""

    id: int
    source: Source


class Fetch(Struct, frozen=True, tag=True):
    """Have a decode engine read as much of a request's KV as has been computed. An unknown id is ignored."""

    id: int
    source: Source


class Received(Struct, frozen=True, tag=True):
    """A decode engine needs no more of the prefill worker. After a `failure`, it holds the request until an `Abort`."""

    id: int
    failure: str | None = None


HandoffEvent = Reserved | Computed | Received
