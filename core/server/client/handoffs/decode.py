"""A decode worker's frontend: keeps a link to each prefill worker that requests name, and relays their handoffs."""

import asyncio
import logging
from dataclasses import dataclass, field

from msgspec.structs import replace

from core.errors import RequestError
from core.messages import Request
from core.messages.bootstrap import Claim, End, Message, Progress, Start
from core.messages.frames import ProtocolError, cause
from core.messages.handoff import Fetch, HandoffEvent, Received, Reserved, Room
from core.server.client.handoffs.base import Handoffs, Send, Sequences, refusal
from core.server.client.handoffs.link import LINK_ERRORS, Link
from core.server.client.occasional_log import OccasionalLog

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _Peer:
    """A prefill worker, and the sequences that await its KV."""

    host: str
    port: int
    awaited: dict[Room, tuple[int, Send]] = field(default_factory=dict)
    """The request id of each sequence, and the way to its replica."""
    link: Link | None = None
    unsent: list[Message] = field(default_factory=list)
    """The messages that wait for the connection to open."""
    refused: str | None = None
    task: asyncio.Task[None] | None = None

    def __str__(self) -> str:
        return f"the prefill worker at {self.host}:{self.port}"

    def send(self, message: Message) -> None:
        if self.link:
            self.link.send(message)
        else:
            self.unsent.append(message)


class DecodeHandoffs(Handoffs):
    """Sends each request to the engine at once, and fails it if its KV cannot come."""

    def __init__(self, sequences: Sequences, timeout: float) -> None:
        super().__init__(sequences, timeout)
        self._peers: dict[tuple[str, int], _Peer] = {}
        self._by_id: dict[int, tuple[_Peer, Room]] = {}
        self._log = OccasionalLog(logger, logging.WARNING)

    def open(self, request: Request, send: Send) -> None:
        handoff = request.handoff
        assert handoff is not None
        if (peer := self._peers.get(address := (handoff.host, handoff.port))) is None:
            peer = self._peers[address] = _Peer(*address)
            peer.task = asyncio.create_task(self._follow(peer))
        if handoff.room in peer.awaited:
            raise RequestError(f"another request has bootstrap_room {handoff.room[0]}", "bootstrap_room")
        peer.awaited[handoff.room], self._by_id[request.id] = (request.id, send), (peer, handoff.room)
        peer.send(Claim(handoff.room, handoff.digest))
        if peer.refused:
            self._end(request.id, peer.refused)
        else:
            send(request)

    def observe(self, event: HandoffEvent) -> None:
        if event.id not in self._by_id:
            return
        peer, room = self._by_id[event.id]
        if isinstance(event, Reserved):
            peer.send(Start(room))
        elif isinstance(event, Received):
            self._end(event.id, event.failure and f"the KV did not arrive from {peer}: {event.failure}")

    def close(self, request_id: int) -> None:
        self._leave(request_id, "the decode worker's request was aborted")

    def stop(self) -> None:
        for peer in self._peers.values():
            assert peer.task is not None
            peer.task.cancel()

    def _leave(self, request_id: int, failure: str | None) -> None:
        """Tell the prefill worker that a handoff is over, unless it has been told."""
        if request_id in self._by_id:
            peer, room = self._by_id.pop(request_id)
            del peer.awaited[room]
            peer.send(End(room, failure))

    def _end(self, request_id: int, failure: str | None) -> None:
        """End a handoff. Unless it has failed, the sequence goes on to decode."""
        self._leave(request_id, failure)
        if failure:
            self._sequences.end(request_id, failure)

    def _end_all(self, peer: _Peer, failure: str) -> None:
        self._log(f"Requests fail, because {failure}")
        for request_id, _ in list(peer.awaited.values()):
            self._end(request_id, failure)

    async def _follow(self, peer: _Peer) -> None:
        """Connect to a prefill worker, and read its messages until the link fails. The next request connects anew."""
        assert self.profile is not None
        try:
            async with asyncio.timeout(self._timeout):
                streams = await asyncio.open_connection(peer.host, peer.port)
            peer.link = Link(*streams, self.profile, self._timeout)
            for message in peer.unsent:
                peer.link.send(message)
            peer.unsent.clear()
            if refused := refusal(await peer.link.greeting(), self.profile):
                peer.refused = f"{peer} cannot be used: {refused}"
                self._end_all(peer, peer.refused)
            while True:
                self._handle(await peer.link.receive(), peer)
        except (*LINK_ERRORS, ValueError) as error:  # A host name that cannot be encoded is a ValueError.
            self._end_all(peer, f"{peer} is unavailable: {cause(error)}")
        finally:
            del self._peers[peer.host, peer.port]
            if peer.link:
                peer.link.close()

    def _handle(self, message: Message, peer: _Peer) -> None:
        if not isinstance(message, Progress | End):
            raise ProtocolError(f"it sent {type(message).__name__}, which a decode worker does not take")
        if message.room not in peer.awaited:
            return
        request_id, send = peer.awaited[message.room]
        if isinstance(message, End):
            self._end(request_id, message.failure or "the prefill worker gave up the request")
        else:
            ranks = [(host or peer.host, port) for host, port in message.source.ranks]
            send(Fetch(request_id, replace(message.source, ranks=ranks)))
