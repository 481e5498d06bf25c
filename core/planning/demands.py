"""From the models' sites to distinct needs, once for each way of settling what the sites share."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import product

from core.api import (
    LATENT,
    PAGED,
    AttentionNeed,
    LinearNeed,
    MoENeed,
    OneOf,
    Phase,
    Role,
    SpeculativeNeed,
    WeightFormat,
)
from core.description import AttentionSite, ExpertsSite, LinearSite, ModelDescription, WeightedSite
from core.plan import AnyNeed
from core.planning.negotiation import Demand
from core.planning.registry import Registry
from core.planning.settings import Settings

# Best first: small pages waste less memory and share more of a prefix, and very small ones read slowly.
_PAGE_SIZES = (16, 32, 64, 128, 256, 1)


@dataclass(frozen=True, slots=True)
class Served:
    role: Role
    model: ModelDescription
    formats: Mapping[str, WeightFormat]
    """In memory, by site."""


def alternatives(
    served: list[Served],
    speculative: SpeculativeNeed | None,
    ep_size: int,
    device: str,
    dtype: str,
    settings: Settings,
    registry: Registry,
) -> Iterator[list[Demand]]:
    def linear_need(site: LinearSite, weight_format: str) -> LinearNeed:
        return LinearNeed(
            device=device,
            dtype=dtype,
            weight_format=weight_format,
            rows=site.matrix.rows,
            columns=site.matrix.columns,
            bias=site.bias,
        )

    def moe_need(site: ExpertsSite, weight_format: str) -> MoENeed:
        return MoENeed(
            device=device,
            dtype=dtype,
            weight_format=weight_format,
            hidden=site.down.rows,
            intermediate=site.down.columns,
            experts=site.down.experts * ep_size,
            ep_size=ep_size,
            top_k=site.router.top_k,
            routing=site.router.routing,
            groups=site.router.groups,
            kept_groups=site.router.kept_groups,
            routed_scale=site.router.routed_scale,
        )

    def attention_need(site: AttentionSite, phase: Phase, layout: str, page_size: int) -> AttentionNeed:
        return AttentionNeed(
            device=device,
            dtype=dtype,
            phase=phase,
            mask="tree" if phase == "verify" and speculative and speculative.top_k > 1 else "chain",
            variant=site.variant,
            kv_heads=site.kv_heads,
            group_size=max(site.heads // site.kv_heads, 1),
            head_dim=site.head_dim,
            scale=site.scale,
            window=site.window,
            latent_dim=site.latent_dim,
            rope_dim=site.rope_dim,
            value_dim=site.value_dim,
            index_topk=site.index_topk,
            index_heads=site.index_heads,
            index_dim=site.index_dim,
            kv_dtype={"auto": dtype, "bf16": "bfloat16"}.get(settings.kv_cache_dtype, settings.kv_cache_dtype),
            kv_layout=layout,
            page_size=page_size,
        )

    def weighted(each: Served) -> list[Demand]:
        experts = ((site, moe_need(site, each.formats[site.name].name)) for site in each.model.experts)
        linears = ((s, linear_need(s, each.formats[s.name].name)) for s in each.model.linears if not s.expanded)
        return _distinct(each.role, experts) + _distinct(each.role, linears)

    settled = [weighted(each) for each in served]
    worker = [Demand("draft", speculative, ("worker",), ())] if speculative else []
    layout_choices = product(*(_layouts(each.model, registry) for each in served))
    for layouts, page_size in product(layout_choices, _page_sizes(settings, registry)):
        demands = []
        for each, layout, own in zip(served, layouts, settled, strict=True):
            sites = product(_phases(each.role, speculative), each.model.attentions)
            needs = ((site, attention_need(site, phase, layout, page_size)) for phase, site in sites)
            demands += _distinct(each.role, needs) + own
        yield demands + worker


def _phases(role: Role, speculative: SpeculativeNeed | None) -> tuple[Phase, ...]:
    if not speculative:
        return "prefill", "decode"
    # A draft decodes its way along a chain. Trees, and catching up with the target, take several tokens at once.
    decodes = role == "draft" and speculative.top_k == 1
    return ("prefill", "decode", "verify") if decodes else ("prefill", "verify")


def _layouts(model: ModelDescription, registry: Registry) -> list[str]:
    variants = {site.variant for site in model.attentions}
    layouts = [name for name, layout in registry.layouts.items() if variants <= layout.variants]
    return sorted(layouts, key=lambda name: name not in (PAGED, LATENT))


def _page_sizes(settings: Settings, registry: Registry) -> list[int]:
    if settings.page_size:
        return [settings.page_size]
    offered = [o.traits["page_size"] for each in registry.of_kind("attention") for o in each.backend.offers]
    listed = sorted(size for sizes in offered if isinstance(sizes, OneOf) for size in sizes.values)
    return list(dict.fromkeys([*_PAGE_SIZES, *listed]))


def _distinct(role: Role, needs: Iterable[tuple[WeightedSite | AttentionSite, AnyNeed]]) -> list[Demand]:
    grouped: dict[AnyNeed, list[WeightedSite | AttentionSite]] = {}
    for site, need in needs:
        grouped.setdefault(need, []).append(site)
    return [
        Demand(
            role,
            need,
            tuple(site.name for site in sites),
            tuple(sorted({site.layer for site in sites if site.layer is not None})),
        )
        for need, sites in grouped.items()
    ]
