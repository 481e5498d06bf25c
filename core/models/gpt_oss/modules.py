"""The torch modules of gpt-oss. Its sinks, biases and activation are traits of its sites, so the decoder is plain."""

from core.api.models import Builder, Config, Decoder, GroupedAttention, Multipliers, layer_name
from core.models.gpt_oss.description import read_shape


def build(config: Config, builder: Builder) -> Decoder:
    shape = read_shape(config)
    cos_sin, eps = builder.cos_sin(shape.rope), shape.norm_eps
    attentions = [GroupedAttention(f"{layer_name(n)}.self_attn", builder, cos_sin, eps) for n in builder.layers]
    return Decoder(builder, attentions, eps, Multipliers())
