"""The tiles that `core tune` found faster than the rules' guess, for the shapes of some much-served models."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from functools import cache
from pathlib import Path

from core.api.tuning import Knobs

_LARGEST_TIMED = 8192
"""A step is seldom longer than by the few tokens that decode beside a whole chunk."""


def measured_first(architecture: str, shape: str, tokens: int, candidates: Iterable[Knobs]) -> Iterable[Knobs]:
    """A GPU with another number of multiprocessors may not list the winner, and then keeps the guess."""
    if (knobs := _winners(architecture).get((shape, min(tokens, _LARGEST_TIMED)))) is None:
        return candidates
    return sorted(candidates, key=lambda each: asdict(each) != knobs)


@cache
def _winners(architecture: str) -> dict[tuple[str, int], dict[str, int]]:
    path = Path(__file__).with_name(f"{architecture}.json")
    choices = json.loads(path.read_bytes())["choices"] if path.exists() else []
    return {(each["shape"], each["tokens"]): each["knobs"] for each in choices}
