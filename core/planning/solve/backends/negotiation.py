"""Chooses a backend for every site by matching needs against offers. It does no I/O."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from core.api import CPU
from core.plan import AnyNeed, Binding
from core.planning.inputs.plugins.declarations import libraries_of
from core.planning.inputs.timings import Timings
from core.planning.problems import Edit, Problem
from core.planning.settings import Settings
from core.planning.solve.backends.matching import Match, Matcher
from core.planning.solve.backends.pins import (
    Pin,
    pin_for,
    read_pins,
    within_offered_formats,
    within_offered_phases,
    within_offered_variants,
)
from core.planning.solve.backends.refusals import Refusal, describe_sites, refusal_of, unknown_backend_problem
from core.planning.solve.backends.site_groups import SiteGroup
from core.planning.solve.backends.token_ranges import TokenRange, fastest_ranges
from core.planning.wording import listed


@dataclass(frozen=True, slots=True)
class Stack:
    """The backends chosen for all site groups under one KV layout and page size, with any problems."""

    groups: Sequence[SiteGroup]
    bindings: tuple[Binding, ...]
    problems: tuple[Problem, ...]
    notes: tuple[str, ...]
    rank: tuple[int, int]
    """The sort key among stacks. Lower is better: fewer objections, then higher priorities."""
    unknown_pins: tuple[Pin, ...] = ()
    """The pins that name no installed backend. Their sites were left to `auto`."""
    refused_pins: frozenset[str] = frozenset()
    """The settings that pin a backend which does not fit."""


def negotiate(
    cache_configs: Iterable[Sequence[SiteGroup]], settings: Settings, matcher: Matcher, timings: Timings
) -> Stack:
    """Choose backends under each KV cache configuration, and return the best stack. Among equals, the first wins."""
    configs = list(cache_configs)

    def best_under(flags: Settings) -> Stack:
        return min(map(Negotiator(flags, matcher, timings, configs[0]).choose_stack, configs), key=lambda it: it.rank)

    def is_accepted(pin: Pin, backend: str) -> bool:
        other = best_under(Edit(pin.setting, backend).applied_to(settings))
        return pin.setting not in other.refused_pins and len(other.problems) <= len(stack.problems)

    stack = best_under(settings)
    unknown = (
        unknown_backend_problem(pin, stack.groups, settings, matcher, partial(is_accepted, pin))
        for pin in stack.unknown_pins
    )
    return replace(stack, problems=(*unknown, *stack.problems))


class Negotiator:
    """Applies the pins, exclusions, priorities and timings of one command to site groups."""

    def __init__(self, settings: Settings, matcher: Matcher, timings: Timings, groups: Sequence[SiteGroup]) -> None:
        """Read the pins. `groups` may come from any cache configuration, since all have the same linear layers."""
        self._settings = settings
        self._matcher = matcher
        self._timings = timings
        self._registry = matcher.registry
        self._device = matcher.host.device.architecture
        self._match = partial(matcher.match, options=settings.options)
        self._pins: list[Pin] = []
        self._pin_notes: list[str] = []
        for given in read_pins(settings):  # The narrower pins come first, and keep what they match.
            unpinned = ((each.role, each.need) for each in groups if not pin_for(each.role, each.need, self._pins))
            pin, left = within_offered_formats(given, unpinned, self._registry)
            pin, variants = within_offered_variants(pin, ((each.role, each.need) for each in groups), self._registry)
            pin, phases = within_offered_phases(pin, (each.need for each in groups), self._registry)
            self._pins.append(pin)
            if phases:
                self._pin_notes.append(f"{pin} leaves {listed(phases)} to auto, for which it has no offer")
            if left := left or variants:
                self._pin_notes.append(f"{pin} leaves the {listed(left)} layers to auto: it does not offer them")
        self.matches = cache(self._find_matches)  # Only attention needs differ between cache configurations.

    def choose_stack(self, groups: Sequence[SiteGroup]) -> Stack:
        """Bind each site group to its best backend, and collect the problems of the groups that have none."""
        used = [pin_for(group.role, group.need, self._pins) for group in groups]
        unknown = [pin for pin in self._pins if pin in used and not self._is_provided(pin)]
        notes = self._pin_notes + [_unused_pin_note(pin, groups) for pin in self._pins if pin not in used]
        bindings = []
        rankings = []
        refused: dict[Refusal, list[SiteGroup]] = {}
        refused_pins: set[Pin | None] = set()
        objections = priority = 0
        for group, requested in zip(groups, used, strict=True):
            pin = self.effective_pin(group)
            matches = self.matches(group.need, pin)
            if requested and not pin and requested not in (*unknown, *refused_pins):
                notes.append(
                    f"the draft does without {requested}, which {self.matches(group.need, requested)[0].reasons}"
                )
            if matches and not (best := matches[0]).objections:
                timed = self._timings.nearest(group.need)
                bindings += [bind(group, each) for each in fastest_ranges(matches, group.need, timed)]
                priority += best.priority
                rankings += [] if timed and best.installed.id in timed.microseconds else [matches]
                notes += () if requested else _passed_over_notes(matches)
            else:
                objections += len(matches[0].objections) if matches else 1
                refused.setdefault(refusal_of(group, matches, pin, self._settings, self._matcher), []).append(group)
                refused_pins.add(pin)
        notes += _ranking_notes(rankings, self._device)
        problems = tuple(cause.at(describe_sites(each)) for cause, each in refused.items())
        rank, unfit = (objections, -priority), frozenset(pin.setting for pin in refused_pins if pin)
        return Stack(groups, tuple(bindings), problems, tuple(dict.fromkeys(notes)), rank, tuple(unknown), unfit)

    def _is_provided(self, pin: Pin) -> bool:
        return self._registry.find(pin.selector.kind, pin.backend) is not None

    def effective_pin(self, group: SiteGroup) -> Pin | None:
        """Return the pin that binds a group, or None if the backend is chosen automatically after all.

        That happens if the pin names no installed backend, or if it is the target's pin and does not fit the draft.
        """
        pin = pin_for(group.role, group.need, self._pins)
        if not (pin and self._is_provided(pin)):
            return None
        return None if pin.selector.role != group.role and self.matches(group.need, pin)[0].objections else pin

    def _find_matches(self, need: AnyNeed, pin: Pin | None) -> list[Match]:
        """Return the candidate backends for a need, best first. With a pin, the pinned backend is the only one."""
        if pin and (pinned := self._registry.find(need.KIND, pin.backend)):
            return [self._match(pinned, need, pinned=True)]
        matches = [
            self._match(each, need, pinned=False)
            for each in self._registry.of_kind(need.KIND)
            if each.id not in self._settings.exclude_backend and (need.device == CPU or each.backend.auto_on_gpu)
        ]
        return sorted(
            matches,
            key=lambda m: (m.is_for_another_site_type, len(m.objections), -m.priority, m.installed.backend.name),
        )


def _unused_pin_note(pin: Pin, groups: Sequence[SiteGroup]) -> str:
    if any(pin.selector.matches(group.role, group.need) for group in groups):
        return f"{pin} has no effect: narrower flags pin all that it matches"
    if pin.selector.kind == "dispatch":
        return f"{pin} has no effect: it applies only to experts on several ranks"
    return f"{pin} matches no layer of this model"


def _passed_over_notes(matches: list[Match]) -> Iterator[str]:
    """Yield a note for each backend that would have won if other libraries were installed."""
    best, *others = matches
    for each in others:
        if each.offered and each.priority > best.priority:
            yield f"auto passed over {each.installed.id}, which {each.reasons}"


def bind(group: SiteGroup, token_range: TokenRange) -> Binding:
    """Return the binding of a site group to a backend, for a range of token counts."""
    chosen = token_range.match
    backend = chosen.installed.backend
    workspace = chosen.offer.workspace_bytes
    proven = backend.has_run_on if chosen.offer.has_run_on is None else chosen.offer.has_run_on
    return Binding(
        role=group.role,
        need=group.need,
        sites=group.sites,
        layers=group.layers,
        backend=backend.name,
        plugin=chosen.installed.plugin,
        factory=backend.factory,
        libraries=libraries_of(backend, chosen.offer),
        graph=chosen.offer.graph,
        activation_quant=chosen.offer.activation_quant,
        workspace_bytes=backend.workspace_bytes if workspace is None else workspace,
        has_run=group.need.device in proven,
        tokens=token_range.tokens,
        padding=chosen.offer.padding,
        # A kernel may take a quantized input in only some sizes of step, and a fused quantization rounds differently.
        takes="plain" if getattr(group.need, "batch_invariant", False) else chosen.offer.takes,
        updatable=backend.updatable if chosen.offer.updatable is None else chosen.offer.updatable,
    )


def _ranking_notes(rankings: Sequence[Sequence[Match]], device: str) -> Iterator[str]:
    """Yield a note that names the automatic choices whose priorities were not measured on this GPU.

    Each ranking holds one need's matches, best first.
    """
    unmeasured = set()
    for ranking in rankings:
        # The torch reference, of priority 0, and whatever ranks below it make no claim to speed.
        top_two = [each.installed for each in ranking if not each.objections and each.priority > 0][:2]
        if len(top_two) == 2 and not all(device in each.backend.measured_on for each in top_two):
            unmeasured.add(f"{top_two[0].id} over {top_two[1].backend.name}")
    if unmeasured and device != CPU:
        yield f"auto's ranking is unmeasured on {device}, so a pin may be faster: {', '.join(sorted(unmeasured))}"
