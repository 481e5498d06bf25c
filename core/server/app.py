import asyncio

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from core import __version__
from core.errors import RequestError
from core.server import control, generate
from core.server.openai import chat, completions
from core.server.responses import error_response
from core.server.service import Service


def make_app(service: asyncio.Future[Service]) -> FastAPI:
    """Every route answers 503 until `service` is done."""
    app = FastAPI(title="core", version=__version__)
    app.state.service = service
    for module in (completions, chat, generate, control):
        app.include_router(module.router)
    for failure in (RequestError, HTTPException, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(failure, _explain)
    return app


async def _explain(request: Request, error: Exception) -> Response:
    match error:
        case RequestError():
            return error_response(error)
        case HTTPException():
            message = f"{request.method} {request.url.path}: {error.detail}"
            response = error_response(RequestError(message, status=error.status_code))
            response.headers.update(error.headers or {})
            return response
        case RequestValidationError():
            first = error.errors()[0]
            return error_response(RequestError(f"{first['loc'][-1]}: {first['msg']}", first["loc"][-1]))
        case ClientDisconnect():
            return error_response(RequestError("the body was cut off"))
    return error_response(RequestError("the server failed; its log has the cause", status=500))
