"""The connection between the frontends of a decode worker and a prefill worker."""

import asyncio

import msgspec

from core.messages import frames
from core.messages.bootstrap import Hello, Message, Ping
from core.messages.frames import ProtocolError
from core.planning.solve.features.pairing import Profile

LINK_ERRORS = (OSError, EOFError)
"""What a link raises when the other worker is gone, is silent for too long, or breaks the protocol."""
_PING_INTERVAL_S = 0.5
_MAX_UNSENT_BYTES = 2**26
_DECODER: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


class Link:
    """Carries framed messages and heartbeats. It opens with this worker's `Hello`."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, profile: Profile, timeout: float
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._timeout = timeout
        self.send(Hello(dict(profile)))
        self._ping()

    def send(self, message: Message) -> None:
        """Queue a message. On a broken link this does nothing, and `receive` reports the failure."""
        if self._writer.transport.is_closing():
            return
        self._writer.write(frames.frame(message))
        if self._writer.transport.get_write_buffer_size() > _MAX_UNSENT_BYTES:
            self._writer.transport.abort()

    async def greeting(self) -> Profile:
        """Wait for the other worker's `Hello`, and return its profile."""
        if not isinstance(hello := await self._read(), Hello):
            raise ProtocolError("it did not begin with a greeting")
        return hello.profile

    async def receive(self) -> Message:
        """Wait for a message other than a heartbeat."""
        while isinstance(message := await self._read(), Ping):
            pass
        return message

    def close(self) -> None:
        self._next_ping.cancel()
        self._writer.transport.abort()

    async def _read(self) -> Message:
        async with asyncio.timeout(self._timeout):
            size = frames.payload_size(await self._reader.readexactly(frames.HEADER.size))
            return frames.decode(await self._reader.readexactly(size), _DECODER)

    def _ping(self) -> None:
        self.send(Ping())
        self._next_ping = asyncio.get_running_loop().call_later(_PING_INTERVAL_S, self._ping)
