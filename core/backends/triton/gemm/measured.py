"""Built-in tuning results: configurations that `core tune` found to beat the heuristics, for some popular models."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from functools import cache
from pathlib import Path

from core.api.tuning import Knobs

_LARGEST_TIMED = 8192
"""The largest token count that was tuned. A step rarely exceeds it by more than the decodes beside a full chunk."""


def measured_first(architecture: str, shape: str, tokens: int, candidates: Iterable[Knobs]) -> Iterable[Knobs]:
    """Move the tuned configuration for this shape to the front of `candidates`, if there is one.

    On a GPU with a different SM count the candidates may not include it, and the heuristic's choice then stays first.
    """
    if (knobs := _winners(architecture).get((shape, min(tokens, _LARGEST_TIMED)))) is None:
        return candidates
    return sorted(candidates, key=lambda each: asdict(each) != knobs)


@cache
def _winners(architecture: str) -> dict[tuple[str, int], dict[str, int]]:
    path = Path(__file__).with_name(f"{architecture}.json")
    choices = json.loads(path.read_bytes())["choices"] if path.exists() else []
    return {(each["shape"], each["tokens"]): each["knobs"] for each in choices}
