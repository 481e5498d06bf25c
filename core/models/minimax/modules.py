"""The torch modules of MiniMax-M2: its attention, inside the common decoder."""

from torch import Tensor

from core.api import QKTransform
from core.api.models import Batch, Builder, Config, Decoder, Multipliers, layer_name
from core.models.minimax.description import read_shape


class SelfAttention:
    """Grouped-query attention whose QK norm spans all heads, and so runs before the KV cache's write."""

    def __init__(self, name: str, builder: Builder, cos_sin: Tensor, norm_eps: float) -> None:
        self.qkv = builder.linear(f"{name}.qkv")
        self.qk_norm = builder.qk_norm_across_heads(name, norm_eps)
        self.attend = builder.attention(name, QKTransform(cos_sin, None, norm_eps))
        self.output = builder.linear(f"{name}.output")

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.output(self.attend(self.qk_norm(self.qkv(x)), batch))


def build(config: Config, builder: Builder) -> Decoder:
    shape = read_shape(config)
    cos_sin, eps = builder.cos_sin(shape.rope), shape.norm_eps
    attentions = [SelfAttention(f"{layer_name(n)}.self_attn", builder, cos_sin, eps) for n in builder.layers]
    return Decoder(builder, attentions, eps, Multipliers())
