"""Groups a model's sites by their need, once for each possible KV layout and page size.

Identical layers are then negotiated once. The page size is shared by all attention layers, and the KV layout by a
model's layers of one variant, so each combination is negotiated as a whole.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, TypeVar

from msgspec import structs

from core.api import (
    LATENT,
    PAGED,
    AttentionNeed,
    DispatchNeed,
    LinearNeed,
    MoENeed,
    OneOf,
    Phase,
    RecurrentNeed,
    Role,
    SpeculativeNeed,
)
from core.api.models import AttentionSite, ExpertsSite, LinearSite, ModelDescription, RecurrentSite
from core.plan import AnyNeed
from core.planning.inputs.plugins.registry import Registry
from core.planning.settings import Settings
from core.planning.solve.backends.matching import adapted_to_layout

# Page sizes in order of preference. Small pages waste less memory and share more of a prefix, but very small ones are
# slow to read.
_PAGE_SIZES = (16, 32, 64, 128, 256, 1)
_Site = TypeVar("_Site", LinearSite, ExpertsSite, AttentionSite, RecurrentSite)
_SAME_IN_NEED = (
    *("compress_ratio", "index_block", "sinks"),
    *("variant", "kv_heads", "head_dim", "scale", "window", "rope", "rotary_dim", "bidirectional"),
    *("latent_dim", "rope_dim", "value_dim", "index_topk", "index_heads", "index_dim", "index_rope"),
)
_SAME_IN_RECURRENT_NEED = (
    *("variant", "key_heads", "key_dim", "value_dim"),
    *("conv_width", "conv_bias", "output_gate", "norm_eps"),
)
_LayerNeed = LinearNeed | MoENeed | DispatchNeed | AttentionNeed | RecurrentNeed


@dataclass(frozen=True, slots=True)
class SiteGroup:
    """All the sites of the target, or of the draft, that have the same need and so get the same backend."""

    role: Role
    need: AnyNeed
    sites: tuple[str, ...]
    layers: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class SameShapeSites:
    """Sites that agree in every trait that comes from the model, such as their sizes and weight format."""

    need: type[_LayerNeed]
    shape: Mapping[str, Any]
    sites: tuple[str, ...]
    layers: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class GroupedModel:
    """One rank's part of the target or draft model, with its sites grouped by shape."""

    role: Role
    model: ModelDescription
    attentions: Sequence[SameShapeSites]
    weighted: Sequence[SameShapeSites]
    """The groups of MoE, dispatch and linear sites, whose needs do not depend on the KV cache."""
    recurrents: Sequence[SameShapeSites]

    def group(self, same_shape: SameShapeSites, **rest: Any) -> SiteGroup:
        """Complete the need of same-shape sites with `rest`, the traits that the model leaves open."""
        need = same_shape.need(**{**rest, **same_shape.shape})
        return SiteGroup(self.role, need, same_shape.sites, same_shape.layers)


