"""Reads a request body, and parses its JSON into a typed struct."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, TypeVar, get_args, get_origin

import msgspec
from fastapi import Request

from core.errors import RequestError
from core.server.client.handoffs.rooms import Bootstrap
from core.server.client.limits import check_body_size, check_json_shape
from core.server.client.service import Service, off_loop

Body = TypeVar("Body")
Unimplemented = Mapping[str, tuple[Any, ...]]
"""Request fields that other servers implement and this one does not, each with its no-op values.

Any other value is rejected, so that no field is silently ignored.
"""

_UTF8_BOM = b"\xef\xbb\xbf"
_SCANNED_PER_TOKENIZED = 64
"""How many bytes `check_json_shape` scans in the time that it takes to tokenize one character."""


async def read_body(request: Request) -> bytes:
    """Read a request's body, enforcing the limits on its size and its JSON structure."""
    check_body_size(int(request.headers.get("content-length", 0)))
    chunks, size = [], 0
    async for chunk in request.stream():
        check_body_size(size := size + len(chunk))  # A chunked body has no Content-Length.
        chunks.append(chunk)
    body = b"".join(chunks).removeprefix(_UTF8_BOM)
    await off_loop(size // _SCANNED_PER_TOKENIZED, lambda: check_json_shape(body))
    return body


async def read_object(request: Request) -> dict[str, Any]:
    return decode_object(await read_body(request))


def decode_object(body: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(body, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"the body is not a valid JSON object: {error}") from error


def parse(fields: Mapping[str, Any], kind: type[Body], unimplemented: Unimplemented) -> Body:
    """Convert JSON fields to the struct `kind`, or raise a `RequestError` that names the invalid field.

    A null counts as a missing field. A field in `unimplemented` is rejected unless it has a no-op value.
    """
    given = {name: value for name, value in fields.items() if value is not None}
    for name in given.keys() & unimplemented.keys():
        if given.pop(name) not in unimplemented[name]:
            raise RequestError(f"{name} is not supported; leave it out", name)
    try:
        return msgspec.convert(given, kind, str_keys=True)
    except msgspec.ValidationError as error:
        message, _, path = str(error).partition(" - at `")
        param = path.rpartition("$.")[2].rstrip("`") or None
        if message.startswith("Invalid value "):  # msgspec's words for an unknown tag, such as a block's `type`.
            message = f"{message.removeprefix('Invalid value ')} is not supported here"
        elif message.startswith("Invalid enum value ") and (choices := _choices(kind, param)):
            message += f"; it must be one of {', '.join(map(repr, choices))}"
        raise RequestError(f"{param}: {message}" if param else message, param) from error


def _choices(kind: type, param: str | None) -> list[Any]:
    """Return the values that a field of `kind` may have or hold, if it is typed with a `Literal`."""

    def within(hint: Any) -> list[Any]:
        arguments = list(get_args(hint))
        return arguments if get_origin(hint) is Literal else [each for inner in arguments for each in within(inner)]

    name = re.sub(r"\[\d+]$", "", param or "")
    return next((within(each.type) for each in msgspec.structs.fields(kind) if each.encode_name == name), [])


def read_bootstrap(fields: Mapping[str, Any], service: Service) -> Bootstrap:
    """Parse the `bootstrap_*` fields that a router adds. A server that is no prefill or decode worker ignores them."""
    return parse(fields, Bootstrap, {}) if service.plan.disaggregation else Bootstrap()


@contextmanager
def client_param_names(**names: str) -> Iterator[None]:
    """Rename the parameter in any `RequestError` raised in this block, from core's name to the client's."""
    try:
        yield
    except RequestError as error:
        if error.param not in names:
            raise
        name = names[error.param]
        raise RequestError(re.sub(f"^{error.param}", name, str(error)), name, error.status) from error
