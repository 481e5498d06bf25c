"""Reads the sizes and the kinds of layers from the config of DeepSeek, or of a model that is built on it."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from core.api import IndexRope
from core.api.models import Config, Count, Positive, Rope, per_layer, read_rope

V2, V3, V32 = DEEPSEEK = ("DeepseekV2ForCausalLM", "DeepseekV3ForCausalLM", "DeepseekV32ForCausalLM")
GLM_FLASH, GLM_5 = GLM = ("Glm4MoeLiteForCausalLM", "GlmMoeDsaForCausalLM")
KIMI = ("KimiK25ForConditionalGeneration", "Kimi_K25ForConditionalGeneration")
"""Kimi-K2.5's architecture as it is published, and as transformers saves it."""

Whole = Annotated[int, Meta(ge=0)]
_IndexerKinds = list[Literal["full", "shared"]]
_INDEXER_KEYS = ("index_topk", "index_n_heads", "index_head_dim")


@dataclass(frozen=True, slots=True, kw_only=True)
class DeepseekShape:
    """The sizes of a model's attention, and which of its layers differ, as read from its config."""

    architecture: str
    layers: int
    dense_layers: frozenset[int]
    """The layers that have an MLP in place of experts."""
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
    index_rope: IndexRope
    reusing_layers: frozenset[int]
    """The sparse layers that have no indexer, and reuse the picks of the nearest earlier layer that has one."""

    @property
    def head_dim(self) -> int:
        return self.nope_dim + self.rope_dim


def text_config(config: Config) -> Config:
    """Return the part of a config that describes the text model."""
    return config.section("text_config") if config.architecture in KIMI else config


def read_shape(whole: Config) -> DeepseekShape:
    architecture, config = whole.architecture, text_config(whole)
    layers = config.require("num_hidden_layers", Count)
    rope_dim = config.require("qk_rope_head_dim", Annotated[int, Meta(gt=0, multiple_of=2)])
    require_value(config, architecture, "rope_interleave", True)
    require_value(config, architecture, "attention_bias", False)
    if architecture == GLM_5:
        require_value(config, architecture, "indexer_rope_interleave", True)
    sparse = architecture in (V32, GLM_5)
    topk, heads, dim = (config.require(key, Count) if sparse else 0 for key in _INDEXER_KEYS)
    if sparse and dim < rope_dim:
        raise config.error("index_head_dim", f"is {dim}, less than the {rope_dim} values that rope turns")
    return DeepseekShape(
        architecture=architecture,
        layers=layers,
        dense_layers=_dense_layers(config, architecture, layers),
        heads=config.require("num_attention_heads", Count),
        query_rank=config.require("q_lora_rank", Count) if sparse else config.get("q_lora_rank", Whole, 0),
        latent_dim=config.require("kv_lora_rank", Count),
        nope_dim=config.require("qk_nope_head_dim", Count),
        rope_dim=rope_dim,
        value_dim=config.require("v_head_dim", Count),
        norm_eps=config.get("rms_norm_eps", Positive, 1e-5 if architecture in GLM else 1e-6),
        rope=read_rope(config, rope_dim),
        index_topk=topk,
        index_heads=heads,
        index_dim=dim,
        index_rope="interleaved" if architecture == GLM_5 else "neox",
        reusing_layers=_reusing_layers(config, layers) if architecture == GLM_5 else frozenset(),
    )


def _dense_layers(config: Config, architecture: str, layers: int) -> frozenset[int]:
    if architecture not in GLM:
        first, every = config.get("first_k_dense_replace", Whole, 0), config.get("moe_layer_freq", Count, 1)
        return frozenset(layer for layer in range(layers + 1) if layer < first or layer % every)  # With the MTP layer.
    first = config.get("first_k_dense_replace", Whole, 3) if architecture == GLM_5 else 1
    usual = ["dense" if layer < first else "sparse" for layer in range(layers)]
    kinds = per_layer(config, "mlp_layer_types", Literal["dense", "sparse"], usual)
    return frozenset(layer for layer, kind in enumerate(kinds) if kind == "dense")


def _reusing_layers(config: Config, layers: int) -> frozenset[int]:
    """Read which layers share an indexer: from a list, or else a pattern such as `FSSF`, or else a period."""
    period = max(config.get("index_topk_freq", int, 1), 1)
    offset = config.get("index_skip_topk_offset", int, 2)
    kinds = ["shared" if max(layer - offset + 1, 0) % period else "full" for layer in range(layers)]
    key = "index_skip_topk_offset"
    listed = config.get("indexer_types", _IndexerKinds)
    pattern = config.get("index_topk_pattern", Annotated[str, Meta(pattern="^[FS]*$")] | _IndexerKinds)
    if listed is not None:
        key, kinds = "indexer_types", listed
    elif pattern is not None:
        key, kinds = "index_topk_pattern", [{"F": "full", "S": "shared"}.get(each, each) for each in pattern]
    if len(kinds) < layers:
        raise config.error(key, f"has {len(kinds)} entries for {layers} layers")
    if kinds[0] == "shared":
        raise config.error(key, "leaves the first layer without an indexer, and there is no earlier one to share")
    return frozenset(layer for layer in range(layers) if kinds[layer] == "shared")


def require_value(config: Config, architecture: str, key: str, only: object) -> None:
    """Raise unless a config.json key has the one supported value, which all published models of the family use."""
    if (value := config.get(key, type(only), only)) != only:
        raise config.error(key, f"is {value!r}; {architecture} is supported only with {only!r}")
