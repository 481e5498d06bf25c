from collections.abc import Iterable

from torch import Tensor

from core.api import LatentTransform
from core.checkpoint.config import Config
from core.layers.batch import Batch
from core.layers.builder import Builder
from core.layers.rope import cos_sin_table
from core.models.decoder import Decoder, Multipliers, SelfAttention
from core.models.deepseek.description import DeepseekShape, read_shape
from core.models.sites import layer_name

# The norms inside attention do not follow the config's epsilon.
_INNER_NORM_EPS = 1e-6


class QueryUp:
    def __init__(self, name: str, builder: Builder) -> None:
        self.norm = builder.ops.rms_norm
        self.norm_weight = builder.tensor(f"{name}.q_a_layernorm.weight")
        self.project = builder.linear(f"{name}.query_up")

    def __call__(self, compressed: Tensor) -> Tensor:
        return self.project(self.norm(compressed, self.norm_weight, _INNER_NORM_EPS))


class LatentSelfAttention:
    def __init__(self, name: str, shape: DeepseekShape, cos_sin: Tensor, builder: Builder) -> None:
        self.shape = shape
        self.down = builder.linear(f"{name}.down")
        self.query_up = QueryUp(name, builder) if shape.query_rank else None
        transform = LatentTransform(cos_sin, builder.tensor(f"{name}.kv_a_layernorm.weight"), _INNER_NORM_EPS)
        latent_up = builder.expanded(f"{name}.latent_up").view(shape.heads, -1, shape.latent_dim)
        w_k, w_v = latent_up[:, : shape.plain_dim], latent_up[:, shape.plain_dim :]
        self.attend = builder.latent_attention(name, transform, w_k, w_v)
        self.output = builder.linear(f"{name}.output")

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        joined, cached_width = self.down(x), self.shape.latent_dim + self.shape.rope_dim
        queries, latents = joined[:, :-cached_width], joined[:, -cached_width:]
        if self.query_up:
            queries = self.query_up(queries)
        return self.output(self.attend(queries.view(len(x), self.shape.heads, -1), latents, batch))


def self_attentions(shape: DeepseekShape, layers: Iterable[int], builder: Builder) -> list[SelfAttention]:
    cos_sin = cos_sin_table(shape.rope.frequencies, shape.rope.magnitude, builder.context)
    names = [f"{layer_name(layer)}.self_attn" for layer in layers]
    return [LatentSelfAttention(name, shape, cos_sin, builder) for name in names]


def build(config: Config, builder: Builder) -> Decoder:
    shape = read_shape(config)
    return Decoder(builder, self_attentions(shape, range(shape.layers), builder), shape.norm_eps, Multipliers())
