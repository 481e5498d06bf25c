"""Limits how many connections the HTTP server holds, and how long one may take to send a request's headers."""

import asyncio
import logging
import resource
from contextlib import suppress
from copy import copy
from typing import TYPE_CHECKING, Any

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from core.errors import RequestError
from core.server.client.occasional_log import OccasionalLog
from core.server.protocols.access import OPEN_PATHS
from core.server.protocols.http import error_response
from core.server.protocols.traffic import Traffic

if TYPE_CHECKING:
    from uvicorn.protocols.http.h11_impl import H11Protocol as HTTPProtocol
else:
    from uvicorn.protocols.http.auto import AutoHTTPProtocol as HTTPProtocol

logger = logging.getLogger(__name__)

_DEFAULT_MAX_CONNECTIONS = 2**16
_OTHER_FILES = 128
"""The open files that are kept for all else: the engine's sockets, pipes to subprocesses, and imports."""
_MIN_SURPLUS = 128
"""The open files that are kept for connections past the limit, so that they can be told why they are refused."""
_SURPLUS_LIFETIME_S = 5


class ConnectionLimits:
    """The limits that all connections share."""

    def __init__(self, max_connections: int | None, header_timeout: float) -> None:
        """The limit on open files lowers `max_connections`, if it leaves no room for so many."""
        self.header_timeout = header_timeout
        wanted, files = max_connections or _DEFAULT_MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.max_sockets = max(files - _OTHER_FILES, files // 2) if files >= 0 else 2 * wanted + _MIN_SURPLUS
        self.max_connections = min(wanted, max(self.max_sockets - _MIN_SURPLUS, self.max_sockets // 2))
        cause = "--max-connections" if self.max_connections == wanted else f"`ulimit -n` allows {files:,} open files"
        self.refusal = f"the server has reached its limit of {self.max_connections:,} connections ({cause})"
        self.log_refusal = OccasionalLog(logger, logging.WARNING)
        if max_connections and self.max_connections < max_connections:
            logger.warning("--max-connections is lowered to %s: %s", f"{self.max_connections:,}", cause)
        self.served = 0
        """The number of open connections that are within the limit."""

    def protocol(self, traffic: Traffic) -> type[asyncio.Protocol]:
        """Return the class of which uvicorn makes an instance for each connection. Each class counts its own."""
        return type("Connection", (_Connection,), {"limits": copy(self), "traffic": traffic})


class _Connection(HTTPProtocol):
    """uvicorn's HTTP protocol, with limits. uvicorn's own limit also fails health checks, and it times no headers."""

    limits: ConnectionLimits
    traffic: Traffic
    app: Any
    _is_surplus = False
    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        limits = self.limits
        self._is_surplus = limits.served >= limits.max_connections
        if not self._is_surplus:
            limits.served += 1
            self._time_headers()
            return
        limits.log_refusal(f"Refusing connections: {limits.refusal}")
        self.app = _only_health_checks(self.app, limits.refusal, self.traffic)
        self._deadline = self.loop.call_later(_SURPLUS_LIFETIME_S, transport.abort)
        if len(self.connections) > limits.max_sockets:
            transport.abort()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._is_surplus:
            return
        if self._has_request:
            self._clear_deadline()
        elif not self._deadline:
            self._time_headers()  # Until its first byte, a later request is under the keep-alive timeout instead.

    def connection_lost(self, exc: Exception | None) -> None:
        self._clear_deadline()
        self.limits.served -= not self._is_surplus
        super().connection_lost(exc)

    @property
    def _has_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _time_headers(self) -> None:
        self._deadline = self.loop.call_later(self.limits.header_timeout, self.transport.close)

    def _clear_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None


def _only_health_checks(app: ASGIApp, refusal: str, traffic: Traffic) -> ASGIApp:
    """Wrap `app` for a connection past the limit, which closes after one health check or one 503."""

    async def refuse(scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            # Closing a socket with unread data resets it, and the client would lose the response.
            async for _ in Request(scope, receive).stream():
                pass
            await error_response(RequestError(refusal, status=503), scope["path"])(scope, receive, send)

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_close(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message["headers"], (b"connection", b"close")]}
            await send(message)

        await (app if scope["path"] in OPEN_PATHS else traffic.observe(refuse))(scope, receive, send_and_close)

    return answer
