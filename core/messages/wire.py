"""Encodes a batch of commands for another process. Media that several requests share are sent, and held, only once."""

from collections.abc import Callable, Iterable

import msgspec
from msgspec.structs import replace

from core.messages.commands import Command, Media, Request

_decoder = msgspec.msgpack.Decoder(list[Command])


def encode_commands(commands: Iterable[Command]) -> bytes:
    """Encode commands, leaving out the data of each image or clip that an earlier command has."""
    seen: set[bytes] = set()

    def once(media: Media) -> Media:
        is_repeat = media.digest in seen
        seen.add(media.digest)
        return replace(media, data=b"") if is_repeat else media

    return msgspec.msgpack.encode(_with_media(commands, once))


def decode_commands(encoded: bytes | memoryview) -> list[Command]:
    """Decode the result of `encode_commands`. Requests that have the same image or clip share its data."""
    data: dict[bytes, bytes] = {}
    return _with_media(_decoder.decode(encoded), lambda it: replace(it, data=data.setdefault(it.digest, it.data)))


def _with_media(commands: Iterable[Command], change: Callable[[Media], Media]) -> list[Command]:
    return [
        replace(each, media=tuple(map(change, each.media))) if isinstance(each, Request) and each.media else each
        for each in commands
    ]
