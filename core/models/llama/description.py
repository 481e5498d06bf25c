from collections.abc import Container
from dataclasses import dataclass
from typing import Literal

from core.checkpoint.config import Config, Count, Positive
from core.description import AttentionSite, LinearSite, ModelDescription, Part
from core.models.rope import Rope, read_rope

LLAMA, MISTRAL, QWEN2, QWEN3 = ARCHITECTURES = (
    "LlamaForCausalLM",
    "MistralForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
)


@dataclass(frozen=True, slots=True, kw_only=True)
class LlamaShape:
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int, ...]
    """One for each layer; 0 for full attention."""
    norm_eps: float
    rope: Rope
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool


def read_shape(config: Config) -> LlamaShape:
    architecture = config.architecture
    hidden, heads = config.require("hidden_size", Count), config.require("num_attention_heads", Count)
    kv_heads = config.get("num_key_value_heads", Count, heads)
    head_dim = config.get("head_dim", Count, 128 if architecture == QWEN3 else hidden // heads)
    if heads % kv_heads:
        raise config.error("num_key_value_heads", f"is {kv_heads}, which does not divide {heads} heads")
    if head_dim % 2 or not head_dim:
        raise config.error("head_dim", f"is {head_dim}; rotary embeddings need a positive, even size")
    if (activation := config.get("hidden_act", str, "silu")) not in ("silu", "swish"):
        raise config.error("hidden_act", f"is {activation!r}; only silu is supported for {architecture}")
    attention_bias = architecture in (LLAMA, QWEN3) and config.get("attention_bias", bool, False)
    return LlamaShape(
        hidden=hidden,
        intermediate=config.require("intermediate_size", Count),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        windows=_read_windows(config),
        norm_eps=config.get("rms_norm_eps", Positive, 1e-6),
        rope=read_rope(config, head_dim),
        qk_norm=architecture == QWEN3,
        qkv_bias=attention_bias or architecture == QWEN2,
        output_bias=attention_bias,
        mlp_bias=architecture == LLAMA and config.get("mlp_bias", bool, False),
    )


def _read_windows(config: Config) -> tuple[int, ...]:
    layers: int = config.require("num_hidden_layers", Count)
    slides = config.architecture in (QWEN2, QWEN3) and config.get("use_sliding_window", bool, False)
    if not slides and config.architecture != MISTRAL:
        return (0,) * layers
    # Here a null differs from a missing field: it turns the window off.
    window = config.get("sliding_window", Count, 0 if "sliding_window" in config.values else 4096)
    kinds = config.get("layer_types", list[Literal["full_attention", "sliding_attention"]])
    if kinds is None:
        first = config.get("max_window_layers", int, 28) if slides else 0
        return tuple(window if layer >= first else 0 for layer in range(layers))
    if len(kinds) < layers:
        raise config.error("layer_types", f"has {len(kinds)} entries for {layers} layers")
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds[:layers])


def describe(config: Config, on_disk: Container[str]) -> ModelDescription:
    shape = read_shape(config)
    vocab = config.require("vocab_size", Count)
    tensors: dict[str, tuple[int, ...]] = {
        "model.embed_tokens.weight": (vocab, shape.hidden),
        "model.norm.weight": (shape.hidden,),
    }
    linears, attentions = [], []
    for layer, window in enumerate(shape.windows):
        prefix = f"model.layers.{layer}"
        norms = {"input_layernorm": shape.hidden, "post_attention_layernorm": shape.hidden}
        if shape.qk_norm:
            norms |= {"self_attn.q_norm": shape.head_dim, "self_attn.k_norm": shape.head_dim}
        tensors |= {f"{prefix}.{name}.weight": (width,) for name, width in norms.items()}
        linears += _layer_linears(shape, layer)
        attentions.append(
            AttentionSite(
                name=f"{prefix}.self_attn",
                layer=layer,
                heads=shape.heads,
                kv_heads=shape.kv_heads,
                head_dim=shape.head_dim,
                scale=shape.head_dim**-0.5,
                window=window,
            )
        )
    tied = config.get("tie_word_embeddings", bool, False) and "lm_head.weight" not in on_disk
    head = Part("model.embed_tokens" if tied else "lm_head", vocab)
    linears.append(LinearSite(name="lm_head", layer=None, parts=(head,), columns=shape.hidden))
    return ModelDescription(
        architecture=config.architecture,
        factory="core.models.llama.modules:Llama",
        config=dict(config.values),
        layers=len(shape.windows),
        hidden_size=shape.hidden,
        vocab_size=vocab,
        max_context=shape.rope.max_positions,
        linears=tuple(linears),
        attentions=tuple(attentions),
        tensors=tensors,
        unused_suffixes=("rotary_emb.inv_freq",),
    )


def _layer_linears(shape: LlamaShape, layer: int) -> list[LinearSite]:
    def site(module: str, name: str, parts: dict[str, int], columns: int, bias: bool) -> LinearSite:
        prefix = f"model.layers.{layer}.{module}"
        joined = tuple(Part(f"{prefix}.{part}", rows) for part, rows in parts.items())
        return LinearSite(name=f"{prefix}.{name}", layer=layer, parts=joined, columns=columns, bias=bias)

    hidden, wide = shape.hidden, shape.intermediate
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    return [
        site("self_attn", "qkv", {"q_proj": queries, "k_proj": keys, "v_proj": keys}, hidden, shape.qkv_bias),
        site("self_attn", "output", {"o_proj": hidden}, queries, shape.output_bias),
        site("mlp", "gate_up", {"gate_proj": wide, "up_proj": wide}, hidden, shape.mlp_bias),
        site("mlp", "down", {"down_proj": hidden}, wide, shape.mlp_bias),
    ]
