"""Keeps KV layouts that cannot list their buffers out of a plan that copies pages off the device."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

from core.api import AttentionNeed
from core.planning.inputs.plugins.registry import Registry
from core.planning.problems import Edit, Problem
from core.planning.settings import Settings, flag, given_settings
from core.planning.solve.backends.negotiation import Stack
from core.planning.solve.backends.site_groups import SiteGroup

_ATTENTION_PINS = (
    "attention_backend",
    "prefill_attention_backend",
    "decode_attention_backend",
    "speculative_draft_attention_backend",
)


def negotiate_with_buffers(
    negotiate: Callable[[Iterable[Sequence[SiteGroup]]], Stack],
    cache_configs: Sequence[Sequence[SiteGroup]],
    settings: Settings,
    registry: Registry,
) -> Stack:
    """Return the best stack. If the settings copy KV, its layouts must have buffers, or else they are refused."""
    best = negotiate(cache_configs)
    if not (setting := settings.copies_kv) or not (lacking := _without_buffers(best.groups, registry)):
        return best
    others = [groups for groups in cache_configs if not _without_buffers(groups, registry)]
    if others and not (other := negotiate(others)).problems:
        return other
    message = (
        f"{flag(setting)} copies KV pages off the device, but the KV layout {' and '.join(lacking)} does not declare "
        "has_buffers; a newer version of its plugin may"
    )
    edits = (*map(Edit.drop, given_settings(settings, _ATTENTION_PINS)), Edit.drop(setting))
    return dataclasses.replace(best, problems=(*best.problems, Problem(message, edits)))


def _without_buffers(groups: Sequence[SiteGroup], registry: Registry) -> list[str]:
    names = {each.need.kv_layout for each in groups if isinstance(each.need, AttentionNeed)}
    return sorted(name for name in names if not registry.layouts[name].has_buffers)
