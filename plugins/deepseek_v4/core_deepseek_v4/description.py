"""Describes the sites and tensors of DeepSeek-V4 and of its MTP layer, without torch."""

from collections.abc import Collection

from msgspec.structs import replace

from core.api.models import (
    STREAMS,
    AttentionSite,
    CheckpointError,
    Config,
    ModelDescription,
    PlainTensor,
    Router,
    Sites,
)
from core_deepseek_v4.shape import LayerKind, Shape, Whole, read_shape
from core_deepseek_v4.tensor_names import as_stored

MTP = "mtp.0"
"""The module of the MTP layer."""
_PACKAGE = "core_deepseek_v4"


def describe(config: Config, on_disk: Collection[str]) -> ModelDescription:
    """Describe the target model. Its draft's tensors are marked as unused."""
    shape, sites = read_shape(config), Sites(config)
    config.require_value("tie_word_embeddings", False)
    sites.vocabulary((), "embed", "head")
    for layer, kind in enumerate(shape.layers):
        _add_layer(sites, shape, f"layers.{layer}", layer, kind)
    _add_final_norm(sites, shape, "")
    model = sites.collected(f"{_PACKAGE}.model:DeepseekV4", shape.compressed_rope.max_positions, ["mtp."])
    carried_width = (1 + shape.streams) * shape.hidden
    return as_stored(replace(model, chat_renderer=f"{_PACKAGE}.prompt:render", carried_width=carried_width), on_disk)


def draft_prefix(config: Config) -> str | None:
    """Return the prefix of the draft's tensor names, or None if the model has no draft."""
    return f"{MTP}." if config.get("num_nextn_predict_layers", Whole, 0) or _has_dspark(config) else None


def describe_draft(config: Config, on_disk: Collection[str], target: ModelDescription) -> ModelDescription:
    """Describe the MTP layer. Its hidden states, like those that it reads from the target, are all the streams."""
    if _has_dspark(config) or f"{MTP}.main_proj.weight" in on_disk:
        raise CheckpointError("the checkpoint's draft is DSpark, not an MTP layer, and DSpark is not supported")
    shape, sites = read_shape(config), Sites(config)
    layer = len(shape.layers)
    for norm, projection in (("enorm", "e_proj"), ("hnorm", "h_proj")):
        sites.norm(f"{MTP}.{norm}", shape.hidden)
        sites.linear(layer, f"{MTP}.{projection}", {projection: shape.hidden}, shape.hidden)
    _add_layer(sites, shape, MTP, layer, LayerKind())
    _add_final_norm(sites, shape, f"{MTP}.")
    copies = [f"{MTP}.{module}." for module in ("emb", "embed", "head")]
    model = sites.collected(f"{_PACKAGE}.model:MultiTokenPrediction", target.max_context, copies)
    return replace(
        model, draft_kind="mtp", hidden_size=shape.streams * shape.hidden, aux_hidden_state_layers=(STREAMS,)
    )


def _has_dspark(config: Config) -> bool:
    return any(key.startswith("dspark_") and value for key, value in config.values.items())


def _add_layer(sites: Sites, shape: Shape, name: str, layer: int, kind: LayerKind) -> None:
    for block in ("attn", "ffn"):
        _add_mixer(sites, shape, f"{name}.hc_{block}", mixes=(2 + shape.streams) * shape.streams, scales=3)
        sites.norm(f"{name}.{block}_norm", shape.hidden)
    _add_attention(sites, shape, f"{name}.attn", layer, kind)
    _add_experts(sites, shape, f"{name}.ffn", layer, kind)


def _add_final_norm(sites: Sites, shape: Shape, prefix: str) -> None:
    _add_mixer(sites, shape, f"{prefix}hc_head", mixes=shape.streams, scales=1)
    sites.norm(f"{prefix}norm", shape.hidden)


def _add_mixer(sites: Sites, shape: Shape, name: str, mixes: int, scales: int) -> None:
    shapes = {"fn": (mixes, shape.streams * shape.hidden), "base": (mixes,), "scale": (scales,)}
    sites.tensors |= {f"{name}_{suffix}": PlainTensor(each, "float32") for suffix, each in shapes.items()}


