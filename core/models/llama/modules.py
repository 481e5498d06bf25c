"""The torch modules of Llama-like models: grouped-query attention, inside the common decoder."""

from core.api.models import Builder, Config, Decoder, GroupedAttention, Multipliers, layer_name
from core.models.llama.description import read_shape


def build(config: Config, builder: Builder) -> Decoder:
    shape = read_shape(config)
    cos_sin, eps = builder.cos_sin(shape.rope), shape.norm_eps
    attentions = [GroupedAttention(f"{layer_name(n)}.self_attn", builder, cos_sin, eps) for n in builder.layers]
    multipliers = Multipliers(shape.embedding_scale, shape.update_scale, shape.logit_scale)
    return Decoder(builder, attentions, eps, multipliers)
