"""Stops the work on a request whose client has disconnected, or has stopped sending its body."""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from core.errors import RequestError


class CancelOnDisconnect:
    """ASGI middleware that cancels a route when its client disconnects, from the end of the request's body on.

    That takes the request out of whichever queue it is in: for a thread, for its grammar, or in the engine.
    """

    def __init__(self, app: ASGIApp, body_timeout: float | None = None) -> None:
        """A request gets a 408 if no part of its body arrives for `body_timeout` seconds."""
        self._app = app
        self._body_timeout = body_timeout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The route stays in this task. In a new one, it would reach the engine only after the rest of a burst of
        # requests had been parsed.
        route, watch = asyncio.current_task(), None
        assert route is not None

        async def cancel_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            route.cancel()

        async def receive_body() -> Message:
            nonlocal watch
            message = await self._in_time(receive)
            if message["type"] == "http.request" and not message.get("more_body"):
                watch = asyncio.create_task(cancel_on_disconnect())
            return message

        try:
            await self._app(scope, receive_body, send)
        except asyncio.CancelledError:
            if not (watch and watch.done()) or route.uncancel():
                raise
        finally:
            if watch:
                watch.cancel()

    async def _in_time(self, receive: Receive) -> Message:
        try:
            async with asyncio.timeout(self._body_timeout):
                return await receive()
        except TimeoutError:
            message = f"no part of the body arrived for {self._body_timeout:g} s (--request-read-timeout)"
            raise RequestError(message, status=408) from None
