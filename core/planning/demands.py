"""From a model's sites to distinct needs, once for each way of settling what the sites share."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import product

from core.api import PAGED, AttentionNeed, LinearNeed, OneOf, Phase
from core.description import AttentionSite, LinearSite, ModelDescription
from core.plan import AnyNeed
from core.planning.negotiation import Demand
from core.planning.registry import Registry
from core.planning.settings import Settings

# Best first: small pages waste less memory and share more of a prefix, and very small ones read slowly.
_PAGE_SIZES = (16, 32, 64, 128, 256, 1)
_PHASES: tuple[Phase, ...] = ("prefill", "decode")
_KV_DTYPE_SPELLINGS = {"bf16": "bfloat16"}


def alternatives(
    model: ModelDescription, formats: Mapping[str, str], device: str, dtype: str, settings: Settings, registry: Registry
) -> Iterator[list[Demand]]:
    def linear_need(site: LinearSite) -> LinearNeed:
        return LinearNeed(
            device=device,
            dtype=dtype,
            weight_format=formats[site.name],
            rows=site.rows,
            columns=site.columns,
            bias=site.bias,
        )

    def attention_need(site: AttentionSite, phase: Phase, layout: str, page_size: int) -> AttentionNeed:
        return AttentionNeed(
            device=device,
            dtype=dtype,
            phase=phase,
            kv_heads=site.kv_heads,
            group_size=site.heads // site.kv_heads,
            head_dim=site.head_dim,
            scale=site.scale,
            window=site.window,
            kv_dtype=dtype if kv_dtype == "auto" else kv_dtype,
            kv_layout=layout,
            page_size=page_size,
        )

    kv_dtype = _KV_DTYPE_SPELLINGS.get(settings.kv_cache_dtype, settings.kv_cache_dtype)
    linears = _distinct((site, linear_need(site)) for site in model.linears)
    layouts = [PAGED]
    for layout, page_size in product(layouts, _page_sizes(settings, registry)):
        sites = product(_PHASES, model.attentions)
        yield (_distinct((site, attention_need(site, phase, layout, page_size)) for phase, site in sites) + linears)


def _page_sizes(settings: Settings, registry: Registry) -> list[int]:
    if settings.page_size:
        return [settings.page_size]
    offered = [o.traits["page_size"] for each in registry.of_kind("attention") for o in each.backend.offers]
    listed = sorted(size for sizes in offered if isinstance(sizes, OneOf) for size in sizes.values)
    return list(dict.fromkeys([*_PAGE_SIZES, *listed]))


def _distinct(needs: Iterable[tuple[LinearSite | AttentionSite, AnyNeed]]) -> list[Demand]:
    grouped: dict[AnyNeed, list[LinearSite | AttentionSite]] = {}
    for site, need in needs:
        grouped.setdefault(need, []).append(site)
    return [
        Demand(
            "target",
            need,
            tuple(site.name for site in sites),
            tuple(sorted({site.layer for site in sites if site.layer is not None})),
        )
        for need, sites in grouped.items()
    ]
