"""From a request's bytes to a typed body."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec
from fastapi import Request

from core.errors import RequestError
from core.server.client.limits import check_body_size, check_json_shape
from core.server.client.service import off_loop

Body = TypeVar("Body")
Unimplemented = Mapping[str, tuple[Any, ...]]
"""Fields that other servers act on and this one does not, each with the values that ask for nothing."""

_UTF8_BOM = b"\xef\xbb\xbf"
_SCANNED_PER_TOKENIZED = 64
"""Bytes, in the same time."""


async def read_body(request: Request) -> bytes:
    check_body_size(int(request.headers.get("content-length", 0)))
    chunks, size = [], 0
    async for chunk in request.stream():
        check_body_size(size := size + len(chunk))  # A chunked body states no length.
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
    """A null is the same as a missing field."""
    given = {name: value for name, value in fields.items() if value is not None}
    for name in given.keys() & unimplemented.keys():
        if given.pop(name) not in unimplemented[name]:
            raise RequestError(f"{name} is not supported; leave it out", name)
    try:
        return msgspec.convert(given, kind, str_keys=True)
    except msgspec.ValidationError as error:
        message, _, path = str(error).partition(" - at `")
        param = path.rpartition("$.")[2].rstrip("`") or None
        raise RequestError(f"{param}: {message}" if param else message, param) from error


@contextmanager
def known_as(**names: str) -> Iterator[None]:
    """An error about one of these parameters gets the name that the client used for it."""
    try:
        yield
    except RequestError as error:
        if error.param not in names:
            raise
        name = names[error.param]
        raise RequestError(re.sub(f"^{error.param}", name, str(error)), name, error.status) from error
