"""The lengths of draft that a plan's decode steps may run, and the tokens that each yields."""

import math
from dataclasses import dataclass

from core.plan import Plan

_BISECTIONS = 20


@dataclass(frozen=True, slots=True)
class DraftLength:
    """One kind of decode step. The default is a step without a draft."""

    verified: int = 1
    """The tokens that it runs for each request."""
    gained: float = 1
    """The tokens that a request keeps, on average."""
    most_requests: float = math.inf


def draft_lengths(plan: Plan, accept: float) -> list[DraftLength]:
    """List the lengths that the engine chooses among, given the accept length of a whole draft."""
    if not plan.speculation:
        return [DraftLength()]
    need = plan.speculation.need
    chance = _chance_of_a_token(accept, need.depth)
    return [
        DraftLength(tokens, accept if tokens == need.draft_tokens else _gained(chance, tokens), limit)
        for tokens, limit in plan.verify_limits.items()
    ]


def _gained(chance: float, depth: int) -> float:
    return sum(chance**position for position in range(depth))


def _chance_of_a_token(accept: float, depth: int) -> float:
    """Return the chance of accepting a draft token, taken as the same at each position, that yields `accept`."""
    low, high = 0.0, 1.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if _gained(middle, depth) < accept else (low, middle)
    return low
