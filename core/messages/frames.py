"""Frames the messages between workers: a length, then MessagePack, which is decoded only into the expected struct."""

import struct
from typing import TypeVar

import msgspec

HEADER = struct.Struct("!4sI")
_MAGIC = b"core"
_MAX_BYTES = 2**20

_Message = TypeVar("_Message")


class ProtocolError(OSError):
    """The other end of a connection sent what no worker would."""


def frame(message: msgspec.Struct) -> bytes:
    payload = msgspec.msgpack.encode(message)
    return HEADER.pack(_MAGIC, len(payload)) + payload


def payload_size(header: bytes | bytearray) -> int:
    """Check a frame's header, and return the size of its payload."""
    magic, size = HEADER.unpack(header)
    if magic != _MAGIC:
        raise ProtocolError("it does not speak core's KV transfer protocol")
    if size > _MAX_BYTES:
        raise ProtocolError(f"it sent a message of {size:,} bytes, and the limit is {_MAX_BYTES:,}")
    return int(size)


def decode(payload: bytes | bytearray, decoder: msgspec.msgpack.Decoder[_Message]) -> _Message:
    try:
        return decoder.decode(payload)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProtocolError(f"it sent an invalid message: {str(error)[:200]}") from error


def cause(error: BaseException) -> str:
    """Say in a few words why a connection failed."""
    if isinstance(error, TimeoutError):
        return "it did not answer in time (--disaggregation-timeout)"
    if isinstance(error, ConnectionRefusedError):
        return "the connection was refused"
    if isinstance(error, EOFError | ConnectionError):
        return "the connection was closed"
    return str(error) or type(error).__name__
