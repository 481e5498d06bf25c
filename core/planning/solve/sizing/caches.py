"""Lists the KV caches that one rank stores, and the bytes that a token takes in them."""

from collections import Counter
from collections.abc import Sequence
from itertools import product

from msgspec.structs import replace

from core.api import AttentionNeed
from core.planning.inputs.plugins.registry import Registry
from core.planning.solve.backends.site_groups import GroupedModel, SiteGroup


def cache_needs(grouped: Sequence[GroupedModel], groups: Sequence[SiteGroup]) -> list[tuple[AttentionNeed, int]]:
    """Return each distinct KV cache need on one rank, with the number of layers that store such a cache."""
    caches: list[tuple[AttentionNeed, int]] = []
    for each, group in product(grouped, groups):
        need = group.need
        if isinstance(need, AttentionNeed) and (group.role, need.phase) == (each.role, each.model.first_phase):
            heads = next((site.kv_heads for site in each.model.attentions if site.name in group.sites), 0)
            caches += Counter(each.model.cache_needs(group.sites, replace(need, kv_heads=heads)).values()).items()
    return caches


def bytes_per_token(caches: Sequence[tuple[AttentionNeed, int]], registry: Registry) -> Counter[int]:
    """Return the KV bytes that a token takes in the caches of each retention."""
    counts: Counter[int] = Counter()
    for need, layers in caches:
        counts[need.retention] += registry.layouts[need.kv_layout].bytes_per_token(need) * layers
    return counts
