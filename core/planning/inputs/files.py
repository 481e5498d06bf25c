"""Reads the text files that an operator gives to the planner, in whatever encoding an editor or a shell saved them."""

import json
import sys
from functools import cache
from typing import BinaryIO

from core.errors import UsageError
from core.utils.paths import typed_path

UNDECODED = "\N{REPLACEMENT CHARACTER}"
"""The character that replaces bytes of a legacy encoding, which do no harm in a comment or in prose."""
_MAX_BYTES = 16 * 2**20


def read_text(path: str, flag: str) -> str:
    """Read a text file, or standard input if `path` is `-`, and normalize its line endings. Errors name `flag`."""
    if not path:  # As from a shell variable that was never set.
        raise UsageError(f"{flag} is empty, and needs the name of a file")
    try:
        if path == "-":
            content = _drain(sys.stdin.buffer)
        else:
            with typed_path(path).open("rb") as file:
                content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{flag} cannot read {path}: {error.strerror}") from error
    if len(content) > _MAX_BYTES:
        raise UsageError(f"{flag} takes a text file of up to {_MAX_BYTES >> 20} MiB, and {path} is larger")
    # `detect_encoding` recognises byte-order marks, and UTF-16 without one, in any text that starts with ASCII.
    text = content.decode(json.detect_encoding(content), errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\N{NO-BREAK SPACE}", " ")


@cache
def _drain(stream: BinaryIO) -> bytes:
    """Read a stream and cache its content, because a pipe can be read only once and several plans may need it."""
    return stream.read(_MAX_BYTES + 1)
