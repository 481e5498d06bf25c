"""Describes the sites and tensors of Qwen3.5 and Qwen3-Next, without torch."""

from collections.abc import Container
from typing import Literal

from core.api.models import (
    Config,
    Count,
    DraftFamily,
    ModelDescription,
    ModelFamily,
    PlainTensor,
    RecurrentSite,
    Router,
    Sites,
    Tower,
    describe_mtp,
)
from core.models.qwen3_5.shape import (
    ARCHITECTURES,
    MTP_LAYER,
    MTP_LAYOUT,
    MTP_PREFIX,
    NEXT,
    QwenShape,
    find_root,
    is_multimodal,
    is_sparse,
    read_shape,
    text_config,
)
from core.models.qwen3_5.tiny import TINY_CONFIGS
from core.models.qwen3_vl.tower import PREFIXES, describe_tower

_NORM_DTYPE = "float32"
"""The dtype of the norms' weights. Each is stored minus one, and adding the one back in 16 bits would round."""
_UNUSED = (MTP_PREFIX, *PREFIXES)


def describe(config: Config, on_disk: Container[str]) -> ModelDescription:
    """Describe the text model. The tensors of the vision tower and the MTP layer are marked as unused."""
    shape, root = read_shape(config), find_root(config, on_disk.__contains__)
    sites = Sites(config, shape.frame)
    for layer, is_recurrent in enumerate(shape.is_recurrent):
        name = f"{root}.layers.{layer}"
        (_add_delta_net if is_recurrent else _add_attention)(sites, config, shape, layer, name)
        _add_feed_forward(sites, config, layer, name, is_sparse(config, layer))
        for norm in ("input_layernorm", "post_attention_layernorm"):
            sites.norm(f"{name}.{norm}", sites.hidden, _NORM_DTYPE)
    sites.norm(f"{root}.norm", sites.hidden, _NORM_DTYPE)
    sites.vocabulary(on_disk, f"{root}.embed_tokens", "lm_head")
    return sites.collected("core.models.qwen3_5.modules:build", shape.rope.max_positions, _UNUSED, batch_invariant=True)


def describe_towers(config: Config, preprocessor: Config, on_disk: Container[str]) -> list[Tower]:
    """Describe the vision tower, which is Qwen3-VL's without DeepStack. The text-only architectures have none."""
    if not is_multimodal(config):
        return []
    return [describe_tower(config, preprocessor, on_disk, read_shape(config).rope, (11, 11, 10), deepstack=False)]


def describe_draft(config: Config, on_disk: Container[str], target: ModelDescription) -> ModelDescription:
    """Describe the MTP layer, which has full attention."""
    text, shape = text_config(config), read_shape(config)
    if (layers := text.get("mtp_num_hidden_layers", int, 1)) != 1:
        raise text.error("mtp_num_hidden_layers", f"is {layers}; only one MTP layer is supported")
    if text.get("mtp_use_dedicated_embeddings", bool):
        raise text.error("mtp_use_dedicated_embeddings", "is true, which is not supported")
    sites = Sites(config, shape.frame)
    _add_attention(sites, config, shape, shape.frame.layers, MTP_LAYER)
    _add_feed_forward(sites, config, shape.frame.layers, MTP_LAYER, is_sparse(config, 0))
    return describe_mtp(sites, "core.models.qwen3_5.modules:build_draft", shape.rope.max_positions, MTP_LAYOUT)


def _mtp_prefix(config: Config) -> str | None:
    """Qwen3-Next's config does not mention its MTP layer, so only the weight files can show that it has none."""
    layers = text_config(config).get("mtp_num_hidden_layers", int, int(config.architecture == NEXT))
    return MTP_PREFIX if layers > 0 else None