def _add_attention(sites: Sites, shape: Shape, name: str, layer: int, kind: LayerKind) -> None:
    queries, grouped = shape.heads * shape.head_dim, shape.output_groups * shape.output_rank
    sites.linear(layer, f"{name}.down", {"wq_a": shape.query_rank, "wkv": shape.head_dim}, shape.hidden)
    sites.norm(f"{name}.q_norm", shape.query_rank)
    sites.norm(f"{name}.kv_norm", shape.head_dim, "float32")
    sites.linear(layer, f"{name}.wq_b", {"wq_b": queries}, shape.query_rank, parallel="column")
    sites.tensors[f"{name}.attn_sink"] = PlainTensor((shape.heads,), "float32", sharded=True)
    sites.linear(
        layer,
        f"{name}.wo_a",
        {"wo_a": grouped},
        queries // shape.output_groups,
        expanded=True,
        parallel="column",
        diagonal_blocks=shape.output_groups,
    )
    sites.linear(layer, f"{name}.wo_b", {"wo_b": shape.hidden}, grouped, parallel="row")

    site = AttentionSite(
        name=name,
        layer=layer,
        variant="compressed",
        heads=shape.heads,
        kv_heads=1,
        head_dim=shape.head_dim,
        rope_dim=shape.window_rope.dim,
        scale=shape.head_dim**-0.5,
        window=shape.window,
        compress_ratio=kind.compress_ratio,
    )
    # These projections all read the layer's input, and no checkpoint quantizes them, so they run as one GEMM.
    parts = _add_compressor(sites, name, "compressor", shape.head_dim, kind) if kind.compress_ratio else {}
    if kind.indexed:
        parts |= _add_compressor(sites, name, "indexer.compressor", shape.index_dim, kind)
        parts["indexer.weights_proj"] = shape.index_heads
        sites.linear(layer, f"{name}.indexer.wq_b", {"wq_b": shape.index_heads * shape.index_dim}, shape.query_rank)
        site = replace(site, index_topk=shape.index_topk, index_heads=shape.index_heads, index_dim=shape.index_dim)
    if parts:
        sites.linear(layer, f"{name}.compressors", parts, shape.hidden, plain=True)
    sites.attentions.append(site)


def _add_compressor(sites: Sites, attention: str, module: str, dim: int, kind: LayerKind) -> dict[str, int]:
    """Add a compressor's plain tensors, and return the output features of its two projections."""
    width = 2 * dim if kind.indexed else dim
    sites.tensors[f"{attention}.{module}.ape"] = PlainTensor((kind.compress_ratio, width), "float32")
    sites.norm(f"{attention}.{module}.norm", dim, "float32")
    return {f"{module}.wkv": width, f"{module}.wgate": width}


def _add_experts(sites: Sites, shape: Shape, name: str, layer: int, kind: LayerKind) -> None:
    sites.tensors[f"{name}.gate.weight"] = PlainTensor((shape.experts, shape.hidden))
    if kind.hashed:
        sites.tensors[f"{name}.gate.tid2eid"] = PlainTensor((shape.vocabulary, shape.top_k), "int64")
    else:
        sites.tensors[f"{name}.gate.bias"] = PlainTensor((shape.experts,), "float32")
    router, width = Router(weight=None, top_k=shape.top_k, routing="softmax_renormalized"), shape.expert_width
    sites.experts(
        layer,
        router,
        shape.experts,
        width,
        name=f"{name}.experts",
        gate_up=("w1", "w3"),
        down="w2",
        swiglu_limit=shape.swiglu_limit,
    )
    shared = f"{name}.shared_experts"
    sites.linear(layer, f"{shared}.gate_up", {"w1": width, "w3": width}, shape.hidden, parallel="column")
    sites.linear(layer, f"{shared}.down", {"w2": shape.hidden}, width, parallel="row")
