"""Needs against offers: a backend for every site, or every reason why some site has none. No I/O."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from core.api import CPU, AttentionNeed, LinearNeed, MoENeed, Role, SpeculativeNeed
from core.plan import AnyNeed, Binding
from core.planning.host import Host
from core.planning.layout import other_splits
from core.planning.matching import Match, match
from core.planning.pins import Pin, pin_for, read_pins
from core.planning.problems import Edit, Problem
from core.planning.registry import Registry
from core.planning.settings import Settings, flag, suggestion
from core.planning.wording import layer_ranges

_SETTING_BEHIND_TRAIT = {
    "kv_dtype": "kv_cache_dtype",
    "page_size": "page_size",
    "dtype": "dtype",
    "weight_format": "quantization",
    "ep_size": "ep_size",
    "mask": "speculative_eagle_topk",
}

_CUT_TRAITS = {"rows", "columns", "intermediate", "kv_heads", "group_size", None}
_SPECULATIVE_SIZES = ("speculative_num_draft_tokens", "speculative_num_steps", "speculative_eagle_topk")


@dataclass(frozen=True, slots=True)
class Demand:
    """All sites of one role that have the same need."""

    role: Role
    need: AnyNeed
    sites: tuple[str, ...]
    layers: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Stack:
    demands: Sequence[Demand]
    bindings: tuple[Binding, ...]
    problems: tuple[Problem, ...]
    notes: tuple[str, ...]
    rank: tuple[int, int]
    """Lower is better: fewer objections, then higher priorities."""


def negotiate(alternatives: Iterable[Sequence[Demand]], settings: Settings, registry: Registry, host: Host) -> Stack:
    """The best stack over alternatives that differ in what sites share. Among equals, the first wins."""
    negotiator = _Negotiator(settings, registry, host)
    return min(map(negotiator.settle, alternatives), key=lambda stack: stack.rank)


class _Negotiator:
    def __init__(self, settings: Settings, registry: Registry, host: Host) -> None:
        self._settings = settings
        self._registry = registry
        self._host = host
        self._pins = read_pins(settings)
        self._matches = cache(self._find_matches)  # Only attention's needs differ between alternatives.

    def settle(self, demands: Sequence[Demand]) -> Stack:
        used = [pin_for(demand.role, demand.need, self._pins) for demand in demands]
        unknown = [p for p in self._pins if p in used and not self._registry.find(p.selector.kind, p.backend)]
        notes = [_idle(pin, demands) for pin in self._pins if pin not in used]
        bindings = []
        refused: dict[tuple[str, tuple[Edit, ...]], list[Demand]] = {}
        objections = priority = 0
        for demand, pin in zip(demands, used, strict=True):
            pin = None if pin in unknown else pin
            matches = self._matches(demand.need, pin)
            if pin and pin.selector.role != demand.role and matches[0].objections:
                notes.append(f"the draft does without {pin}, which {matches[0].reasons}")
                pin, matches = None, self._matches(demand.need, None)
            if matches and not (best := matches[0]).objections:
                bindings.append(_bind(demand, best))
                priority += best.priority
                notes += _passed_over(matches)
            else:
                objections += len(matches[0].objections) if matches else 1
                cause = self._cause(demand, matches, pin)
                refused.setdefault(cause, []).append(demand)
        problems = [self._unknown_backend(pin) for pin in unknown]
        problems += [Problem(f"{_where(each)}: {text}", edits) for (text, edits), each in refused.items()]
        return Stack(demands, tuple(bindings), tuple(problems), tuple(dict.fromkeys(notes)), (objections, -priority))

    def _find_matches(self, need: AnyNeed, pin: Pin | None) -> list[Match]:
        """The candidates for a need, best first."""
        if pin and (pinned := self._registry.find(need.KIND, pin.backend)):
            return [match(pinned, need, self._host, self._settings.options, pinned=True)]
        matches = [
            match(each, need, self._host, self._settings.options, pinned=False)
            for each in self._registry.of_kind(need.KIND)
            if each.id not in self._settings.exclude_backend and (need.device == CPU or each.backend.auto_on_gpu)
        ]
        return sorted(
            matches, key=lambda m: (m.is_of_another_sort, len(m.objections), -m.priority, m.installed.backend.name)
        )

    def _cause(self, demand: Demand, matches: list[Match], pin: Pin | None) -> tuple[str, tuple[Edit, ...]]:
        need = demand.need
        matches = [each for each in matches if not each.is_of_another_sort] or matches
        matches = sorted(matches, key=lambda each: (len(each.objections), each.installed.id))
        objections = [objection for each in matches for objection in each.objections]
        traits = [objection.trait for objection in objections]
        # A limit that spans traits does not say which of them to change.
        traits += _SETTING_BEHIND_TRAIT if any(not m.offered and not m.objections[0].trait for m in matches) else ()
        blamed = [_SETTING_BEHIND_TRAIT.get(trait or "") for trait in traits]
        edits = [Edit.drop(pin.setting if pin else "exclude_backend")]
        edits += map(Edit.drop, _SPECULATIVE_SIZES if isinstance(need, SpeculativeNeed) else ())
        edits += [Edit.drop(setting) for setting in blamed if setting]
        edits += [objection.edit for objection in objections if objection.edit]
        edits += other_splits(self._settings) if self._settings.tp_size > 1 and _CUT_TRAITS & set(traits) else ()
        if demand.role == "draft" or (isinstance(need, AttentionNeed) and need.phase == "verify"):
            edits.append(Edit.drop("speculative_algorithm"))
        changes = tuple(edit for edit in dict.fromkeys(edits) if edit.applied_to(self._settings) != self._settings)
        if pin:
            return f"{flag(pin.setting)} pins {pin.backend}, which {matches[0].reasons}", changes
        lines = [f"{each.installed.backend.name} {each.reasons}" for each in matches]
        excluded = [each for each in self._registry.of_kind(need.KIND) if each.id in self._settings.exclude_backend]
        lines += [f"{each.backend.name} is ruled out by --exclude-backend" for each in excluded]
        return "\n".join(["no backend fits", *lines]), changes

    def _unknown_backend(self, pin: Pin) -> Problem:
        names = [each.backend.name for each in self._registry.of_kind(pin.selector.kind)]
        message = f"{pin}: no installed plugin provides this backend{suggestion(pin.backend, names)}"
        return Problem(f"{message}; installed are {', '.join(names) or 'none'}", (Edit.drop(pin.setting),))


def _idle(pin: Pin, demands: Sequence[Demand]) -> str:
    if any(pin.selector.matches(demand.role, demand.need) for demand in demands):
        return f"{pin} has no effect: narrower flags pin all that it matches"
    return f"{pin} matches no layer of this model"


def _passed_over(matches: list[Match]) -> Iterator[str]:
    """The backends that would have won on a host with other libraries, which the operator can change."""
    best, *others = matches
    for each in others:
        if each.offered and each.priority > best.priority:
            yield f"auto passed over {each.installed.id}, which {each.reasons}"


def _bind(demand: Demand, chosen: Match) -> Binding:
    backend = chosen.installed.backend
    workspace = chosen.offer.workspace_bytes
    proven = backend.has_run_on if chosen.offer.has_run_on is None else chosen.offer.has_run_on
    return Binding(
        role=demand.role,
        need=demand.need,
        sites=demand.sites,
        layers=demand.layers,
        backend=backend.name,
        plugin=chosen.installed.plugin,
        factory=backend.factory,
        graph=chosen.offer.graph,
        activation_quant=chosen.offer.activation_quant,
        workspace_bytes=backend.workspace_bytes if workspace is None else workspace,
        has_run=demand.need.device in proven,
    )


def _where(demands: list[Demand]) -> str:
    if isinstance(need := demands[0].need, SpeculativeNeed):
        return f"the speculative worker ({need.algorithm})"
    roles = " and ".join(dict.fromkeys(demand.role for demand in demands))
    layers = layer_ranges(layer for demand in demands for layer in demand.layers) or demands[0].sites[0]
    phases = dict.fromkeys(d.need.phase for d in demands if isinstance(d.need, AttentionNeed))
    formats = dict.fromkeys(d.need.weight_format for d in demands if isinstance(d.need, LinearNeed | MoENeed))
    return f"{roles} {layers}, {demands[0].need.KIND} ({', '.join([*phases, *formats])})"
