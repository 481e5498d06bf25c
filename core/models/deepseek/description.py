"""Describes the sites and tensors of DeepSeek, GLM and Kimi models without torch, and declares the three families."""

from collections.abc import Collection

from msgspec.structs import replace

from core.api.models import (
    AttentionSite,
    Config,
    Count,
    Frame,
    ModelDescription,
    ModelFamily,
    Parallel,
    Positive,
    Router,
    Sites,
    layer_name,
)
from core.models.deepseek import tiny
from core.models.deepseek.shape import (
    DEEPSEEK,
    GLM,
    KIMI,
    V2,
    DeepseekShape,
    Whole,
    read_shape,
    require_value,
    text_config,
)

_FACTORY = "core.models.deepseek.modules:build"
_KIMI_TOWERS = ("vision_tower.", "mm_projector.", "model.vision_tower.", "model.mm_projector.")


def describe(config: Config, on_disk: Collection[str]) -> ModelDescription:
    """Describe a DeepSeek or GLM target model. Its MTP layers' tensors are marked as unused."""
    shape, sites = read_shape(config), Sites(config)
    for layer in sites.layers:
        add_layer(sites, config, shape, layer)
    drafts = range(shape.layers, shape.layers + config.get("num_nextn_predict_layers", Whole, 0))
    unused = [f"{layer_name(layer)}." for layer in drafts]
    # A config may turn off indexers that the checkpoint has.
    unused += [f"{layer_name(layer)}.self_attn.indexer." for layer in sorted(shape.reusing_layers)]
    return sites.describe(on_disk, _FACTORY, shape.rope.max_positions, unused, batch_invariant=not shape.index_topk)


def describe_kimi(config: Config, on_disk: Collection[str]) -> ModelDescription:
    """Describe the DeepSeek V3 text model inside Kimi-K2.5. The vision tower's tensors are marked as unused."""
    shape, text = read_shape(config), text_config(config)
    require_value(text, shape.architecture, "hidden_act", "silu")
    sites = Sites(config, Frame(text.require("hidden_size", Count), shape.layers, text.require("vocab_size", Count)))
    for layer in sites.layers:
        add_layer(sites, text, shape, layer)
    own_names = {name.removeprefix("language_model.") for name in on_disk}
    described = sites.describe(
        own_names, _FACTORY, shape.rope.max_positions, _KIMI_TOWERS, batch_invariant=not shape.index_topk
    )
    return replace(described, checkpoint_prefix="language_model.")


def add_layer(sites: Sites, config: Config, shape: DeepseekShape, layer: int) -> None:
    """Add the attention and feed-forward sites of one decoder layer."""
    _add_attention(sites, shape, layer)
    _add_feed_forward(sites, config, shape.architecture, layer, is_dense=layer in shape.dense_layers)


def _add_attention(sites: Sites, shape: DeepseekShape, layer: int) -> None:
    name, queries = f"{layer_name(layer)}.self_attn", shape.heads * shape.head_dim
    first = {"q_a_proj": shape.query_rank} if shape.query_rank else {"q_proj": queries}
    if shape.index_topk and layer not in shape.reusing_layers:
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
            index_rope=shape.index_rope,
            reuses_picks=layer in shape.reusing_layers,
        )
    )


def _add_indexer(sites: Sites, shape: DeepseekShape, layer: int, name: str) -> None:
    sites.layer_norm(f"{name}.k_norm", shape.index_dim)
    sites.linear(layer, f"{name}.queries", {"wq_b": shape.index_heads * shape.index_dim}, shape.query_rank)
    sites.linear(layer, f"{name}.weights", {"weights_proj": shape.index_heads}, sites.hidden, plain=True)


def _add_feed_forward(sites: Sites, config: Config, architecture: str, layer: int, is_dense: bool) -> None:
    """Add a layer's MLP, or else its routed and shared experts."""
    name = f"{layer_name(layer)}.mlp"
    if is_dense:
        sites.gated_mlp(layer, name, config.require("intermediate_size", Count))
        return
    count, width = config.require("n_routed_experts", Count), config.require("moe_intermediate_size", Count)
    sites.experts(layer, _router(config, architecture, f"{name}.gate", count), count, width)
    if shared := config.get("n_shared_experts", Whole, 0):
        sites.gated_mlp(layer, f"{name}.shared_experts", shared * width)


def _router(config: Config, architecture: str, name: str, experts: int) -> Router:
    is_v3 = architecture != V2
    require_value(config, architecture, "scoring_func", "sigmoid" if is_v3 else "softmax")
    require_value(config, architecture, "norm_topk_prob", is_v3)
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


FAMILIES = (
    ModelFamily(
        name="deepseek", architectures=DEEPSEEK, describe=describe, tiny_configs=tiny.TINY_CONFIGS, pipelined=True
    ),
    ModelFamily(name="glm_mla", architectures=GLM, describe=describe, tiny_configs=tiny.GLM_CONFIGS, pipelined=True),
    ModelFamily(
        name="kimi_k25", architectures=KIMI, describe=describe_kimi, tiny_configs=tiny.KIMI_CONFIGS, pipelined=True
    ),
)
