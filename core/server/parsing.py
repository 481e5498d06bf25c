"""From a request's bytes to a typed body."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec
from fastapi import Request

from core.errors import RequestError

Body = TypeVar("Body")
Unimplemented = Mapping[str, tuple[Any, ...]]
"""Fields that other servers act on and this one does not, each with the values that ask for nothing."""

_UTF8_BOM = b"\xef\xbb\xbf"


async def read_object(request: Request) -> dict[str, Any]:
    try:
        return msgspec.json.decode((await request.body()).removeprefix(_UTF8_BOM), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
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
