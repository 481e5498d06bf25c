"""The JSON forms of an error: OpenAI's, which most routes use, and Anthropic's."""

from typing import Literal

from msgspec import Struct

from core.errors import RequestError

_ANTHROPIC_TYPES = {401: "authentication_error", 404: "not_found_error", 503: "overloaded_error"}


class Error(Struct):
    message: str
    type: str
    param: str | None
    code: int


class ErrorBody(Struct):
    error: Error


class AnthropicError(Struct):
    type: str
    message: str


class AnthropicErrorBody(Struct):
    type: Literal["error"]
    error: AnthropicError


def is_anthropic(path: str) -> bool:
    """Return whether a path belongs to Anthropic's API."""
    return f"{path}/".startswith("/v1/messages/")


def openai_error(error: RequestError) -> ErrorBody:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return ErrorBody(Error(str(error), kind, error.param, error.status))


def anthropic_error(error: RequestError) -> AnthropicErrorBody:
    kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    return AnthropicErrorBody("error", AnthropicError(kind, str(error)))
