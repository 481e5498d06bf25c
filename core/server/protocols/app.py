"""Builds the FastAPI application from the routes, the error handlers and the API key check."""

import asyncio
from collections.abc import Sequence
from functools import cache

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from core.errors import RequestError
from core.server.client.in_flight import SERVER_FAULT
from core.server.client.service import Service
from core.server.protocols import control, embeddings, generate, lora, openapi, rollouts
from core.server.protocols.access import AdminAccess, Keys, RequireKey
from core.server.protocols.anthropic import routes as messages
from core.server.protocols.bursts import PaceBursts
from core.server.protocols.disconnects import CancelOnDisconnect
from core.server.protocols.http import error_response, json_response
from core.server.protocols.openai import chat, completions
from core.server.protocols.responses import routes as responses
from core.server.protocols.responses.store import ResponseStore
from core.server.protocols.traffic import Traffic
from core.utils.version import __version__

_PROTOCOLS = (completions, chat, responses, messages, generate, embeddings, lora, rollouts, control)
_EXPECTED = (RequestError, HTTPException, RequestValidationError, ClientDisconnect)


class _App(FastAPI):
    def build_middleware_stack(self) -> ASGIApp:
        """Put CORS and the counting of requests outermost. `add_middleware` would leave a 500 outside of them."""
        app = super().build_middleware_stack()
        if origins := self.state.cors_origins:
            app = CORSMiddleware(
                app, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["x-request-id"]
            )
        traffic: Traffic = self.state.traffic
        return traffic.observe(app)


def make_app(
    service: asyncio.Future[Service],
    api_key: str | None,
    response_store_bytes: int,
    body_timeout: float | None = None,
    admin: AdminAccess | None = None,
    cors_origins: Sequence[str] = (),
) -> FastAPI:
    """Create the FastAPI application. Its routes return 503 until the `service` future is done."""
    app = _App(title="core", version=__version__, openapi_url=None)
    app.state.service = service
    app.state.admin = admin = admin or AdminAccess(None, has_api_key=bool(api_key), address="0.0.0.0")
    app.state.responses = ResponseStore(response_store_bytes)
    app.state.cors_origins = cors_origins
    for module in _PROTOCOLS:
        app.include_router(module.router)
    for failure in (*_EXPECTED, Exception):
        app.add_exception_handler(failure, _handle_error)
    described = cache(lambda: openapi.document(app, needs_key=bool(api_key)))
    app.add_api_route("/openapi.json", lambda: json_response(described()), include_in_schema=False)
    app.state.traffic = Traffic([*app.routes, *(route for module in _PROTOCOLS for route in module.router.routes)])
    app.add_middleware(CancelOnDisconnect, body_timeout=body_timeout)
    app.add_middleware(PaceBursts)
    if api_key:
        app.add_middleware(RequireKey, keys=Keys(api_key, admin.key))
    return app


def make_metrics_app(main: FastAPI) -> FastAPI:
    """Create the application of `--metrics-port`, which serves the metrics of `main` and nothing else, with no key."""
    app = FastAPI(openapi_url=None)
    app.state = main.state
    app.add_api_route("/metrics", control.metrics)
    for failure in (RequestError, HTTPException):
        app.add_exception_handler(failure, _handle_error)
    return app


async def _handle_error(request: Request, error: Exception) -> Response:
    """Turn any exception into an error response in the route's protocol."""
    response = error_response(_as_request_error(request, error), request.scope["path"])
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    elif not isinstance(error, _EXPECTED):
        response.headers["connection"] = "close"  # uvicorn closes it, so a client must not send another request on it.
    return response


def _as_request_error(request: Request, error: Exception) -> RequestError:
    match error:
        case RequestError():
            return error
        case HTTPException():
            return RequestError(f"{request.method} {request.url.path}: {error.detail}", status=error.status_code)
        case RequestValidationError():
            first = error.errors()[0]
            return RequestError(f"{first['loc'][-1]}: {first['msg']}", first["loc"][-1])
        case ClientDisconnect():
            return RequestError("the body was cut off")
    return RequestError(SERVER_FAULT, status=500)
