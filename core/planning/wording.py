"""Formatting helpers for reports and messages: sizes, layer ranges, lists, spelling suggestions and tables.

The text of refusals is not here: `problems.py` lists where each is written.
"""

import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby

_MAX_RUNS = 4


def size(count: float) -> str:
    """Format a byte count in GiB, or in MiB if it is below 1 GiB."""
    return f"{count / 2**30:.1f} GiB" if abs(count) >= 2**30 else f"{count / 2**20:.1f} MiB"


def counted(number: int, noun: str) -> str:
    """Format a count with its noun, such as `1 request` or `1,024 requests`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def ranges(numbers: Iterable[int]) -> str:
    """Format numbers as ranges, such as `0-2, 5`.

    Evenly spaced numbers, as in models that alternate kinds of layer, become `5, 11, ..., 59`, and their complement
    becomes `0-61 but 5, 11, ..., 59`.
    """
    ordered = sorted(set(numbers))
    runs = [[n for _, n in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    if len(runs) > _MAX_RUNS:
        if steps := _progression(ordered):
            return steps
        if gaps := _progression(sorted(set(range(ordered[0], ordered[-1])) - set(ordered))):
            return f"{ordered[0]}-{ordered[-1]} but {gaps}"
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def layer_ranges(layers: Iterable[int]) -> str:
    """Format layer numbers as `layers 0-2, 5`. No layers, as for the LM head, give an empty string."""
    distinct = set(layers)
    return f"layer{'s' if len(distinct) > 1 else ''} {ranges(distinct)}" if distinct else ""


def some(items: list[str], shown: int = 3) -> str:
    """Join the first `shown` items with commas, and count the rest: `a, b, c and 2 more`."""
    more = f" and {len(items) - shown} more" if len(items) > shown else ""
    return ", ".join(items[:shown]) + more


def listed(items: Iterable[str]) -> str:
    """Join one or more items as a list in prose: `a, b and c`."""
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def nearest(word: str, known: Iterable[str]) -> str | None:
    """Return the known word that is spelled most like `word`, or None if none is close."""
    return next(iter(difflib.get_close_matches(word, list(known), n=1)), None)


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return ` (did you mean X?)` to append to a message, or an empty string if no known word is close."""
    return f" (did you mean {meant}?)" if (meant := nearest(word, known)) else ""


def table(rows: Sequence[Sequence[str]], header: Sequence[str] = ()) -> Iterator[str]:
    """Yield the lines of an indented, aligned table. Columns that are empty in every row are omitted."""
    kept = [index for index, column in enumerate(zip(*rows, strict=True)) if any(column)]
    cells = [[row[index] for index in kept] for row in ([header, *rows] if header else rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def _progression(numbers: Sequence[int]) -> str | None:
    first, second, *_, last = numbers
    return f"{first}, {second}, ..., {last}" if list(numbers) == list(range(first, last + 1, second - first)) else None


def token_range(low: int, high: int | None) -> str:
    """Word a range of step sizes, such as `up to 64 tokens`. A `high` of None means no limit."""
    if high is None:
        return f"from {counted(low, 'token')}"
    start = "" if low == high else "up to " if low == 1 else f"{low:,} to "
    return start + counted(high, "token")


def timing_table(microseconds: Mapping[str, Mapping[int, float]]) -> Iterator[str]:
    """Yield the lines of a table with a column for each backend's times, and a row for each token count."""
    counts = sorted({count for times in microseconds.values() for count in times})
    rows = [[f"{n:,}", *(f"{times[n]:,.1f}" if n in times else "" for times in microseconds.values())] for n in counts]
    return table(rows, ["tokens", *microseconds]) if rows else iter(())
