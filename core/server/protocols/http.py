"""HTTP responses: JSON, errors, and the server-sent event streams of a job."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from typing import Any

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from core.errors import RequestError
from core.server.client.dispatcher import Dispatcher
from core.server.client.in_flight import SERVER_FAULT
from core.server.client.job import Job
from core.server.client.service import off_loop
from core.server.protocols.errors import anthropic_error, is_anthropic, openai_error
from core.server.protocols.writer import BodyWriter
from core.text.generation import Output

logger = logging.getLogger(__name__)

_encode = msgspec.json.Encoder().encode
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Framing:
    """How a protocol writes its server-sent events. This default is that of completions, chat and `/generate`."""

    ending = b"data: [DONE]\n\n"

    def prefix(self, event: Any) -> bytes:
        """Return what precedes an event's JSON."""
        return b"data: "

    def failure(self, error: RequestError) -> list[Any]:
        """Return the last events of a stream that has failed."""
        return [openai_error(error)]


class TypedFraming(Framing):
    """The framing of streams whose events are named after their `type`, and whose last event says that it is last."""

    ending = b""

    def prefix(self, event: Any) -> bytes:
        return f"event: {event['type']}\ndata: ".encode()


def json_response(content: Any, status: int = 200) -> Response:
    return Response(_encode(content), status, media_type="application/json")


async def send_json(content: Any, send: Send) -> None:
    """Send a JSON response. One that holds a `LazyArray` is sent in chunks, since its length is not known ahead."""
    writer = BodyWriter(send)
    encoded = writer.encode(content)
    length = [] if writer.has_gaps else [(b"content-length", b"%d" % len(encoded))]
    headers = [*length, (b"content-type", b"application/json")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await writer.write(encoded, is_last=True)


class LazyResponse(Response):
    """A JSON response whose content may hold a `LazyArray`."""

    def __init__(self, content: Any) -> None:
        super().__init__()
        self._content = content

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send_json(self._content, send)


def error_response(error: RequestError, path: str) -> Response:
    """Return an error in the form of the protocol that `path` belongs to."""
    return json_response(anthropic_error(error) if is_anthropic(path) else openai_error(error), error.status)


class JobResponse(Response):
    """A response that runs a job in the engine, and aborts it when cancelled, as by `CancelOnDisconnect`.

    `whole` builds the body of a non-streaming response. `events` yields the server-sent events of a streaming one.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        job: Job,
        whole: Callable[[list[Output]], Any],
        events: Callable[[Job], AsyncIterator[list[Any]]] | None = None,
        framing: Framing | None = None,
    ) -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self._job = job
        self._whole = whole
        self._events = events
        self._framing = framing or Framing()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Run the job, and send its response or its error.

        The job ends in the same event loop iteration that writes its last byte, so a drain never sees a completed job
        as open.
        """
        try:
            with self._dispatcher.running(self._job):
                await (self._stream(send) if self._job.streaming else self._answer(send))
        except RequestError as error:
            await error_response(error, scope["path"])(scope, receive, send)

    async def _answer(self, send: Send) -> None:
        outputs = await self._job.outputs()
        size = sum(len(each.prompt_logprobs) + len(each.logprobs) for each in outputs)
        await send_json(await off_loop(size, lambda: self._whole(outputs)), send)

    async def _stream(self, send: Send) -> None:
        # Let the rest of a burst reach the engine first: sending headers is a third of a request's time in this
        # process.
        await asyncio.sleep(0)
        assert self._events, "a route that streams has events"
        await self._job.wait_until_accepted()
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        framing, writer, last = self._framing, BodyWriter(send), []

        def framed(events: list[Any]) -> bytes:
            return b"".join([b"%b%b\n\n" % (framing.prefix(each), writer.encode(each)) for each in events])

        try:
            async for events in self._events(self._job):
                await writer.write(framed(events))
        except RequestError as error:
            last = framing.failure(error)
        except Exception:
            logger.exception("A stream failed")
            last, writer = framing.failure(RequestError(SERVER_FAULT, status=500)), BodyWriter(send)
        await writer.write(framed(last) + framing.ending, is_last=True)
