"""Chooses a backend for every site by matching needs against offers, or words why a site has none. It does no I/O."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

from core.api import CPU, AttentionNeed, LinearNeed, MoENeed, RecurrentNeed, Role, SpeculativeNeed
from core.plan import AnyNeed, Binding
from core.planning.inputs.declarations import libraries_of
from core.planning.inputs.shipped_plugins import install_hint_for_backend
from core.planning.inputs.timings import Timings
from core.planning.problems import Edit, Problem
from core.planning.settings import Settings, flag
from core.planning.solve.matching import Match, Matcher
from core.planning.solve.notes import ranking_notes
from core.planning.solve.parallelism import other_parallel_sizes
from core.planning.solve.pins import (
    Pin,
    pin_for,
    read_pins,
    within_offered_formats,
    within_offered_phases,
    within_offered_variants,
)
from core.planning.solve.token_ranges import TokenRange, contenders, fastest_ranges
from core.planning.wording import layer_ranges, listed, nearest, suggestion

_SETTING_BEHIND_TRAIT = {
    "kv_dtype": "kv_cache_dtype",
    "page_size": "page_size",
    "dtype": "dtype",
    "weight_format": "quantization",
    "ep_size": "ep_size",
    "routed": "moe_a2a_backend",
    "state_dtype": "mamba_ssm_dtype",
    "draft_tokens": "speculative_num_draft_tokens",
    "mask": "speculative_eagle_topk",
    "batch_invariant": "enable_deterministic_inference",
}

_EXCLUDED = "is ruled out by --exclude-backend"
_SHARDED_TRAITS = {"rows", "columns", "intermediate", "kv_heads", "key_heads", "group_size", None}
_SPECULATIVE_SIZES = (
    "speculative_num_draft_tokens",
    "speculative_dflash_block_size",
    "speculative_num_steps",
    "speculative_eagle_topk",
)


@dataclass(frozen=True, slots=True)
class SiteGroup:
    """All the sites of the target, or of the draft, that have the same need and so get the same backend."""

    role: Role
    need: AnyNeed
    sites: tuple[str, ...]
    layers: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Stack:
    """The backends chosen for all site groups under one KV layout and page size, with any problems."""

    groups: Sequence[SiteGroup]
    bindings: tuple[Binding, ...]
    problems: tuple[Problem, ...]
    notes: tuple[str, ...]
    rank: tuple[int, int]
    """The sort key among stacks. Lower is better: fewer objections, then higher priorities."""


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
    return list(map(_Negotiator(settings, matcher, timings, groups).explain, groups))


def negotiate(
    cache_configs: Iterable[Sequence[SiteGroup]], settings: Settings, matcher: Matcher, timings: Timings
) -> Stack:
    """Choose backends under each KV cache configuration, and return the best stack. Among equals, the first wins."""
    first, *others = cache_configs
    negotiator = _Negotiator(settings, matcher, timings, first)
    return min(map(negotiator.choose_stack, [first, *others]), key=lambda stack: stack.rank)


@dataclass(frozen=True, slots=True)
class _Refusal:
    """Why a site group has no backend. Groups with equal refusals are reported together, as one problem."""

    lead: str
    reasons: tuple[str, ...]
    edits: tuple[Edit, ...]

    def at(self, place: str) -> Problem:
        message = f"{place}: {self.lead} {'; '.join(self.reasons)}"
        return Problem(message, self.edits, (place, self.lead, *self.reasons))


class _Negotiator:
    """Applies the pins, exclusions, priorities and timings of one command to site groups."""

    def __init__(self, settings: Settings, matcher: Matcher, timings: Timings, groups: Sequence[SiteGroup]) -> None:
        """Read the pins. `groups` may come from any cache configuration, since all have the same linear layers."""
        self._settings = settings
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
        self._matches = cache(self._find_matches)  # Only attention needs differ between cache configurations.

    def choose_stack(self, groups: Sequence[SiteGroup]) -> Stack:
        """Bind each site group to its best backend, and collect the problems of the groups that have none."""
        used = [pin_for(group.role, group.need, self._pins) for group in groups]
        unknown = [pin for pin in self._pins if pin in used and not self._is_provided(pin)]
        notes = self._pin_notes + [_unused_pin_note(pin, groups) for pin in self._pins if pin not in used]
        bindings = []
        rankings = []
        refused: dict[_Refusal, list[SiteGroup]] = {}
        refused_pins: set[Pin | None] = set()
        objections = priority = 0
        for group, requested in zip(groups, used, strict=True):
            pin = self._effective_pin(group, requested)
            matches = self._matches(group.need, pin)
            if requested and not pin and requested not in (*unknown, *refused_pins):
                notes.append(
                    f"the draft does without {requested}, which {self._matches(group.need, requested)[0].reasons}"
                )
            if matches and not (best := matches[0]).objections:
                timed = self._timings.nearest(group.need)
                bindings += [_bind(group, each) for each in fastest_ranges(matches, group.need, timed)]
                priority += best.priority
                rankings += [] if timed and best.installed.id in timed.microseconds else [matches]
                notes += () if requested else _passed_over_notes(matches)
            else:
                objections += len(matches[0].objections) if matches else 1
                refused.setdefault(self._refusal(group, matches, pin), []).append(group)
                refused_pins.add(pin)
        notes += ranking_notes(rankings, self._device)
        problems = [self._unknown_backend_problem(pin) for pin in unknown]
        problems += [cause.at(describe_sites(each)) for cause, each in refused.items()]
        return Stack(groups, tuple(bindings), tuple(problems), tuple(dict.fromkeys(notes)), (objections, -priority))

    def explain(self, group: SiteGroup) -> BackendSelection:
        """List every backend of the group's kind, with the reason why each was or was not chosen."""
        pin = self._effective_pin(group, pin_for(group.role, group.need, self._pins))
        need, allowed, timed = group.need, self._matches(group.need, pin), self._timings.nearest(group.need)
        is_served = bool(allowed) and not allowed[0].objections
        ranges = fastest_ranges(allowed, need, timed) if is_served else []
        rivals = contenders(allowed, need) if is_served else []
        times = timed.microseconds if timed else {}
        candidates: dict[str, Candidate] = {}
        for each in [*(own.match for own in ranges), *allowed, *self._matches(need, None)]:
            tokens = tuple(own.tokens for own in ranges if own.match is each)
            lost = "" if tokens else each.reasons or f"fits, but {_why_not(each, pin, rivals, times)}"
            own_times = {} if each.objections else times.get(each.installed.id, {})
            candidates.setdefault(each.installed.id, Candidate(each, lost, tokens, own_times))
        fitting = tuple(each.name for each in candidates.values() if not each.match.objections)
        for barred in self._registry.of_kind(group.need.KIND):
            if barred.id not in candidates:
                found = self._match(barred, group.need, pinned=True)
                rule = _EXCLUDED if barred.id in self._settings.exclude_backend else "is taken on a GPU only if pinned"
                candidates[barred.id] = Candidate(found, found.reasons if found.is_for_another_site_type else rule)
        in_order = sorted(candidates.values(), key=lambda each: each.name if each.priority is None else "")
        bound = tuple(_bind(group, TokenRange(each)) for each in rivals)
        sizes = timed.sizes if timed and any(each.microseconds for each in in_order) else None
        return BackendSelection(group, tuple(in_order), fitting, bound, sizes)

    def _is_provided(self, pin: Pin) -> bool:
        return self._registry.find(pin.selector.kind, pin.backend) is not None

    def _effective_pin(self, group: SiteGroup, pin: Pin | None) -> Pin | None:
        """Return the pin that binds a group, or None if the backend is chosen automatically after all.

        That happens if the pin names no installed backend, or if it is the target's pin and does not fit the draft.
        """
        if not (pin and self._is_provided(pin)):
            return None
        return None if pin.selector.role != group.role and self._matches(group.need, pin)[0].objections else pin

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

    def _refusal(self, group: SiteGroup, matches: list[Match], pin: Pin | None) -> _Refusal:
        """Word why no backend serves a group, and collect the edits that might help, the most promising first."""
        need = group.need
        matches = [each for each in matches if not each.is_for_another_site_type] or matches
        matches = sorted(matches, key=lambda each: (len(each.objections), each.installed.id))
        objections = [objection for each in matches for objection in each.objections]
        traits = [objection.trait for objection in objections]
        # A limit that spans traits does not say which of them to change.
        traits += _SETTING_BEHIND_TRAIT if any(not m.offered and not m.objections[0].trait for m in matches) else ()
        blamed = [_SETTING_BEHIND_TRAIT.get(trait or "") for trait in traits]
        edits = [*self._instead_of(pin)] if pin else [Edit.drop("exclude_backend")]
        edits += map(Edit.drop, _SPECULATIVE_SIZES if isinstance(need, SpeculativeNeed) else ())
        edits += [Edit.drop(setting) for setting in blamed if setting]
        edits += [edit for objection in objections for edit in objection.edits]
        mismatched = {objection.trait for each in matches if not each.offered for objection in each.objections}
        if self._settings.tp_size > 1 and _SHARDED_TRAITS & mismatched:
            edits += other_parallel_sizes(self._settings, isinstance(need, MoENeed))
        if group.role == "draft" or (isinstance(need, AttentionNeed | RecurrentNeed) and need.phase == "verify"):
            edits.append(Edit.drop("speculative_algorithm"))
        changes = tuple(edit for edit in dict.fromkeys(edits) if edit.applied_to(self._settings) != self._settings)
        if pin:
            reasons = tuple(each.text for each in matches[0].objections)
            return _Refusal(f"{flag(pin.setting)} pins {pin.backend}, which", reasons, changes)
        lines = [f"{each.installed.backend.name} {each.reasons}" for each in matches]
        excluded = [each for each in self._registry.of_kind(need.KIND) if each.id in self._settings.exclude_backend]
        lines += [f"{each.backend.name} {_EXCLUDED}" for each in excluded]
        return _Refusal("no backend fits:", tuple(lines), changes)

    def _unknown_backend_problem(self, pin: Pin) -> Problem:
        names = [each.backend.name for each in self._registry.of_kind(pin.selector.kind)]
        message, edits = f"{pin}: no installed plugin provides this backend", self._instead_of(pin)
        if advice := install_hint_for_backend(f"{pin.selector.kind}:{pin.backend}"):
            return Problem(message + advice, edits)
        message += f"{suggestion(pin.backend.lower(), names)}; installed are {', '.join(names) or 'none'}"
        meant = nearest(pin.backend.lower(), names)
        return Problem(message, tuple(dict.fromkeys((Edit(pin.setting, meant), *edits))) if meant else edits)

    def _instead_of(self, pin: Pin) -> tuple[Edit, ...]:
        """Return the edits that do without a pinned backend.

        Dropping the pin leaves the choice to `auto`. A dispatcher's pin also turns all-to-all on, so the other
        dispatchers come first.
        """
        others = self._registry.of_kind("dispatch") if pin.selector.kind == "dispatch" else []
        names = [each.backend.name for each in sorted(others, key=lambda each: -each.backend.priority)]
        return *(Edit(pin.setting, name) for name in names if name != pin.backend), Edit.drop(pin.setting)


