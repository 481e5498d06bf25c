"""Reads the config of a Llama-like model, and describes its sites and tensors without torch."""

from collections.abc import Container
from dataclasses import dataclass

from core.api.models import (
    EXPERT,
    Config,
    Count,
    Heads,
    ModelDescription,
    ModelFamily,
    Positive,
    Rope,
    Router,
    Sites,
    layer_name,
    read_rope,
    read_sliding_layers,
)
from core.models.llama.tiny import TINY_CONFIGS

LLAMA, MISTRAL, MIXTRAL, QWEN2, QWEN3, QWEN3_MOE, GRANITE_MOE = ARCHITECTURES = (
    "LlamaForCausalLM",
    "MistralForCausalLM",
    "MixtralForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
    "Qwen3MoeForCausalLM",
    "GraniteMoeForCausalLM",
)


@dataclass(frozen=True, slots=True, kw_only=True)
class LlamaShape:
    """The sizes and settings of a Llama-like model, as read from its config."""

    layers: int
    heads: Heads
    qk_norm: bool
    norm_eps: float
    rope: Rope
    attention_scale: float
    embedding_scale: float
    update_scale: float
    logit_scale: float


def read_shape(config: Config) -> LlamaShape:
    architecture = config.architecture
    hidden, queries = config.require("hidden_size", Count), config.require("num_attention_heads", Count)
    head_dim = config.get("head_dim", Count, 128 if architecture == QWEN3 else hidden // queries)
    heads = Heads(queries, config.get("num_key_value_heads", Count, queries), head_dim)
    heads.check(config)

    def granite(key: str, elsewhere: float = 1.0) -> float:
        return float(config.get(key, Positive, 1.0)) if architecture == GRANITE_MOE else elsewhere

    return LlamaShape(
        layers=config.require("num_hidden_layers", Count),
        heads=heads,
        qk_norm=architecture in (QWEN3, QWEN3_MOE),
        norm_eps=config.get("rms_norm_eps", Positive, 1e-5 if architecture == MIXTRAL else 1e-6),
        rope=read_rope(config, head_dim, default_theta=1e6 if architecture == MIXTRAL else 1e4),
        attention_scale=granite("attention_multiplier", elsewhere=head_dim**-0.5),
        embedding_scale=granite("embedding_multiplier"),
        update_scale=granite("residual_multiplier"),
        logit_scale=1 / granite("logits_scaling"),
    )


def describe(config: Config, on_disk: Container[str]) -> ModelDescription:
    shape, sites = read_shape(config), Sites(config)
    for layer, window in enumerate(_read_windows(config, shape.layers)):
        add_attention(sites, config, shape, layer, f"{layer_name(layer)}.self_attn", sites.hidden, window)
        _add_feed_forward(sites, config, layer)
    return sites.describe(on_disk, "core.models.llama.modules:build", shape.rope.max_positions, batch_invariant=True)


def _read_windows(config: Config, layers: int) -> list[int]:
    """Return each layer's sliding window; 0 for full attention."""
    architecture = config.architecture
    is_qwen = architecture in (QWEN2, QWEN3, QWEN3_MOE)
    if not (config.get("use_sliding_window", bool, False) if is_qwen else architecture in (MISTRAL, MIXTRAL)):
        return [0] * layers
    # Here a null differs from a missing field: it turns the window off.
    default = 0 if "sliding_window" in config.values or architecture == MIXTRAL else 4096
    window = config.get("sliding_window", Count, default)
    first = config.get("max_window_layers", int, 28) if architecture in (QWEN2, QWEN3) else 0
    return [window if each else 0 for each in read_sliding_layers(config, [n >= first for n in range(layers)])]


def add_attention(
    sites: Sites, config: Config, shape: LlamaShape, layer: int, name: str, inputs: int, window: int = 0
) -> None:
    """Add one layer's attention site, projections and any q/k norms. `inputs` is the QKV GEMM's input features."""
    architecture = config.architecture
    bias = architecture not in (MISTRAL, MIXTRAL, QWEN2) and config.get("attention_bias", bool, False)
    site = shape.heads.site(name, layer, shape.attention_scale, window)
    sites.grouped_attention(site, inputs, bias or architecture == QWEN2, bias)
    if shape.qk_norm:
        sites.norm(f"{name}.q_norm", site.head_dim)
        sites.norm(f"{name}.k_norm", site.head_dim)


def _add_feed_forward(sites: Sites, config: Config, layer: int) -> None:
    architecture = config.architecture

    def router(module: str, renormalized: bool = True) -> Router:
        return Router(
            weight=f"{layer_name(layer)}.{module}.weight",
            top_k=config.require("num_experts_per_tok", Count),
            routing="softmax_renormalized" if renormalized else "softmax",
        )

    if architecture == QWEN3_MOE and is_sparse_qwen_layer(config, layer):
        count = config.get("num_experts", Count) or config.require("num_local_experts", Count)
        gate = router("mlp.gate", config.get("norm_topk_prob", bool, False))
        sites.experts(layer, gate, count, config.require("moe_intermediate_size", Count))
        return
    width = config.require("intermediate_size", Count)
    if architecture == MIXTRAL:
        count, gate = config.require("num_local_experts", Count), router("block_sparse_moe.gate")
        sites.experts(layer, gate, count, width, f"block_sparse_moe.experts.{EXPERT}", ("w1", "w3"), "w2")
    elif architecture == GRANITE_MOE:
        count, gate = config.require("num_local_experts", Count), router("block_sparse_moe.router.layer")
        sites.experts(layer, gate, count, width, "block_sparse_moe", ("input_linear",), "output_linear")
    else:
        bias = architecture == LLAMA and config.get("mlp_bias", bool, False)
        sites.gated_mlp(layer, f"{layer_name(layer)}.mlp", width, bias)


def is_sparse_qwen_layer(config: Config, layer: int) -> bool:
    """Whether a layer of a Qwen MoE model has experts."""
    on_step = (layer + 1) % config.get("decoder_sparse_step", Count, 1) == 0
    return bool(on_step) and layer not in config.get("mlp_only_layers", list[int], [])


FAMILY = ModelFamily(
    name="llama", architectures=ARCHITECTURES, describe=describe, tiny_configs=TINY_CONFIGS, pipelined=True
)
