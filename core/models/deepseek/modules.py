"""The torch modules of DeepSeek models: dense and sparse MLA, inside the common decoder."""

from collections.abc import Iterable

from torch import Tensor

from core.api import LatentTransform, SparseTransform
from core.api.models import (
    Batch,
    Builder,
    Config,
    Decoder,
    Model,
    Multipliers,
    MultiTokenPrediction,
    SelfAttention,
    layer_name,
)
from core.models.deepseek.shape import DeepseekShape, read_shape

# The norms inside attention do not follow the config's epsilon.
_INNER_NORM_EPS = 1e-6


class QueryUp:
    """The norm and up-projection that turn the low-rank query into all heads' queries."""

    def __init__(self, name: str, builder: Builder) -> None:
        self.norm = builder.norm(f"{name}.q_a_layernorm", _INNER_NORM_EPS)
        self.project = builder.linear(f"{name}.query_up")

    def __call__(self, compressed: Tensor) -> Tensor:
        return self.project(self.norm(compressed))


def _latent_transform(name: str, cos_sin: Tensor, builder: Builder) -> LatentTransform:
    return LatentTransform(cos_sin, builder.tensor(f"{name}.kv_a_layernorm.weight"), _INNER_NORM_EPS)


def _latent_up(name: str, shape: DeepseekShape, builder: Builder) -> tuple[Tensor, Tensor]:
    """Load `kv_b_proj`, and split it into each head's up-projections for keys and for values."""
    joined = builder.expanded(f"{name}.latent_up").view(-1, shape.nope_dim + shape.value_dim, shape.latent_dim)
    return joined[:, : shape.nope_dim], joined[:, shape.nope_dim :]


class LatentSelfAttention:
    """Multi-head latent attention (MLA) with its projections."""

    def __init__(self, name: str, shape: DeepseekShape, cos_sin: Tensor, builder: Builder) -> None:
        self.shape = shape
        self.down = self.input_linear = builder.linear(f"{name}.down")
        self.query_up = QueryUp(name, builder) if shape.query_rank else None
        transform = _latent_transform(name, cos_sin, builder)
        self.attend = builder.latent_attention(name, transform, *_latent_up(name, shape, builder))
        self.output = builder.linear(f"{name}.output")

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        joined, cached_width = self.down(x), self.shape.latent_dim + self.shape.rope_dim
        queries, latents = joined[:, :-cached_width], joined[:, -cached_width:]
        if self.query_up:
            queries = self.query_up(queries)
        return self.output(self.attend(queries.view(len(x), -1, self.shape.head_dim), latents, batch))


class SparseSelfAttention:
    """Sparse MLA with its projections, and with an indexer unless the layer reuses an earlier one's picks."""

    def __init__(self, name: str, shape: DeepseekShape, cos_sin: Tensor, builder: Builder) -> None:
        self.head_dim = shape.head_dim
        weight = bias = cos_sin.new_empty(0)
        if builder.has_site(f"{name}.indexer.queries"):
            weight, bias = (builder.tensor(f"{name}.indexer.k_norm.{suffix}") for suffix in ("weight", "bias"))
        self.widths = [shape.query_rank, len(weight), shape.latent_dim + shape.rope_dim]
        self.down = builder.linear(f"{name}.down")
        self.query_up = QueryUp(name, builder)
        transform = SparseTransform(_latent_transform(name, cos_sin, builder), weight, bias, _INNER_NORM_EPS)
        self.attend = builder.sparse_attention(name, transform, *_latent_up(name, shape, builder))
        self.output = builder.linear(f"{name}.output")

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        compressed, index_keys, latents = self.down(x).split_with_sizes(self.widths, dim=1)
        compressed = self.query_up.norm(compressed)
        queries = self.query_up.project(compressed).view(len(x), -1, self.head_dim)
        return self.output(self.attend(queries, latents, index_keys, x, compressed, batch))


def self_attentions(shape: DeepseekShape, layers: Iterable[int], builder: Builder) -> list[SelfAttention]:
    """Build the attention modules of these layers, which share one RoPE table."""
    cos_sin = builder.cos_sin(shape.rope)
    names = [f"{layer_name(layer)}.self_attn" for layer in layers]
    kind = SparseSelfAttention if shape.index_topk else LatentSelfAttention
    return [kind(name, shape, cos_sin, builder) for name in names]


def build(config: Config, builder: Builder) -> Decoder:
    shape = read_shape(config)
    return Decoder(builder, self_attentions(shape, builder.layers, builder), shape.norm_eps, Multipliers())


def build_draft(config: Config, builder: Builder, target: Model) -> MultiTokenPrediction:
    shape = read_shape(config)
    (attention,) = self_attentions(shape, [shape.layers], builder)
    return MultiTokenPrediction(builder, target, attention, shape.norm_eps)
