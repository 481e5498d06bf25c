"""Progress reporting: a bar on a terminal, and an occasional line when stderr is a log."""

import io
import sys
from typing import Any

from tqdm import tqdm

from core.utils import logs

_LINE_INTERVAL_S = 10
_LINE = "{desc}: {percentage:.0f}%, {n_fmt}/{total_fmt} [{elapsed}<{remaining}]"


class _Lines(io.TextIOBase):
    def write(self, text: str) -> int:
        if (line := text.strip()) and logs.current_format():
            logs.always(line)
        elif line:
            sys.stderr.write(line + "\n")
        return len(text)


def progress(description: str, **options: Any) -> "tqdm[Any]":
    """Return a tqdm progress bar that prints periodic lines if stderr is not a terminal. `options` go to tqdm."""
    if not sys.stderr.isatty() or logs.current_format() == "json":
        options |= {"file": _Lines(), "bar_format": _LINE, "mininterval": _LINE_INTERVAL_S, "miniters": 1}
    return tqdm(desc=description, **options)
