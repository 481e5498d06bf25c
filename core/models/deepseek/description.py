"""Reads a DeepSeek config, and describes the model's sites and tensors without torch."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from core.api.models import (
    AttentionSite,
    Config,
    Count,
    ModelDescription,
    ModelFamily,
    Parallel,
    Positive,
    Rope,
    Router,
    Sites,
    layer_name,
    read_rope,
)
from core.models.deepseek.tiny import TINY_CONFIGS

V2, V3, V32 = ARCHITECTURES = ("DeepseekV2ForCausalLM", "DeepseekV3ForCausalLM", "DeepseekV32ForCausalLM")

_Whole = Annotated[int, Meta(ge=0)]
_INDEXER_KEYS = ("index_topk", "index_n_heads", "index_head_dim")


@dataclass(frozen=True, slots=True, kw_only=True)
class DeepseekShape:
    """The sizes of a DeepSeek model's attention, as read from its config."""

    layers: int
    heads: int
    query_rank: int
    """The config's `q_lora_rank`; 0 if queries are projected straight from the hidden states."""
    latent_dim: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    norm_eps: float
    rope: Rope
    index_topk: int
    """How many tokens the indexer picks for each query. This and the indexer's sizes are 0 for dense attention."""
    index_heads: int
    index_dim: int

    @property
    def head_dim(self) -> int:
        return self.nope_dim + self.rope_dim


def read_shape(config: Config) -> DeepseekShape:
    rope_dim = config.require("qk_rope_head_dim", Annotated[int, Meta(gt=0, multiple_of=2)])
    _require_value(config, "rope_interleave", True)
    _require_value(config, "attention_bias", False)
    sparse = config.architecture == V32
    topk, heads, dim = (config.require(key, Count) if sparse else 0 for key in _INDEXER_KEYS)
    if sparse and dim < rope_dim:
        raise config.error("index_head_dim", f"is {dim}, less than the {rope_dim} values that rope turns")
    return DeepseekShape(
        layers=config.require("num_hidden_layers", Count),
        heads=config.require("num_attention_heads", Count),
        query_rank=config.require("q_lora_rank", Count) if sparse else config.get("q_lora_rank", _Whole, 0),
        latent_dim=config.require("kv_lora_rank", Count),
        nope_dim=config.require("qk_nope_head_dim", Count),
        rope_dim=rope_dim,
        value_dim=config.require("v_head_dim", Count),
        norm_eps=config.get("rms_norm_eps", Positive, 1e-6),
        rope=read_rope(config, rope_dim),
        index_topk=topk,
        index_heads=heads,
        index_dim=dim,
    )


def describe(config: Config, on_disk: Container[str]) -> ModelDescription:
    """Describe a DeepSeek target model. Its MTP layers' tensors are marked as unused."""
    shape, sites = read_shape(config), Sites(config)
    for layer in sites.layers:
        add_layer(sites, config, shape, layer)
    drafts = range(shape.layers, shape.layers + config.get("num_nextn_predict_layers", _Whole, 0))
    unused = [f"{layer_name(layer)}." for layer in drafts]
    return sites.describe(on_disk, "core.models.deepseek.modules:build", shape.rope.max_positions, unused)


def add_layer(sites: Sites, config: Config, shape: DeepseekShape, layer: int) -> None:
    """Add the attention and feed-forward sites of one decoder layer."""
    _add_attention(sites, shape, layer)
    _add_feed_forward(sites, config, layer)


