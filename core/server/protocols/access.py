"""API key authentication."""

import hashlib
import hmac
import logging
import os
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from core.errors import RequestError
from core.planning.settings import KEY_VARIABLE
from core.server.protocols.http import error_response

logger = logging.getLogger(__name__)

OPEN_PATHS = frozenset({"/health", "/health_generate", "/ready"})
"""The health-check routes, which need no API key."""


def warn_if_unguarded(address: str, key: str | None) -> None:
    """Log a warning if the server listens beyond loopback without an API key."""
    if not key and not ip_address(address).is_loopback:
        logger.warning(
            "Warning: listening on %s with no key, so whoever can connect may use it; set %s", address, KEY_VARIABLE
        )


class RequireKey:
    """ASGI middleware that requires the API key. It does not wrap `send`, so it adds no cost to streaming."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        # Compare fixed-length digests, so that timing does not reveal the key's length.
        self._digest = hashlib.sha256(os.fsencode(key)).digest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in OPEN_PATHS or self._accepts(Headers(scope=scope)):
            await self._app(scope, receive, send)
            return
        error = RequestError("send the API key as `Authorization: Bearer KEY` or `x-api-key: KEY`", status=401)
        response = error_response(error, scope["path"])
        response.headers["www-authenticate"] = "Bearer"
        await response(scope, receive, send)

    def _accepts(self, headers: Headers) -> bool:
        """Return whether either header has the key. Anthropic's clients may send both, with different values."""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        return (scheme.lower() == "bearer" and self._is_key(bearer)) or self._is_key(headers.get("x-api-key", ""))

    def _is_key(self, given: str) -> bool:
        return hmac.compare_digest(hashlib.sha256(given.encode("latin-1").strip()).digest(), self._digest)