def _why_not(loser: Match, pin: Pin | None, rivals: Sequence[Match], timed: Container[str]) -> str:
    """Say why a backend that fits was not chosen. `rivals` starts with the backend of the highest priority."""
    if pin:
        return f"{flag(pin.setting)} pins {pin.backend}"
    if rivals[0].installed.id in timed:
        if loser not in rivals:
            return "has weaker support for CUDA graphs"
        return "was not timed faster" if loser.installed.id in timed else "has no timings; `core tune` takes them"
    return "has a lower priority" if loser.priority < rivals[0].priority else "comes later by name"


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


def _bind(group: SiteGroup, token_range: TokenRange) -> Binding:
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
        # A kernel may take a quantized input in only some sizes of step, and a fused quantization rounds differently.
        takes="plain" if getattr(group.need, "batch_invariant", False) else chosen.offer.takes,
        updatable=backend.updatable if chosen.offer.updatable is None else chosen.offer.updatable,
    )


def describe_sites(groups: Sequence[SiteGroup]) -> str:
    """Name some site groups for a message, such as `target layers 0-35, attention (prefill, decode)`."""
    if isinstance(need := groups[0].need, SpeculativeNeed):
        return f"the speculative worker ({need.algorithm})"
    roles = " and ".join(dict.fromkeys(group.role for group in groups))
    layers = layer_ranges(layer for group in groups for layer in group.layers) or groups[0].sites[0]
    phases = dict.fromkeys(d.need.phase for d in groups if isinstance(d.need, AttentionNeed | RecurrentNeed))
    formats = dict.fromkeys(d.need.weight_format for d in groups if isinstance(d.need, LinearNeed | MoENeed))
    details = ", ".join([*phases, *formats])
    return f"{roles} {layers}, {groups[0].need.KIND}" + (f" ({details})" if details else "")