def _add_attention(sites: Sites, shape: DeepseekShape, layer: int) -> None:
    name, queries = f"{layer_name(layer)}.self_attn", shape.heads * shape.head_dim
    first = {"q_a_proj": shape.query_rank} if shape.query_rank else {"q_proj": queries}
    if shape.index_topk:
        first["indexer.wk"] = shape.index_dim  # It precedes the latent, whose output features end inside a scale block.
        _add_indexer(sites, shape, layer, f"{name}.indexer")
    parts = first | {"kv_a_proj_with_mqa": shape.latent_dim + shape.rope_dim}
    # Every rank needs the whole latent, so this GEMM is column-parallel only if it also makes the queries.
    parallel: Parallel | None = None if shape.query_rank else "column"
    sites.linear(layer, f"{name}.down", parts, sites.hidden, parallel=parallel, heads={"kv_a_proj_with_mqa": 1})
    if shape.query_rank:
        sites.norm(f"{name}.q_a_layernorm", shape.query_rank)
        sites.linear(layer, f"{name}.query_up", {"q_b_proj": queries}, shape.query_rank, parallel="column")
    sites.norm(f"{name}.kv_a_layernorm", shape.latent_dim)
    keys_and_values = {"kv_b_proj": shape.heads * (shape.nope_dim + shape.value_dim)}
    sites.linear(layer, f"{name}.latent_up", keys_and_values, shape.latent_dim, expanded=True, parallel="column")
    sites.linear(layer, f"{name}.output", {"o_proj": sites.hidden}, shape.heads * shape.value_dim, parallel="row")
    sites.attentions.append(
        AttentionSite(
            name=name,
            layer=layer,
            variant="sparse_mla" if shape.index_topk else "mla",
            heads=shape.heads,
            kv_heads=1,
            head_dim=shape.head_dim,
            scale=shape.rope.whole_head_scale**2 * shape.head_dim**-0.5,
            latent_dim=shape.latent_dim,
            rope_dim=shape.rope_dim,
            value_dim=shape.value_dim,
            index_topk=shape.index_topk,
            index_heads=shape.index_heads,
            index_dim=shape.index_dim,
        )
    )


def _add_indexer(sites: Sites, shape: DeepseekShape, layer: int, name: str) -> None:
    sites.layer_norm(f"{name}.k_norm", shape.index_dim)
    sites.linear(layer, f"{name}.queries", {"wq_b": shape.index_heads * shape.index_dim}, shape.query_rank)
    sites.linear(layer, f"{name}.weights", {"weights_proj": shape.index_heads}, sites.hidden, plain=True)


def _add_feed_forward(sites: Sites, config: Config, layer: int) -> None:
    name = f"{layer_name(layer)}.mlp"
    if layer < config.get("first_k_dense_replace", _Whole, 0) or layer % config.get("moe_layer_freq", Count, 1):
        sites.gated_mlp(layer, name, config.require("intermediate_size", Count))
        return
    count, width = config.require("n_routed_experts", Count), config.require("moe_intermediate_size", Count)
    sites.experts(layer, _router(config, f"{name}.gate", count), count, width)
    if shared := config.get("n_shared_experts", _Whole, 0):
        sites.gated_mlp(layer, f"{name}.shared_experts", shared * width)


def _router(config: Config, name: str, experts: int) -> Router:
    is_v3 = config.architecture != V2
    _require_value(config, "scoring_func", "sigmoid" if is_v3 else "softmax")
    _require_value(config, "norm_topk_prob", is_v3)
    grouped = is_v3 or config.get("topk_method", str) == "group_limited_greedy"
    # These are required: no weight shows how experts are grouped or scaled, and a wrong default would only make worse
    # text.
    groups, kept = (config.require(key, Count) if grouped else 1 for key in ("n_group", "topk_group"))
    scale = config.require("routed_scaling_factor", Positive) if is_v3 else None
    if experts % groups or (is_v3 and groups == experts):
        raise config.error("n_group", f"is {groups}, which does not divide {experts} experts into usable groups")
    if kept > groups:
        raise config.error("topk_group", f"is {kept}, of {groups} groups")
    return Router(
        weight=f"{name}.weight",
        bias=f"{name}.e_score_correction_bias" if is_v3 else None,
        top_k=config.require("num_experts_per_tok", Count),
        routing="sigmoid_biased" if is_v3 else "softmax",
        groups=groups,
        kept_groups=kept,
        routed_scale=scale or config.get("routed_scaling_factor", Positive, 1.0),
    )


def _require_value(config: Config, key: str, only: object) -> None:
    """Raise unless a config.json key has the one supported value, which all published models of the family use."""
    if (value := config.get(key, type(only), only)) != only:
        raise config.error(key, f"is {value!r}; {config.architecture} is supported only with {only!r}")


FAMILY = ModelFamily(name="deepseek", architectures=ARCHITECTURES, describe=describe, tiny_configs=TINY_CONFIGS)
