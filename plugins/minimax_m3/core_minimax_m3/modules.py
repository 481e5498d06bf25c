"""The torch modules of MiniMax-M3's text model."""

from torch import Tensor

from core.api import QKTransform
from core.api.models import Batch, Builder, Config, DecoderLayer, GatedMLP, PreNormModel, layer_name
from core_minimax_m3.description import ACTIVATION
from core_minimax_m3.shape import Shape, read_shape


def _transform(prefix: str, builder: Builder, shape: Shape, cos_sin: Tensor) -> QKTransform:
    """Build the RoPE and the norms `q_norm` and `k_norm` under a prefix. They multiply by 1 + weight, as Gemma's do."""
    queries, keys = (builder.tensor(f"{prefix}{each}_norm.weight") + 1 for each in "qk")
    return QKTransform(cos_sin, (queries, keys), shape.norm_eps)


class DenseAttention:
    """Grouped-query attention over every position, as the first layers have."""

    def __init__(self, name: str, builder: Builder, shape: Shape, cos_sin: Tensor) -> None:
        self.qkv = builder.linear(f"{name}.qkv")
        self.attend = builder.attention(name, _transform(f"{name}.", builder, shape, cos_sin))
        self.output = builder.linear(f"{name}.output")

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.output(self.attend(self.qkv(x), batch))


class IndexedAttention:
    """Block-sparse attention. Unless they are quantized, one GEMM gives both QKV and the indexer's projections."""

    def __init__(self, name: str, builder: Builder, shape: Shape, cos_sin: Tensor) -> None:
        self.qkv = builder.linear(f"{name}.qkv")
        self.index_qk = builder.linear(f"{name}.index_qk") if builder.has_site(f"{name}.index_qk") else None
        self.index_width = (shape.heads.sharded(builder.group.size).keys + 1) * shape.indexer.dim
        transforms = (_transform(f"{name}.{prefix}", builder, shape, cos_sin) for prefix in ("", "index_"))
        self.attend = builder.block_sparse_attention(name, *transforms)
        self.output = builder.linear(f"{name}.output")

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        qkv = self.qkv(x)
        if self.index_qk:
            return self.output(self.attend(qkv, self.index_qk(x), batch))
        return self.output(self.attend(qkv[:, : -self.index_width], qkv[:, -self.index_width :], batch))


class MoE:
    """The routed experts and the shared expert."""

    def __init__(self, layer: str, builder: Builder, shape: Shape) -> None:
        self.routed = builder.experts(f"{layer}.mlp.experts")
        self.shared = GatedMLP(f"{layer}.block_sparse_moe.shared_experts", builder, ACTIVATION, shape.swiglu_limit)

    def __call__(self, x: Tensor, dp_max_tokens: int) -> Tensor:
        return self.routed(x, dp_max_tokens).add_(self.shared(x))


def build(config: Config, builder: Builder) -> PreNormModel:
    shape = read_shape(config.section("text_config"))
    cos_sin = builder.cos_sin(shape.rope)

    def layer(index: int) -> DecoderLayer:
        name, attention = layer_name(index), IndexedAttention if shape.is_indexed[index] else DenseAttention
        dense = f"{name}.mlp" if builder.has_site(f"{name}.mlp.down") else f"{name}.block_sparse_moe"
        return DecoderLayer(
            builder.add_norm(f"{name}.input_layernorm", shape.norm_eps, offset=1),
            attention(f"{name}.self_attn", builder, shape, cos_sin),
            builder.add_norm(f"{name}.post_attention_layernorm", shape.norm_eps, offset=1),
            MoE(name, builder, shape)
            if shape.has_experts[index]
            else GatedMLP(dense, builder, ACTIVATION, shape.swiglu_limit),
        )

    return PreNormModel(
        builder.head("lm_head"),
        builder.embedding("model.embed_tokens.weight"),
        [layer(index) for index in builder.layers],
        builder.add_norm("model.norm", shape.norm_eps, offset=1),
    )
