"""Who may call the server."""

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


def warn_if_unguarded(address: str, key: str | None) -> None:
    if not key and not ip_address(address).is_loopback:
        logger.warning(
            "Warning: listening on %s with no key, so whoever can connect may use it; set %s", address, KEY_VARIABLE
        )


class RequireKey:
    """It hands `send` on as it is, and so costs a stream nothing."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        # Digests are of one length, so the time of a comparison does not give away the key's.
        self._digest = hashlib.sha256(os.fsencode(key)).digest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in OPEN_PATHS or self._accepts(Headers(scope=scope).get("authorization", "")):
            await self._app(scope, receive, send)
            return
        response = error_response(RequestError("send the API key as `Authorization: Bearer KEY`", status=401))
        response.headers["www-authenticate"] = "Bearer"
        await response(scope, receive, send)

    def _accepts(self, authorization: str) -> bool:
        scheme, _, key = authorization.encode("latin-1").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(hashlib.sha256(key.strip()).digest(), self._digest)
