"""Words why a site has no backend, and collects the edits that might give it one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from core.api import AttentionNeed, LinearNeed, MoENeed, RecurrentNeed, SpeculativeNeed
from core.planning.inputs.plugins.registry import Installed, Registry
from core.planning.inputs.plugins.shipped_plugins import install_hint_for_backend
from core.planning.problems import Edit, Problem
from core.planning.settings import Settings, flag
from core.planning.solve.backends.matching import Match, Matcher
from core.planning.solve.backends.pins import (
    Pin,
)
from core.planning.solve.backends.site_groups import SiteGroup
from core.planning.solve.ranks.parallelism import other_parallel_sizes
from core.planning.wording import layer_ranges, nearest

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

EXCLUDED = "is ruled out by --exclude-backend"
_SHARDED_TRAITS = {"rows", "columns", "intermediate", "kv_heads", "key_heads", "group_size", None}
_SPECULATIVE_SIZES = (
    "speculative_num_draft_tokens",
    "speculative_dflash_block_size",
    "speculative_num_steps",
    "speculative_eagle_topk",
)


@dataclass(frozen=True, slots=True)
class Refusal:
    """Why a site group has no backend. Groups with equal refusals are reported together, as one problem."""

    lead: str
    reasons: tuple[str, ...]
    edits: tuple[Edit, ...]

    def at(self, place: str) -> Problem:
        message = f"{place}: {self.lead} {'; '.join(self.reasons)}"
        return Problem(message, self.edits, (place, self.lead, *self.reasons))


def refusal_of(
    group: SiteGroup, matches: list[Match], pin: Pin | None, settings: Settings, matcher: Matcher
) -> Refusal:
    """Word why no backend serves a group, and collect the edits that might help, the most promising first."""
    need, registry = group.need, matcher.registry
    matches = [each for each in matches if not each.is_for_another_site_type] or matches
    matches = sorted(matches, key=lambda each: (len(each.objections), each.installed.id))
    objections = [objection for each in matches for objection in each.objections]
    traits = [objection.trait for objection in objections]
    # A limit that spans traits does not say which of them to change.
    traits += _SETTING_BEHIND_TRAIT if any(not m.offered and not m.objections[0].trait for m in matches) else ()
    blamed = [_SETTING_BEHIND_TRAIT.get(trait or "") for trait in traits]
    edits = [*_instead_of(pin, registry)] if pin else [Edit.drop("exclude_backend")]
    edits += map(Edit.drop, _SPECULATIVE_SIZES if isinstance(need, SpeculativeNeed) else ())
    edits += [Edit.drop(setting) for setting in blamed if setting]
    edits += [edit for objection in objections for edit in objection.edits]
    mismatched = {objection.trait for each in matches if not each.offered for objection in each.objections}
    if settings.tp_size > 1 and _SHARDED_TRAITS & mismatched:
        edits += other_parallel_sizes(settings, isinstance(need, MoENeed))
    if group.role == "draft" or (isinstance(need, AttentionNeed | RecurrentNeed) and need.phase == "verify"):
        edits.append(Edit.drop("speculative_algorithm"))
    changes = tuple(edit for edit in dict.fromkeys(edits) if edit.applied_to(settings) != settings)
    if pin:
        reasons = tuple(each.text for each in matches[0].objections)
        return Refusal(f"{flag(pin.setting)} pins {pin.backend}, which", reasons, changes)
    lines = [f"{each.installed.backend.name} {each.reasons}" for each in matches]
    excluded = [each for each in registry.of_kind(need.KIND) if each.id in settings.exclude_backend]
    lines += [f"{each.backend.name} {EXCLUDED}" for each in excluded if _is_meant_for(each, [group], settings, matcher)]
    return Refusal("no backend fits:", tuple(lines), changes)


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


def unknown_backend_problem(
    pin: Pin, groups: Sequence[SiteGroup], settings: Settings, matcher: Matcher, is_accepted: Callable[[str], bool]
) -> Problem:
    """Word why a pin names no backend. `is_accepted` says whether the pin would hold with another name in its place."""
    message, edits = f"{pin}: no installed plugin provides this backend", _instead_of(pin, matcher.registry)
    if advice := install_hint_for_backend(f"{pin.selector.kind}:{pin.backend}"):
        return Problem(message + advice, edits)
    pinned = [each for each in groups if pin.selector.matches(each.role, each.need)]
    installed = matcher.registry.of_kind(pin.selector.kind)
    names = [each.backend.name for each in installed if _is_meant_for(each, pinned, settings, matcher)]
    meant = nearest(pin.backend.lower(), names)
    message += f" (did you mean {meant}?)" if meant and is_accepted(meant) else ""
    message += f"; installed {'for these layers ' * (len(names) < len(installed))}are {', '.join(names) or 'none'}"
    # Even a backend that is refused as the command stands may be part of a fix.
    return Problem(message, tuple(dict.fromkeys((Edit(pin.setting, meant), *edits))) if meant else edits)


def _is_meant_for(backend: Installed, groups: Sequence[SiteGroup], settings: Settings, matcher: Matcher) -> bool:
    """Whether a backend has an offer for the type of site of any of the groups, whether or not that offer fits."""
    matches = (matcher.match(backend, each.need, settings.options, pinned=True) for each in groups)
    return not all(each.is_for_another_site_type for each in matches)


def _instead_of(pin: Pin, registry: Registry) -> tuple[Edit, ...]:
    """Return the edits that do without a pinned backend.

    Dropping the pin leaves the choice to `auto`. A dispatcher's pin also turns all-to-all on, so the other
    dispatchers come first.
    """
    others = registry.of_kind("dispatch") if pin.selector.kind == "dispatch" else []
    names = [each.backend.name for each in sorted(others, key=lambda each: -each.backend.priority)]
    return *(Edit(pin.setting, name) for name in names if name != pin.backend), Edit.drop(pin.setting)
