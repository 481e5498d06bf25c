"""Spreads a large burst of new requests over many turns of the event loop, so that open streams go on in between."""

import asyncio

from starlette.types import ASGIApp, Receive, Scope, Send

_UNPACED = 128
"""A burst of up to this many starts at once, so that the engine can prefill it together."""
_PER_TURN = 4
"""Few enough to keep turns short, since a step's tokens take several turns to reach their streams."""


class PaceBursts:
    """ASGI middleware that limits how many requests with a body start in one turn of the event loop, oldest first."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._permits = asyncio.Semaphore(_UNPACED)
        self._spent = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] not in ("GET", "HEAD"):
            await self._permits.acquire()
            self._spent += 1
            if self._spent == 1:
                asyncio.get_running_loop().call_soon(self._refill)
        await self._app(scope, receive, send)

    def _refill(self) -> None:
        for _ in range(min(self._spent, _PER_TURN)):
            self._spent -= 1
            self._permits.release()
        if self._spent:
            asyncio.get_running_loop().call_soon(self._refill)
