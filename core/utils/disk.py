"""Recognizes a full disk behind an error, whichever library was writing, and words it."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from core.errors import CoreError

# Libraries in Rust and C++, and compilers, pass on only the system's text.
_CAUSES = os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT)
_NO_TEMPORARY_FOLDER = "No usable temporary directory"  # From `tempfile`, which could write to none of its candidates.


def full_disk_message(error: BaseException, place: str | os.PathLike[str] | None = None) -> str | None:
    """Return a message if a full disk or quota caused `error`, or else None. `place` is where it was writing."""
    causes: list[BaseException] = [error]
    while (cause := causes[-1].__cause__) and cause not in causes:
        causes.append(cause)
    for each in reversed(causes):
        if isinstance(each, FileNotFoundError) and _NO_TEMPORARY_FOLDER in str(each):
            return "cannot write temporary files: the disk is full or read-only; free some space, or set TMPDIR"
        if text := next((text for text in _CAUSES if text in str(each)), None):
            path = place or (each.filename if isinstance(each, OSError) else None)
            return f"cannot write{f' to {path}' if path else ''}: the disk is full ({text}); free some space"
    return None


@contextmanager
def reporting_full_disk(place: str | os.PathLike[str] | None = None) -> Iterator[None]:
    """Turn an error that a full disk caused into a `CoreError`. Those that core has already worded pass unchanged."""
    try:
        yield
    except Exception as error:
        if isinstance(error, CoreError) or not (message := full_disk_message(error, place)):
            raise
        raise CoreError(message) from error
