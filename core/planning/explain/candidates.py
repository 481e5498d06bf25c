"""What `--explain` says of each site: how every backend fared, and the timings that decided between them."""

from collections.abc import Iterator
from typing import Any

from core.plan import ALL_TOKENS
from core.planning.explain.result import PlanningResult
from core.planning.solve.backends.refusals import describe_sites
from core.planning.solve.backends.selections import BackendSelection, Candidate
from core.planning.wording import timing_table, token_range


def folded_selections(result: PlanningResult) -> list[tuple[str, BackendSelection]]:
    """Group the sites of one role, kind and weight format whose candidates fared the same, and name each group."""
    alike: dict[tuple[Any, ...], list[BackendSelection]] = {}
    for selection in result.selections:
        group, words = selection.group, [(each.name, each.priority, outcome(each)) for each in selection.candidates]
        timed = selection.timed_sizes and (selection.timed_sizes, getattr(group.need, "phase", None))
        key = (group.role, group.need.KIND, getattr(group.need, "weight_format", None), timed, *words)
        alike.setdefault(key, []).append(selection)
    return [(describe_sites([each.group for each in same]), same[0]) for same in alike.values()]


def outcome(candidate: Candidate) -> str:
    """Say why a backend was not chosen, or for which steps it was."""
    if candidate.lost_because or candidate.tokens == (ALL_TOKENS,):
        return candidate.lost_because or "is chosen"
    return f"is chosen: {', and '.join(token_range(low, high) for low, high in _open_ended(candidate))}"


def to_record(candidate: Candidate) -> dict[str, Any]:
    """Return a candidate's entry in the JSON of `--explain`."""
    return {
        "backend": candidate.name,
        "plugin": candidate.match.installed.plugin,
        "priority": candidate.priority,
        "lost_because": candidate.lost_because or None,
        "tokens": list(map(list, _open_ended(candidate))),
        "microseconds": {str(count): time for count, time in candidate.microseconds.items()},
    }


def timing_lines(selection: BackendSelection) -> Iterator[str]:
    """Yield the lines of a table of the candidates' times at each token count, or nothing if none was timed."""
    if not (timed := [each for each in selection.candidates if each.microseconds]):
        return
    yield f"microseconds a call, timed with {selection.timed_sizes}:"
    yield from timing_table({each.name: each.microseconds for each in timed})


def _open_ended(candidate: Candidate) -> list[tuple[int, int | None]]:
    return [(low, None if high == ALL_TOKENS[1] else high) for low, high in candidate.tokens]
