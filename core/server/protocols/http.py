"""HTTP responses: JSON, errors, and server-sent event streams that abort their job when the client disconnects."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from typing import Any, NoReturn

import msgspec
from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from core.errors import RequestError
from core.server.client.dispatcher import SERVER_FAULT, Dispatcher
from core.server.client.job import Job
from core.server.client.service import off_loop
from core.server.protocols.errors import anthropic_error, is_anthropic, openai_error
from core.text.generation import Output

logger = logging.getLogger(__name__)

_encode = msgspec.json.Encoder().encode
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Framing:
    """How a protocol writes its server-sent events. This default is that of completions, chat and `/generate`."""

    ending = b"data: [DONE]\n\n"

    def frame(self, event: Any) -> bytes:
        return b"data: " + _encode(event) + b"\n\n"

    def failure(self, error: RequestError) -> list[Any]:
        """Return the last events of a stream that has failed."""
        return [openai_error(error)]


class TypedFraming(Framing):
    """The framing of streams whose events are named after their `type`, and whose last event says that it is last."""

    ending = b""

    def frame(self, event: Any) -> bytes:
        return f"event: {event['type']}\n".encode() + super().frame(event)


def json_response(content: Any, status: int = 200) -> Response:
    return Response(_encode(content), status, media_type="application/json")


def error_response(error: RequestError, path: str) -> Response:
    """Return an error in the form of the protocol that `path` belongs to."""
    return json_response(anthropic_error(error) if is_anthropic(path) else openai_error(error), error.status)


class JobResponse(Response):
    """A response that runs a job in the engine, and aborts it if the client disconnects.

    `whole` builds the body of a non-streaming response. `events` yields the server-sent events of a streaming one.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        job: Job,
        whole: Callable[[list[Output]], Any],
        events: Callable[[Job], AsyncIterator[list[Any]]],
        framing: Framing | None = None,
    ) -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self._job = job
        self._whole = whole
        self._events = events
        self._framing = framing or Framing()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                watch = group.create_task(_fail_on_disconnect(receive))
                # Run the reply in this task. In a new task, it would reach the engine only after the rest of a burst of
                # requests had been parsed.
                await self._reply(scope, receive, send)
                watch.cancel()
        except* ClientDisconnect:
            pass

    async def _reply(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Run the job, and send its response or its error.

        The job ends in the same event loop iteration that writes its last byte, so a drain never sees a completed job
        as open.
        """
        try:
            with self._dispatcher.running(self._job):
                await (self._stream(send) if self._job.streaming else self._answer(scope, receive, send))
        except RequestError as error:
            await error_response(error, scope["path"])(scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        outputs = await self._job.outputs()
        scored = sum(len(each.prompt_logprobs) + len(each.logprobs) for each in outputs)
        await json_response(await off_loop(scored, lambda: self._whole(outputs)))(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        # Let the rest of a burst reach the engine first: sending headers is a third of a request's time in this
        # process.
        await asyncio.sleep(0)
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        framing, last = self._framing, []
        try:
            async for events in self._events(self._job):
                body = b"".join(map(framing.frame, events))
                await send({"type": "http.response.body", "body": body, "more_body": True})
        except RequestError as error:
            last = framing.failure(error)
        except Exception:
            logger.exception("A stream failed")
            last = framing.failure(RequestError(SERVER_FAULT, status=500))
        await send({"type": "http.response.body", "body": b"".join(map(framing.frame, last)) + framing.ending})


async def _fail_on_disconnect(receive: Receive) -> NoReturn:
    while (await receive())["type"] != "http.disconnect":
        pass
    raise ClientDisconnect
