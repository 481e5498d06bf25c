"""Chooses among the backends that fit a site by their timings, and gives each the token counts where it is fastest."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import get_args

from core.api import AttentionNeed, GraphSupport
from core.plan import ALL_TOKENS, AnyNeed
from core.planning.inputs.timings import TimedShape
from core.planning.solve.backends.matching import Match

_MIN_SPEEDUP = 1.03
"""The speedup that a backend needs to displace another. Anything less is noise."""


@dataclass(frozen=True, slots=True)
class TokenRange:
    """The backend that runs a site for steps of `tokens[0]` to `tokens[1]` tokens."""

    match: Match
    tokens: tuple[int, int] = ALL_TOKENS


def contenders(matches: Sequence[Match], need: AnyNeed) -> list[Match]:
    """Return the backends among which timings may choose, in the order of `matches`, whose first fits the need.

    A backend with weaker graph support than the first is left out, since a lost graph costs more than a kernel gains.
    In deterministic mode the first has no rivals: two backends, however invariant each, would round differently.
    """
    if getattr(need, "batch_invariant", False):
        return [matches[0]]
    order = get_args(GraphSupport)
    is_captured = getattr(need, "phase", None) != "prefill"
    least = order.index(matches[0].offer.graph) if is_captured else 0
    return [each for each in matches if not each.objections and order.index(each.offer.graph) >= least]


def fastest_ranges(matches: Sequence[Match], need: AnyNeed, timed: TimedShape | None) -> list[TokenRange]:
    """Return the backends for a need, in the order of their token ranges. `matches` is in the order of priority.

    The first keeps the whole site unless it was timed, so that a newly installed backend is not outranked by old
    timings. Several backends share a site only if they have the same packing, and so need one copy of the weights, or
    if it is GQA prefill, which no graph captures and whose backends all read one KV cache.
    """
    times = timed.microseconds if timed else {}
    rivals = [each for each in contenders(matches, need) if each.installed.id in times] if times else []
    if len(rivals) < 2 or rivals[0] is not matches[0]:
        return [TokenRange(matches[0])]
    counts = sorted(set.intersection(*(set(times[each.installed.id]) for each in rivals)))
    if not counts:
        return [TokenRange(matches[0])]

    def cost(winners: Sequence[Match]) -> float:
        """The geometric mean of the times, in which small and large steps count alike."""
        logs = (math.log(times[each.installed.id][count]) for each, count in zip(winners, counts, strict=True))
        return math.exp(sum(logs) / len(counts))

    # A backend with a private packing can only have the site to itself.
    teams: dict[str, list[Match]] = {}
    is_shared = isinstance(need, AttentionNeed) and (need.variant, need.phase) == ("gqa", "prefill")
    for each in rivals:
        teams.setdefault("all" if is_shared else each.offer.packing or each.installed.id, []).append(each)
    first, *others = (_winners(team, counts, times) for team in teams.values())
    best = min(others, key=cost, default=first)
    return _merged(best if cost(best) * _MIN_SPEEDUP <= cost(first) else first, counts)


def _winners(team: Sequence[Match], counts: Sequence[int], times: Mapping[str, Mapping[int, float]]) -> list[Match]:
    """Return the fastest backend at each token count. A near tie goes to the winner of the count before."""
    winners, holder = [], team[0]
    for count in counts:
        own = [times[each.installed.id][count] for each in team]
        if min(own) * _MIN_SPEEDUP <= times[holder.installed.id][count]:
            holder = team[own.index(min(own))]
        winners.append(holder)
    return winners


def _merged(winners: Sequence[Match], counts: Sequence[int]) -> list[TokenRange]:
    """Turn the winner of each count into ranges. A count stands for the steps above the count before it."""
    ranges: list[TokenRange] = []
    for match, run in groupby(zip(winners, counts, strict=True), key=lambda pair: pair[0]):
        low, high = ranges[-1].tokens[1] + 1 if ranges else ALL_TOKENS[0], max(count for _, count in run)
        ranges.append(TokenRange(match, (low, ALL_TOKENS[1] if high == counts[-1] else high)))
    return ranges
