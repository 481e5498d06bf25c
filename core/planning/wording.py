"""How reports write sizes and layers."""

from collections.abc import Iterable
from itertools import groupby


def size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if abs(count) >= 2**30 else f"{count / 2**20:.1f} MiB"


def layer_ranges(layers: Iterable[int]) -> str:
    """`layers 0-2, 5`, or nothing for a site outside the layers."""
    ordered = sorted(set(layers))
    runs = [[n for _, n in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    text = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return text and f"layer{'s' if len(ordered) > 1 else ''} {text}"


def some(items: list[str], shown: int = 3) -> str:
    more = f" and {len(items) - shown} more" if len(items) > shown else ""
    return ", ".join(items[:shown]) + more
