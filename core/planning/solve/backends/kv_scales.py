"""Negotiates a model's backends with the KV scales of its checkpoint, if any backend applies them."""

import dataclasses
from collections.abc import Sequence
from functools import partial

from core.api import E4M3, SpeculativeNeed
from core.planning.inputs.timings import Timings
from core.planning.settings import Settings
from core.planning.solve.backends.buffers import negotiate_with_buffers
from core.planning.solve.backends.matching import Matcher
from core.planning.solve.backends.negotiation import Stack, negotiate
from core.planning.solve.backends.site_groups import GroupedModel, SiteGroup, groups_per_cache_config


def choose_stack(
    models: Sequence[GroupedModel],
    speculative: SpeculativeNeed | None,
    lora: Sequence[SiteGroup],
    dtype: str,
    settings: Settings,
    matcher: Matcher,
    timings: Timings,
) -> Stack:
    """Choose backends that apply a checkpoint's KV scales to an FP8 cache or, if there are none, do without them."""

    def stack(kv_scaled: bool) -> Stack:
        device, registry = matcher.host.device.architecture, matcher.registry
        configs = groups_per_cache_config(models, speculative, device, dtype, settings, registry, kv_scaled)
        choose = partial(negotiate, settings=settings, matcher=matcher, timings=timings)
        return negotiate_with_buffers(choose, [[*groups, *lora] for groups in configs], settings, registry)

    has_scales = any(site.kv_scales for each in models for site in each.model.attentions)
    if not (has_scales and settings.kv_cache_dtype == E4M3):
        return stack(False)
    if not (scaled := stack(True)).problems:
        return scaled
    unscaled = stack(False)
    note = (
        "the attention backend cannot apply the checkpoint's KV scales: the cache holds values as they are, up to 448"
    )
    return unscaled if unscaled.problems else dataclasses.replace(unscaled, notes=(*unscaled.notes, note))
