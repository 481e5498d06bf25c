"""The torch modules of Qwen3.5 and Qwen3-Next. Every norm but Gated DeltaNet's multiplies by one plus its weight."""

from torch import Tensor

from core.api import QKTransform, RecurrentInputs
from core.api.models import (
    Batch,
    Builder,
    Config,
    DecoderLayer,
    FeedForward,
    GatedMLP,
    Model,
    MultiTokenPrediction,
    PreNormModel,
)
from core.models.qwen3_5.shape import MTP_LAYER, MTP_LAYOUT, QwenShape, find_root, read_shape


class GatedAttention:
    """Grouped-query attention whose output is multiplied by a sigmoid gate. One GEMM gives the gate, q, k and v."""

    def __init__(self, name: str, builder: Builder, shape: QwenShape, cos_sin: Tensor) -> None:
        norms = builder.tensor(f"{name}.q_norm.weight") + 1, builder.tensor(f"{name}.k_norm.weight") + 1
        self.qkv = self.input_linear = builder.linear(f"{name}.qkv")
        self.attend = builder.attention(name, QKTransform(cos_sin, norms, shape.norm_eps))
        self.gate = builder.ops.sigmoid_and_mul
        self.output = builder.linear(f"{name}.output")
        self.width = shape.heads.queries * shape.heads.dim // builder.group.size

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        projected = self.qkv(x)
        attended = self.attend(projected[:, self.width :], batch)
        return self.output(self.gate(projected[:, : self.width], attended))


class GatedDeltaNet:
    """A Gated DeltaNet layer with its projections."""

    def __init__(self, name: str, builder: Builder) -> None:
        self.input = builder.linear(f"{name}.input")
        self.gates = builder.linear(f"{name}.gates") if builder.has_site(f"{name}.gates") else None
        self.input_linear = None if self.gates else self.input
        self.recur = builder.recurrent(name)
        self.output = builder.linear(f"{name}.output")
        channels, heads, value_dim = (
            len(builder.tensor(f"{name}.{n}")) for n in ("conv1d.weight", "A_log", "norm.weight")
        )
        self.widths = [channels, heads * value_dim, heads, heads]

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        if self.gates:
            conv_input, z = self.input(x).split_with_sizes(self.widths[:2], dim=1)
            b, a = self.gates(x).chunk(2, dim=1)
        else:
            conv_input, z, b, a = self.input(x).split_with_sizes(self.widths, dim=1)
        return self.output(self.recur(RecurrentInputs(conv_input, z, dt=a, beta=b), batch))


class SparseMLP:
    """An MoE block: the routed experts, plus a shared expert that a sigmoid gate weights."""

    def __init__(self, name: str, builder: Builder) -> None:
        self.routed = builder.experts(f"{name}.experts")
        self.shared = GatedMLP(f"{name}.shared_expert", builder)
        self.gate_weight = builder.tensor(f"{name}.shared_expert_gate.weight")
        self.add_gated = builder.ops.add_gated

    def __call__(self, x: Tensor, dp_max_tokens: int) -> Tensor:
        return self.add_gated(self.routed(x, dp_max_tokens), self.shared(x), x, self.gate_weight)


def _feed_forward(name: str, builder: Builder) -> FeedForward:
    return SparseMLP(name, builder) if builder.has_site(f"{name}.experts") else GatedMLP(name, builder)


def build(config: Config, builder: Builder) -> PreNormModel:
    shape, root = read_shape(config), find_root(config, builder.has_tensor)
    cos_sin = builder.cos_sin(shape.rope)

    def layer(name: str, is_recurrent: bool) -> DecoderLayer:
        attention = (
            GatedDeltaNet(f"{name}.linear_attn", builder)
            if is_recurrent
            else GatedAttention(f"{name}.self_attn", builder, shape, cos_sin)
        )
        mlp = _feed_forward(f"{name}.mlp", builder)
        return DecoderLayer(
            builder.add_norm(f"{name}.input_layernorm", shape.norm_eps, offset=1, feeds=attention),
            attention,
            builder.add_norm(f"{name}.post_attention_layernorm", shape.norm_eps, offset=1, feeds=mlp),
            mlp,
        )

    return PreNormModel(
        builder.head("lm_head"),
        builder.embedding(f"{root}.embed_tokens.weight"),
        [layer(f"{root}.layers.{index}", shape.is_recurrent[index]) for index in builder.layers],
        builder.add_norm(f"{root}.norm", shape.norm_eps, offset=1),
    )


def build_draft(config: Config, builder: Builder, target: Model) -> MultiTokenPrediction:
    shape = read_shape(config)
    attention = GatedAttention(f"{MTP_LAYER}.self_attn", builder, shape, builder.cos_sin(shape.rope))
    mlp = _feed_forward(f"{MTP_LAYER}.mlp", builder)
    return MultiTokenPrediction(builder, target, attention, shape.norm_eps, MTP_LAYOUT, mlp)
