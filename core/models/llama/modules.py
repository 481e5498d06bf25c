"""The torch modules of Llama-like models: grouped-query attention, inside the common decoder."""

from torch import Tensor

from core.api import QKTransform
from core.api.models import Batch, Builder, Config, Decoder, Multipliers, layer_name
from core.models.llama.description import LlamaShape, read_shape


class SelfAttention:
    """Grouped-query attention with its QKV and output projections."""

    def __init__(self, name: str, shape: LlamaShape, cos_sin: Tensor, builder: Builder) -> None:
        norms = None
        if shape.qk_norm:
            norms = builder.tensor(f"{name}.q_norm.weight"), builder.tensor(f"{name}.k_norm.weight")
        self.qkv = builder.linear(f"{name}.qkv")
        self.attend = builder.attention(name, QKTransform(cos_sin, norms, shape.norm_eps))
        self.output = builder.linear(f"{name}.output")

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.output(self.attend(self.qkv(x), batch))


def build(config: Config, builder: Builder) -> Decoder:
    shape = read_shape(config)
    cos_sin = builder.cos_sin(shape.rope)
    attentions = [SelfAttention(f"{layer_name(n)}.self_attn", shape, cos_sin, builder) for n in range(shape.layers)]
    multipliers = Multipliers(shape.embedding_scale, shape.update_scale, shape.logit_scale)
    return Decoder(builder, attentions, shape.norm_eps, multipliers)
