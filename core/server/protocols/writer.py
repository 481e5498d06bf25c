"""Writes a JSON response in pieces, so that a large one neither fills memory nor stalls other requests' streams."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
from starlette.types import Send

_PIECE_BYTES = 2**16
_YIELD_AFTER_S = 0.002
"""How long a response may hold the event loop before it yields."""
_GAP = b"\0"
"""Marks where a `LazyArray` belongs. JSON never holds this byte unescaped."""

_encode = msgspec.json.Encoder().encode


class LazyArray:
    """A JSON array whose items are rendered only as it is written.

    A top logprob takes 8 bytes as the engine sends it, but 600 as the objects of a chat response.
    """

    def __init__(self, items: Sequence[Any], render: Callable[[Any], Any] | None = None, cached: bool = False) -> None:
        """A `cached` array renders each item only once, though it is written again whenever `items` has grown."""
        self.items = items
        self._render = render
        self._cache: list[bytearray] | None = [] if cached else None
        self._cached_items = 0

    def pieces(self) -> Iterator[bytes | bytearray]:
        """Yield the array's JSON, in pieces that are each quick to make."""
        yield b"["
        yield from self._cache or ()
        start, count = self._cached_items, 32
        while items := self.items[start : start + count]:
            piece = b"," * bool(start) + _encode(list(map(self._render, items)) if self._render else items)[1:-1]
            start, count = start + len(items), max(_PIECE_BYTES * len(items) // len(piece), 1)
            if self._cache is not None:
                if not self._cache or len(self._cache[-1]) >= _PIECE_BYTES:
                    self._cache.append(bytearray())
                self._cache[-1] += piece
                self._cached_items = start
            yield piece
        yield b"]"


class BodyWriter:
    """Writes the body of one response, which may hold `LazyArray`s. It goes no faster than the client reads."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._arrays: list[LazyArray] = []
        self.encode = msgspec.json.Encoder(enc_hook=self._leave_gap).encode
        """Encode a value as JSON with gaps, which the next `write` fills."""

    @property
    def has_gaps(self) -> bool:
        return bool(self._arrays)

    async def write(self, encoded: bytes, is_last: bool = False) -> None:
        """Send all that `encode` has returned since the last call, joined in order."""
        body = encoded
        if self._arrays:
            buffer, due = bytearray(), time.monotonic() + _YIELD_AFTER_S
            for piece in self._filled(encoded):
                buffer += piece
                if len(buffer) >= _PIECE_BYTES:
                    await self._send({"type": "http.response.body", "body": bytes(buffer), "more_body": True})
                    buffer.clear()
                if time.monotonic() > due:
                    await asyncio.sleep(0)
                    due = time.monotonic() + _YIELD_AFTER_S
            body = bytes(buffer)
        await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})

    def _filled(self, encoded: bytes) -> Iterator[bytes | bytearray]:
        arrays, self._arrays = self._arrays, []
        first, *others = encoded.split(_GAP)
        yield first
        for array, following in zip(arrays, others, strict=True):
            yield from array.pieces()
            yield following

    def _leave_gap(self, value: object) -> msgspec.Raw:
        if not isinstance(value, LazyArray):
            raise NotImplementedError(f"{type(value).__name__} has no JSON form")
        self._arrays.append(value)
        return msgspec.Raw(_GAP)
