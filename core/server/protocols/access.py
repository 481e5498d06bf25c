"""Authentication: the API key, and the admin key."""

import hashlib
import hmac
import logging
import os
from dataclasses import dataclass, field
from ipaddress import ip_address

from fastapi import APIRouter, Depends, Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from core.errors import RequestError
from core.planning.settings import ADMIN_KEY_VARIABLE, KEY_VARIABLE
from core.server.protocols.http import error_response

logger = logging.getLogger(__name__)

OPEN_PATHS = frozenset({"/health", "/health_generate", "/ready", "/live", "/liveness"})
"""The health-check routes, which need no API key."""
_KEY_HEADERS = "`Authorization: Bearer KEY` or `x-api-key: KEY`"
_RELAYED = ("forwarded", "x-forwarded-for", "x-real-ip", "origin")
"""Headers that show that a request came through a proxy or from a web page, and so perhaps from another host."""


def warn_if_unguarded(address: str, key: str | None) -> None:
    """Log a warning if the server listens beyond loopback without an API key."""
    if not key and not ip_address(address).is_loopback:
        logger.warning("Listening on %s with no key, so whoever can connect may use it; set %s", address, KEY_VARIABLE)


class Keys:
    """The keys that open a route. Any one of them will do."""

    def __init__(self, *keys: str | None) -> None:
        # Compare fixed-length digests, so that timing does not reveal a key's length.
        self._digests = [hashlib.sha256(os.fsencode(key)).digest() for key in keys if key]

    def accept(self, headers: Headers) -> bool:
        """Return whether either header has a key. Anthropic's clients may send both, with different values."""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        return (scheme.lower() == "bearer" and self._is_key(bearer)) or self._is_key(headers.get("x-api-key", ""))

    def _is_key(self, given: str) -> bool:
        digest = hashlib.sha256(given.encode("latin-1").strip()).digest()
        return any(hmac.compare_digest(digest, each) for each in self._digests)


class RequireKey:
    """ASGI middleware that requires the API key. It does not wrap `send`, so it adds no cost to streaming."""

    def __init__(self, app: ASGIApp, keys: Keys) -> None:
        self._app = app
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in OPEN_PATHS or self._keys.accept(Headers(scope=scope)):
            await self._app(scope, receive, send)
            return
        error = RequestError(f"send the API key as {_KEY_HEADERS}", status=401)
        response = error_response(error, scope["path"])
        response.headers["www-authenticate"] = "Bearer"
        await response(scope, receive, send)


@dataclass(frozen=True, slots=True)
class AdminAccess:
    """Who may call the admin routes, which read a path or change the model."""

    key: str | None = field(repr=False)
    has_api_key: bool
    address: str
    """The address that the server listens on."""

    def check(self, headers: Headers) -> None:
        """Raise a 401 or 403 `RequestError` unless a request with these headers may call an admin route.

        A server without an admin key serves them only if it is plainly private. The API key never opens them, since
        every tenant has it.
        """
        if self.key:
            if not Keys(self.key).accept(headers):
                raise RequestError(f"this route needs the admin key (--admin-api-key), as {_KEY_HEADERS}", status=401)
        elif self.has_api_key or not ip_address(self.address).is_loopback or any(it in headers for it in _RELAYED):
            raise RequestError(
                f"this route reads a path or changes the model, so start the server with --admin-api-key or "
                f"{ADMIN_KEY_VARIABLE}; without any key it answers only direct calls to a server on a loopback address",
                status=403,
            )


def admin_router() -> APIRouter:
    """Return a router for routes that read a path or change the model. `AdminAccess` guards each of them."""

    async def check(request: Request) -> None:
        request.app.state.admin.check(request.headers)

    return APIRouter(dependencies=[Depends(check)])
