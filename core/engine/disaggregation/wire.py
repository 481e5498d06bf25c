"""What a decode rank and a prefill rank send each other. A connection carries one `Read` and its reply."""

import socket
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from core.api import receive_into
from core.messages import frames
from core.messages.handoff import Length, Ticket

_Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
_Message = TypeVar("_Message")


class Part(Struct, frozen=True, array_like=True):
    """Some heads of some rows of one `Region`."""

    region: Annotated[str, Meta(max_length=512)]
    first_row: Length
    rows: _Count
    first_head: Length
    """The first head's place among the `all_heads` that the reader's ranks hold together, repeated ones included."""
    all_heads: _Count
    heads: _Count
    head_bytes: _Count

    @property
    def size(self) -> int:
        return self.rows * self.heads * self.head_bytes


class Read(Struct, frozen=True):
    """Asks for parts of a request's caches, laid end to end. They fit a staging buffer."""

    ticket: Ticket
    length: Length
    """How many positions must have been computed. This rank may finish a chunk a little after the one that said so."""
    parts: Annotated[list[Part], Meta(min_length=1)]


class Answer(Struct, frozen=True):
    """The reply to a `Read`. Unless it is a refusal, the transport follows it with the bytes."""

    refusal: Annotated[str, Meta(max_length=1024)] | None = None


READ, ANSWER = msgspec.msgpack.Decoder(Read), msgspec.msgpack.Decoder(Answer)


def receive(connection: socket.socket, decoder: msgspec.msgpack.Decoder[_Message]) -> _Message:
    receive_into(connection, memoryview(header := bytearray(frames.HEADER.size)))
    receive_into(connection, memoryview(payload := bytearray(frames.payload_size(header))))
    return frames.decode(payload, decoder)
