"""Wraps and colours reports on a terminal. In a pipe they stay plain, with each sentence or command on one line."""

import os
import re
import shutil
import sys

from core.planning.explain.report import UNWRAPPED

_NARROWEST, _WIDEST = 60, 120
_STYLES = {"Servable": "1;32", "Refused": "1;31"}
_HEADING = re.compile(r"^(Servable|Refused|Fix(?: \d)?|Estimate|Ruled out|Notes|Candidates)\b", re.M)


def width() -> int:
    """Return the width to wrap a report to. Piped output is not wrapped unless `COLUMNS` is set."""
    if not (sys.stdout.isatty() or os.environ.get("COLUMNS")):
        return UNWRAPPED
    return min(max(shutil.get_terminal_size().columns, _NARROWEST), _WIDEST)


def show(report: str) -> None:
    """Print a report, with its headings highlighted if the output is a colour terminal."""
    if sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
        report = _HEADING.sub(lambda found: f"\x1b[{_STYLES.get(found[1], '1')}m{found[1]}\x1b[0m", report)
    print(report, flush=True)