def group_sites(role: Role, model: ModelDescription, formats: Mapping[str, str], ep_size: int) -> GroupedModel:
    """Group a model's sites by shape. `formats` maps each site's name to its weight format in memory."""

    def linear(site: LinearSite) -> dict[str, Any]:
        sizes = {"rows": site.matrix.rows, "columns": site.matrix.columns}
        return sizes | {"weight_format": formats[site.name], "bias": site.bias}

    def moe(site: ExpertsSite) -> dict[str, Any]:
        routing = {
            key: getattr(site.router, key) for key in ("top_k", "routing", "groups", "kept_groups", "routed_scale")
        }
        routing["routed"] = site.router.weight is None
        sizes = {"hidden": site.down.rows, "intermediate": site.down.columns, "experts": site.down.experts * ep_size}
        expert = {key: getattr(site, key) for key in ("activation", "gated", "swiglu_limit", "bias")}
        return routing | sizes | expert | {"weight_format": formats[site.name], "ep_size": ep_size}

    def attention(site: AttentionSite) -> dict[str, Any]:
        shape = {key: getattr(site, key) for key in _SAME_IN_NEED} | {"group_size": max(site.heads // site.kv_heads, 1)}
        shape |= {} if site.causal else {"mask": "block"} if model.block_size else {"bidirectional": True}
        shape |= {"kv_scaled": bool(site.kv_scales)}
        return shape | {"shares_picks": site.variant == "sparse_mla" and model.shares_picks}

    def recurrent(site: RecurrentSite) -> dict[str, Any]:
        shape = {key: getattr(site, key) for key in _SAME_IN_RECURRENT_NEED}
        return shape | {"group_size": site.heads // site.key_heads}

    linears = _group_by_shape(LinearNeed, [site for site in model.linears if not site.expanded], linear)
    attentions = _group_by_shape(AttentionNeed, model.attentions, attention)
    recurrents = _group_by_shape(RecurrentNeed, model.recurrents, recurrent)
    return GroupedModel(role, model, attentions, _group_by_shape(MoENeed, model.experts, moe) + linears, recurrents)


def groups_per_cache_config(
    models: Sequence[GroupedModel],
    speculative: SpeculativeNeed | None,
    device: str,
    dtype: str,
    settings: Settings,
    registry: Registry,
    kv_scaled: bool,
) -> Iterator[list[SiteGroup]]:
    """Yield all the site groups once for each combination of KV layouts and page size, the preferred first.

    With `kv_scaled`, the sites that have KV scales need them applied.
    """
    kv_dtype = {"auto": dtype, "bf16": "bfloat16"}.get(settings.kv_cache_dtype, settings.kv_cache_dtype)
    state = {"state_dtype": settings.mamba_ssm_dtype, "draft_tokens": speculative.draft_tokens if speculative else 1}
    without_kv = [
        [
            each.group(same_shape, device=device, dtype=dtype, phase=phase, mask=_mask(phase, speculative), **state)
            for phase, same_shape in product(_phases(each, speculative), each.recurrents)
        ]
        + [each.group(same_shape, device=device, dtype=dtype) for same_shape in each.weighted]
        for each in models
    ]
    worker = [SiteGroup("draft", speculative, ("worker",), ())] if speculative else []
    layout_choices = product(*(_layouts(each.model, registry) for each in models))
    for layouts, page_size in product(layout_choices, _page_sizes(settings, registry)):
        if models[-1].model.reads_target_kv and any(each["gqa"] != PAGED for each in layouts):
            continue  # Another layout's cache may take only the target's number of query heads.
        groups = []
        for each, by_variant, own in zip(models, layouts, without_kv, strict=True):
            for phase, same_shape in product(_phases(each, speculative), each.attentions):
                layout = by_variant[same_shape.shape["variant"]]
                cache = {"kv_dtype": kv_dtype, "kv_layout": layout, "page_size": page_size}
                mask = _mask(phase, speculative)
                group = each.group(same_shape, device=device, dtype=dtype, phase=phase, mask=mask, **cache)
                need = group.need if kv_scaled else structs.replace(group.need, kv_scaled=False)
                if phase != "prefill" or not (settings.enable_multimodal or each.model.is_encoder):
                    need = structs.replace(need, bidirectional=False)
                groups.append(replace(group, need=adapted_to_layout(need, registry.layouts[layout])))
            groups += own
        if settings.enable_deterministic_inference:
            groups = list(map(_batch_invariant, groups))
        yield groups + worker


def _batch_invariant(group: SiteGroup) -> SiteGroup:
    """Require batch invariance of the target's sites. A draft changes only how many tokens a step yields."""
    return replace(group, need=structs.replace(group.need, batch_invariant=True)) if group.role == "target" else group


def _mask(phase: Phase, speculative: SpeculativeNeed | None) -> str:
    return "tree" if phase == "verify" and speculative and speculative.top_k > 1 else "chain"


def _phases(grouped: GroupedModel, speculative: SpeculativeNeed | None) -> tuple[Phase, ...]:
    if grouped.model.pooling:
        return ("prefill",)
    if not speculative:
        return "prefill", "decode"
    if grouped.model.block_size:
        return ("verify",)
    # A draft model produces a chain with decode steps. Trees, and catching up with the target, run several tokens at
    # once, which is the verify phase.
    decodes = grouped.role == "draft" and speculative.top_k == 1
    return ("prefill", "decode", "verify") if decodes else ("prefill", "verify")


def _layouts(model: ModelDescription, registry: Registry) -> list[dict[str, str]]:
    """Return every way to give each of a model's attention variants a KV layout, the built-in layouts first."""
    variants = list(dict.fromkeys(site.variant for site in model.attentions))
    names = sorted(registry.layouts, key=lambda name: name not in (PAGED, LATENT))
    choices = ([name for name in names if variant in registry.layouts[name].variants] for variant in variants)
    return [dict(zip(variants, chosen, strict=True)) for chosen in product(*choices)]


def _page_sizes(settings: Settings, registry: Registry) -> list[int]:
    if settings.page_size:
        return [settings.page_size]
    offered = [o.traits["page_size"] for each in registry.of_kind("attention") for o in each.backend.offers]
    listed = sorted(size for sizes in offered if isinstance(sizes, OneOf) for size in sizes.values)
    return list(dict.fromkeys([*_PAGE_SIZES, *listed]))


def _group_by_shape(
    need: type[_LayerNeed],
    sites: Iterable[_Site],
    shape_of: Callable[[_Site], dict[str, Any]],
) -> list[SameShapeSites]:
    grouped: dict[tuple[tuple[str, Any], ...], list[_Site]] = {}
    for site in sites:
        grouped.setdefault(tuple(shape_of(site).items()), []).append(site)
    return [
        SameShapeSites(
            need,
            dict(shape),
            tuple(site.name for site in members),
            tuple(sorted({site.layer for site in members if site.layer is not None})),
        )
        for shape, members in grouped.items()
    ]
