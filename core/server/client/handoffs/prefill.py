"""A prefill worker's frontend: the bootstrap port, where each request meets the decode worker that wants its KV."""

import asyncio
import logging
import secrets
import socket
from dataclasses import dataclass

from msgspec.structs import replace

from core.errors import RequestError
from core.messages import Request
from core.messages.bootstrap import Claim, End, Message, Progress, Start
from core.messages.frames import ProtocolError, cause
from core.messages.handoff import Computed, HandoffEvent, Room
from core.server.addresses import BACKLOG
from core.server.client.handoffs.base import Handoffs, Send, Sequences, refusal
from core.server.client.handoffs.digests import disagreement
from core.server.client.handoffs.link import LINK_ERRORS, Link
from core.server.client.occasional_log import OccasionalLog

logger = logging.getLogger(__name__)

_MAX_MEETINGS = 2**18
_TICKET_BYTES = 16


@dataclass(slots=True)
class _Meeting:
    """One sequence's two halves, which arrive in either order: the router's request, and a decode worker's claim."""

    room: Room
    expiry: asyncio.TimerHandle
    request: Request | None = None
    send: Send | None = None
    """Sends to the request's replica. It is None again once the request has been sent."""
    link: Link | None = None
    digest: bytes = b""
    is_wanted: bool = False
    """Whether the decode worker has room for the KV."""
    ending: End | None = None
    """How the handoff ended, if it has. The decode worker then knows it too."""


class PrefillHandoffs(Handoffs):
    """Holds each request back until a decode worker has room for it, and ends it once that worker has its KV."""

    def __init__(self, sequences: Sequences, timeout: float, listener: socket.socket) -> None:
        super().__init__(sequences, timeout)
        self.port: int = listener.getsockname()[1]
        self._listener = listener
        self._server: asyncio.Server | None = None
        self._links: set[Link] = set()
        self._by_room: dict[Room, _Meeting] = {}
        self._by_id: dict[int, _Meeting] = {}
        self._log = OccasionalLog(logger, logging.WARNING)

    async def listen(self) -> None:
        """Start accepting decode workers. Until there is a profile, each connection is closed at once."""
        self._server = await asyncio.start_server(self._serve, sock=self._listener, backlog=BACKLOG)

    def open(self, request: Request, send: Send) -> None:
        assert request.handoff is not None
        if (meeting := self._meeting(request.handoff.room)).request:
            raise RequestError(f"another request has bootstrap_room {meeting.room[0]}", "bootstrap_room")
        handoff = replace(request.handoff, ticket=secrets.token_bytes(_TICKET_BYTES))
        meeting.request, meeting.send = replace(request, handoff=handoff), send
        self._by_id[request.id] = meeting
        self._advance(meeting)

    def observe(self, event: HandoffEvent) -> None:
        if isinstance(event, Computed) and (meeting := self._by_id.get(event.id)) and meeting.link:
            meeting.link.send(Progress(meeting.room, event.source))

    def close(self, request_id: int) -> None:
        if meeting := self._by_id.pop(request_id, None):
            self._fail(meeting, "the prefill worker's request was aborted")
            meeting.expiry.cancel()
            del self._by_room[meeting.room]

    def stop(self) -> None:
        if self._server:
            self._server.close()
        while self._links:
            self._links.pop().close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Serve one decode worker until its connection fails, and then fail the requests that it had claimed."""
        if self.profile is None:
            writer.close()
            return
        self._links.add(link := Link(reader, writer, self.profile, self._timeout))
        name = f"the decode worker at {(writer.get_extra_info('peername') or ['an unknown address'])[0]}"
        try:
            if refused := refusal(self.profile, await link.greeting()):
                self._log(f"Refused {name}: {refused}")
            while True:
                self._handle(await link.receive(), link, refused)
        except LINK_ERRORS as error:
            if link in self._links:
                self._log(f"Lost {name}: {cause(error)}")
            for meeting in [each for each in self._by_room.values() if each.link is link]:
                self._fail(meeting, f"lost {name}: {cause(error)}")
                self._advance(meeting)
        finally:
            self._links.discard(link)
            link.close()

    def _handle(self, message: Message, link: Link, refused: str | None) -> None:
        if isinstance(message, Claim):
            self._claim(message, link, refused)
        elif not isinstance(message, Start | End):
            raise ProtocolError(f"it sent {type(message).__name__}, which a prefill worker does not take")
        elif (meeting := self._by_room.get(message.room)) and meeting.link is link:
            if isinstance(message, End):
                meeting.ending = meeting.ending or message
            else:
                meeting.is_wanted = True
            self._advance(meeting)

    def _claim(self, claim: Claim, link: Link, refused: str | None) -> None:
        if len(self._by_room) >= _MAX_MEETINGS:
            link.send(End(claim.room, "the prefill worker has too many requests"))
            return
        if (meeting := self._meeting(claim.room)).link:
            link.send(End(claim.room, f"another request has claimed bootstrap_room {claim.room[0]}"))
            return
        meeting.link, meeting.digest = link, claim.digest
        if refused:
            self._fail(meeting, refused)
        elif not meeting.request:
            try:
                self._sequences.check_open()
            except RequestError as error:
                self._fail(meeting, f"the prefill worker takes no requests: {error}")
        self._advance(meeting)

    def _meeting(self, room: Room) -> _Meeting:
        if room not in self._by_room:
            self._by_room[room] = _Meeting(
                room, asyncio.get_running_loop().call_later(self._timeout, self._expire, room)
            )
        return self._by_room[room]

    def _advance(self, meeting: _Meeting) -> None:
        """Once both halves are there, do what is next for the request: wait, run it, or end it."""
        if not (meeting.link and (request := meeting.request) and request.handoff):
            return
        meeting.expiry.cancel()
        if failure := disagreement(meeting.digest, request.handoff.digest):
            self._fail(meeting, failure)
        if meeting.ending:
            self._sequences.end(request.id, meeting.ending.failure)
        elif meeting.is_wanted and meeting.send:
            meeting.send(request)
            meeting.send = None

    def _expire(self, room: Room) -> None:
        """Give up on a meeting that only one half has come to."""
        meeting, within = self._by_room[room], f"within {self._timeout:g} s (--disaggregation-timeout)"
        if meeting.request:
            self._sequences.end(meeting.request.id, f"no decode worker asked for bootstrap_room {room[0]} {within}")
        else:
            self._fail(meeting, f"the prefill worker got no request for bootstrap_room {room[0]} {within}")
            del self._by_room[room]

    @staticmethod
    def _fail(meeting: _Meeting, failure: str) -> None:
        """Record a failure and tell the decode worker, unless the handoff has already ended."""
        if meeting.link and not meeting.ending:
            meeting.ending = End(meeting.room, failure)
            meeting.link.send(meeting.ending)
