"""Records how each site's backend was selected and why the others lost, for `--explain` and `core tune`."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field

from core.plan import Binding
from core.planning.inputs.timings import Timings
from core.planning.settings import Settings, flag
from core.planning.solve.backends.matching import Match, Matcher
from core.planning.solve.backends.negotiation import Negotiator, bind
from core.planning.solve.backends.pins import (
    Pin,
)
from core.planning.solve.backends.refusals import EXCLUDED
from core.planning.solve.backends.site_groups import SiteGroup
from core.planning.solve.backends.token_ranges import TokenRange, contenders, fastest_ranges


@dataclass(frozen=True, slots=True)
class Candidate:
    """A backend that was considered for a site group, as `--explain` shows it."""

    match: Match
    lost_because: str
    """Why the backend was not chosen. Empty for a chosen one."""
    tokens: tuple[tuple[int, int], ...] = ()
    """The ranges of token counts that it was chosen for."""
    microseconds: Mapping[int, float] = field(default_factory=dict)
    """Its timings by token count, if it fits and has any."""

    @property
    def name(self) -> str:
        return self.match.installed.backend.name

    @property
    def priority(self) -> int | None:
        """The backend's priority for this need, or None if it has no offer for this type of site."""
        return None if self.match.is_for_another_site_type else self.match.priority


@dataclass(frozen=True, slots=True)
class BackendSelection:
    """How the backend for one site group was selected, for reports."""

    group: SiteGroup
    candidates: tuple[Candidate, ...]
    """Every installed backend of the need's kind: the chosen one, the others that fit, and then the rest."""
    fitting: tuple[str, ...]
    """Names of all backends that can serve this need, the chosen one first."""
    contenders: tuple[Binding, ...]
    """The backends among which timings may choose, as each would be bound. `core tune` times these."""
    timed_sizes: str | None
    """The sizes at which the candidates were timed, if they were."""


def explain_selections(
    groups: Sequence[SiteGroup], settings: Settings, matcher: Matcher, timings: Timings
) -> list[BackendSelection]:
    """Describe, for each site group, which backend was chosen and why each of the others was not."""
    negotiator = Negotiator(settings, matcher, timings, groups)
    return [_selection(group, negotiator, settings, matcher, timings) for group in groups]


def _selection(
    group: SiteGroup, negotiator: Negotiator, settings: Settings, matcher: Matcher, timings: Timings
) -> BackendSelection:
    """List every backend of the group's kind, with the reason why each was or was not chosen."""
    pin = negotiator.effective_pin(group)
    need, allowed, timed = group.need, negotiator.matches(group.need, pin), timings.nearest(group.need)
    is_served = bool(allowed) and not allowed[0].objections
    ranges = fastest_ranges(allowed, need, timed) if is_served else []
    rivals = contenders(allowed, need) if is_served else []
    times = timed.microseconds if timed else {}
    candidates: dict[str, Candidate] = {}
    for each in [*(own.match for own in ranges), *allowed, *negotiator.matches(need, None)]:
        tokens = tuple(own.tokens for own in ranges if own.match is each)
        lost = "" if tokens else each.reasons or f"fits, but {_why_not(each, pin, rivals, times)}"
        own_times = {} if each.objections else times.get(each.installed.id, {})
        candidates.setdefault(each.installed.id, Candidate(each, lost, tokens, own_times))
    fitting = tuple(each.name for each in candidates.values() if not each.match.objections)
    for barred in matcher.registry.of_kind(group.need.KIND):
        if barred.id not in candidates:
            found = matcher.match(barred, need, settings.options, pinned=True)
            rule = EXCLUDED if barred.id in settings.exclude_backend else "is taken on a GPU only if pinned"
            candidates[barred.id] = Candidate(found, found.reasons if found.is_for_another_site_type else rule)
    in_order = sorted(candidates.values(), key=lambda each: each.name if each.priority is None else "")
    bound = tuple(bind(group, TokenRange(each)) for each in rivals)
    sizes = timed.sizes if timed and any(each.microseconds for each in in_order) else None
    return BackendSelection(group, tuple(in_order), fitting, bound, sizes)


def _why_not(loser: Match, pin: Pin | None, rivals: Sequence[Match], timed: Container[str]) -> str:
    """Say why a backend that fits was not chosen. `rivals` starts with the backend of the highest priority."""
    if pin:
        return f"{flag(pin.setting)} pins {pin.backend}"
    if rivals[0].installed.id in timed:
        if loser not in rivals:
            return "has weaker support for CUDA graphs"
        return "was not timed faster" if loser.installed.id in timed else "has no timings; `core tune` takes them"
    return "has a lower priority" if loser.priority < rivals[0].priority else "comes later by name"
