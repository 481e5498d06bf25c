"""The torch modules of GLM-4.5: grouped-query attention, inside the common decoder and the common MTP layer."""

from collections.abc import Iterable

from core.api.models import (
    Builder,
    Config,
    Decoder,
    GroupedAttention,
    Model,
    Multipliers,
    MultiTokenPrediction,
    layer_name,
)
from core.models.glm.description import GlmShape, read_shape


def build(config: Config, builder: Builder) -> Decoder:
    shape = read_shape(config)
    return Decoder(builder, _attentions(shape, builder.layers, builder), shape.norm_eps, Multipliers())


def build_draft(config: Config, builder: Builder, target: Model) -> MultiTokenPrediction:
    shape = read_shape(config)
    (attention,) = _attentions(shape, [shape.layers], builder)
    return MultiTokenPrediction(builder, target, attention, shape.norm_eps)


def _attentions(shape: GlmShape, layers: Iterable[int], builder: Builder) -> list[GroupedAttention]:
    cos_sin = builder.cos_sin(shape.rope)
    return [GroupedAttention(f"{layer_name(n)}.self_attn", builder, cos_sin, shape.norm_eps) for n in layers]
