"""Describes the sites and tensors of MiniMax-M3's text model, without torch."""

from collections.abc import Collection

from msgspec.structs import replace

from core.api.models import (
    EXPERT,
    Config,
    Count,
    Frame,
    ModelDescription,
    ModelFamily,
    Positive,
    Router,
    Sites,
    layer_name,
)
from core_minimax_m3.shape import Shape, read_shape

ACTIVATION = "swiglu_oai"
_PREFIX = "language_model."
_NORM_DTYPE = "float32"  # A norm multiplies by 1 + weight, which 16 bits would round.
_VISION = ("vision_tower.", "multi_modal_projector.", "patch_merge_mlp.")
_UNUSED = (*_VISION, *(f"{_PREFIX}{each}mtp." for each in ("", "model.")), "mtp.", "model.mtp.")


def describe(config: Config, on_disk: Collection[str]) -> ModelDescription:
    """Describe the text model. The vision tower and any MTP modules are marked as unused."""
    text = config.section("text_config")
    shape, hidden = read_shape(text), text.require("hidden_size", Count)
    sites = Sites(config, Frame(hidden, len(shape.is_indexed), text.require("vocab_size", Count)))
    for layer in sites.layers:
        _add_attention(sites, shape, layer)
        if shape.has_experts[layer]:
            _add_experts(sites, text, shape, layer)
        else:
            sites.gated_mlp(layer, _dense_mlp(layer, on_disk), text.require("dense_intermediate_size", Count))
        for norm in ("input_layernorm", "post_attention_layernorm"):
            sites.norm(f"{layer_name(layer)}.{norm}", hidden, _NORM_DTYPE)
    sites.norm("model.norm", hidden, _NORM_DTYPE)
    sites.vocabulary({name.removeprefix(_PREFIX) for name in on_disk}, "model.embed_tokens", "lm_head")
    described = sites.collected(f"{__package__}.modules:build", shape.rope.max_positions, _UNUSED)
    return replace(described, checkpoint_prefix=_PREFIX)


def _dense_mlp(layer: int, on_disk: Collection[str]) -> str:
    """Return the name of a dense layer's MLP. transformers 5.17 saves it under the name of an MoE block."""
    as_moe = f"{layer_name(layer)}.block_sparse_moe"
    return as_moe if f"{_PREFIX}{as_moe}.down_proj.weight" in on_disk else f"{layer_name(layer)}.mlp"


def _add_attention(sites: Sites, shape: Shape, layer: int) -> None:
    name, heads, indexer = f"{layer_name(layer)}.self_attn", shape.heads, shape.indexer
    site, norms = heads.site(name, layer, heads.dim**-0.5, 0, rotary_dim=shape.rope.dim), {"": heads.dim}
    if shape.is_indexed[layer]:
        sizes = {"index_dim": indexer.dim, "index_block": indexer.block}
        site = replace(site, variant="block_sparse", index_topk=indexer.topk_blocks * indexer.block, **sizes)
        norms["index_"] = indexer.dim
        # A rank holds the index queries of its own KV heads, and the one index key.
        index_heads = {"index_q_proj": heads.keys, "index_k_proj": 1}
        parts = {part: count * indexer.dim for part, count in index_heads.items()}
        sites.linear(
            layer, f"{name}.index_qk", parts, sites.hidden, parallel="column", heads=index_heads, joins=f"{name}.qkv"
        )
    sites.grouped_attention(site, sites.hidden, input_bias=False, output_bias=False)
    for prefix, width in norms.items():
        sites.norm(f"{name}.{prefix}q_norm", width, _NORM_DTYPE)
        sites.norm(f"{name}.{prefix}k_norm", width, _NORM_DTYPE)


def _add_experts(sites: Sites, text: Config, shape: Shape, layer: int) -> None:
    name = f"{layer_name(layer)}.block_sparse_moe"
    router = Router(
        weight=f"{name}.gate.weight",
        bias=f"{name}.e_score_correction_bias",
        top_k=text.require("num_experts_per_tok", Count),
        routing="sigmoid_biased",
        routed_scale=text.get("routed_scaling_factor", Positive, 2.0),
        dtype="float32",
    )
    sites.experts(
        layer,
        router,
        text.require("num_local_experts", Count),
        text.require("intermediate_size", Count),
        f"block_sparse_moe.experts.{EXPERT}",
        ("w1", "w3"),
        "w2",
        activation=ACTIVATION,
        swiglu_limit=shape.swiglu_limit,
    )
    sites.gated_mlp(layer, f"{name}.shared_experts", text.require("shared_intermediate_size", Count))


_TINY = {
    "model_type": "minimax_m3_vl",
    "text_config": {
        "num_hidden_layers": 3,
        "head_dim": 32,
        "rotary_dim": 16,
        "partial_rotary_factor": 0.5,
        "rope_theta": 1e4,
        "rms_norm_eps": 1e-2,
        "hidden_act": "swigluoai",
        "swiglu_limit": 1.5,
        "intermediate_size": 32,
        "dense_intermediate_size": 96,
        "shared_intermediate_size": 64,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "moe_layer_freq": [0, 1, 1],
        "bos_token_id": 1,
        "sparse_attention_config": {
            "sparse_num_index_heads": 2,
            "sparse_index_dim": 32,
            "sparse_block_size": 4,
            "sparse_topk_blocks": 3,
            "sparse_attention_freq": [0, 1, 1],
        },
    },
    "vision_config": {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2},
    "projector_hidden_size": 32,
}
FAMILY = ModelFamily(
    name="minimax_m3",
    architectures=["MiniMaxM3SparseForConditionalGeneration"],
    describe=describe,
    tiny_configs={"minimax-m3": _TINY},
    pipelined=True,
)