def _add_attention(sites: Sites, config: Config, shape: QwenShape, layer: int, parent: str) -> None:
    """Add gated attention. `q_proj` holds each head's query and then its gate, and is loaded with all gates first."""
    name, heads, bias = f"{parent}.self_attn", shape.heads, text_config(config).get("attention_bias", bool, False)
    queries, keys = heads.queries * heads.dim, heads.keys * heads.dim
    sites.attentions.append(heads.site(name, layer, heads.dim**-0.5, 0, rotary_dim=shape.rope.dim))
    sites.linear(
        layer,
        f"{name}.qkv",
        {"q_proj": 2 * queries, "k_proj": keys, "v_proj": keys},
        sites.hidden,
        bias=bias,
        parallel="column",
        heads=dict.fromkeys(["k_proj", "v_proj"], heads.keys),
        sections={"q_proj": (queries, queries)},
        interleave=heads.queries,
        order=(1, 0),
    )
    sites.linear(layer, f"{name}.output", {"o_proj": sites.hidden}, queries, bias=bias, parallel="row")
    for norm in ("q_norm", "k_norm"):
        sites.norm(f"{name}.{norm}", heads.dim, _NORM_DTYPE)


def _add_delta_net(sites: Sites, config: Config, shape: QwenShape, layer: int, parent: str) -> None:
    """Add Gated DeltaNet. The site `input` gives q, k, v and z, and `gates` gives b and a."""
    text, name = text_config(config), f"{parent}.linear_attn"
    gate = text.get("output_gate_type", Literal["silu", "swish", "sigmoid"], "silu")
    site = RecurrentSite(
        name=name,
        layer=layer,
        variant="gated_delta",
        heads=text.get("linear_num_value_heads", Count, 32),
        key_heads=text.get("linear_num_key_heads", Count, 16),
        key_dim=text.get("linear_key_head_dim", Count, 128),
        value_dim=text.get("linear_value_head_dim", Count, 128),
        norm_eps=shape.norm_eps,
        conv_width=text.get("linear_conv_kernel_dim", Count, 4),
        output_gate="sigmoid" if gate == "sigmoid" else "silu",
    )
    sites.recurrent(site)
    values = site.heads * site.value_dim

    inputs: dict[str, tuple[int, ...]]
    gates: dict[str, tuple[int, ...]]
    if config.architecture == NEXT:
        inputs, gates = {"in_proj_qkvz": (*site.conv_sections, values)}, {"in_proj_ba": (site.heads, site.heads)}
    else:
        inputs = {"in_proj_qkv": site.conv_sections, "in_proj_z": (values,)}
        gates = dict.fromkeys(["in_proj_b", "in_proj_a"], (site.heads,))
    # Quantized exports leave the gates' few output features unquantized, so only then do they need a GEMM of their own.
    for suffix, sections, joins in [("input", inputs, None), ("gates", gates, f"{name}.input")]:
        sites.linear(
            layer,
            f"{name}.{suffix}",
            {module: sum(each) for module, each in sections.items()},
            sites.hidden,
            plain=joins is not None,
            parallel="column",
            sections=sections,
            interleave=site.key_heads if config.architecture == NEXT else 1,
            joins=joins,
        )
    sites.linear(layer, f"{name}.output", {"out_proj": sites.hidden}, values, parallel="row")


def _add_feed_forward(sites: Sites, config: Config, layer: int, parent: str, sparse: bool) -> None:
    """Add a dense MLP, or routed experts beside a shared expert that has a gate of its own."""
    text, name = text_config(config), f"{parent}.mlp"
    if not sparse:
        sites.gated_mlp(layer, name, text.require("intermediate_size", Count))
        return
    renormalized = config.architecture != NEXT or text.get("norm_topk_prob", bool, True)
    router = Router(
        weight=f"{name}.gate.weight",
        top_k=text.require("num_experts_per_tok", Count),
        routing="softmax_renormalized" if renormalized else "softmax",
    )
    count, width = text.require("num_experts", Count), text.require("moe_intermediate_size", Count)
    sites.experts(layer, router, count, width, name=f"{name}.experts")
    sites.gated_mlp(layer, f"{name}.shared_expert", text.require("shared_expert_intermediate_size", Count))
    sites.tensors[f"{name}.shared_expert_gate.weight"] = PlainTensor((1, sites.hidden))


FAMILY = ModelFamily(
    name="qwen3_5",
    architectures=ARCHITECTURES,
    describe=describe,
    tiny_configs=TINY_CONFIGS,
    describe_towers=describe_towers,
    pipelined=True,
)
MTP = DraftFamily(
    name="qwen3_5_mtp",
    architectures=ARCHITECTURES,
    kinds={"mtp": "an MTP layer in the target"},
    describe=describe_draft,
    prefix_in_target=_mtp_prefix,
)
