"""The torch modules of DeepSeek-V4 and of its MTP layer.

The residual is several streams, which *hyper-connections* collapse into each block's input, and mix with its output.
As in a pre-norm model, a block's output joins the residual only as the next block starts, so that one pass does both.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from core.api.models import Batch, Builder, Capture, CheckpointError, Config, GatedMLP, Model
from core_deepseek_v4.attention import SelfAttention
from core_deepseek_v4.description import MTP
from core_deepseek_v4.ops import Mixer, load_ops
from core_deepseek_v4.shape import LayerKind, Shape, read_shape


class Carried(NamedTuple):
    """What every layer is given. The layers update the first two in place."""

    streams: Tensor
    """The residual streams, `[tokens, streams, hidden]`."""
    mixing: Tensor
    """How the latest block's output is to join the streams. `ops.eager.merge` defines it."""
    tokens: Tensor

    @classmethod
    def of(cls, streams: Tensor, tokens: Tensor) -> "Carried":
        length, count, _ = streams.shape
        return cls(streams, streams.new_empty((length, count + 1, count), dtype=torch.float32), tokens)


class HyperConnection:
    """Merges the previous block's output into the streams, and collapses them into the next block's normed input."""

    def __init__(self, name: str, norm: str | None, shape: Shape, builder: Builder, is_first: bool = False) -> None:
        projection, base, scale = (builder.tensor(f"{name}_{suffix}") for suffix in ("fn", "base", "scale"))
        norm_weight = builder.tensor(f"{norm}.weight") if norm else None
        self.mixer = Mixer(projection, base, scale, norm_weight, shape.norm_eps, shape.mix_eps, shape.sinkhorn_steps)
        self.ops = load_ops(builder.context.fused_ops)
        self.group = builder.group
        self.is_first = is_first

    def __call__(self, update: Tensor, carried: Carried) -> Tensor:
        """`update` is a partial sum. A model's first is an embedding, which is whole, and is added to every stream."""
        if self.is_first:
            return self.ops.connect(update, carried.streams, None, carried.mixing, self.mixer)
        update = self.group.all_reduce(update)
        return self.ops.connect(update, carried.streams, carried.mixing, carried.mixing, self.mixer)


class SparseMLP:
    """The MoE block: the routed experts and the shared one. It returns this rank's partial sum."""

    def __init__(self, name: str, shape: Shape, kind: LayerKind, builder: Builder) -> None:
        self.shape = shape
        self.ops, self.router_logits = load_ops(builder.context.fused_ops), builder.ops.router_logits
        self.router = builder.tensor(f"{name}.gate.weight")
        self.bias = None if kind.hashed else builder.tensor(f"{name}.gate.bias")
        self.table = _expert_table(f"{name}.gate.tid2eid", shape, builder) if kind.hashed else None
        self.routed = builder.routed_experts(f"{name}.experts")
        self.shared = GatedMLP(f"{name}.shared_experts", builder, "silu", shape.swiglu_limit)

    def __call__(self, x: Tensor, tokens: Tensor, dp_max_tokens: int) -> Tensor:
        logits = self.router_logits(x, self.router)
        routes = self.ops.route(logits, self.bias, self.table, tokens, self.shape.top_k, self.shape.routed_scale)
        return self.routed(x, *routes, dp_max_tokens).add_(self.shared(x))


def _expert_table(name: str, shape: Shape, builder: Builder) -> Tensor:
    """Load the table of each token's experts, and check it, because kernels index weights by its entries."""
    table = builder.tensor(name)
    for expert in map(int, table.aminmax()):
        if not 0 <= expert < shape.experts:
            raise CheckpointError(
                f"{name} routes a token to expert {expert}, but the config has {shape.experts} experts"
            )
    return table


class DecoderLayer:
    """One layer: attention, then an MoE block, each behind a hyper-connection."""

    def __init__(
        self, name: str, shape: Shape, kind: LayerKind, cos_sin: Tensor, builder: Builder, is_first: bool
    ) -> None:
        self.into_attention = HyperConnection(f"{name}.hc_attn", f"{name}.attn_norm", shape, builder, is_first)
        self.attention = SelfAttention(f"{name}.attn", shape, kind, cos_sin, builder)
        self.into_mlp = HyperConnection(f"{name}.hc_ffn", f"{name}.ffn_norm", shape, builder)
        self.mlp = SparseMLP(f"{name}.ffn", shape, kind, builder)

    def __call__(self, update: Tensor, carried: Carried, batch: Batch, capture: Capture | None) -> Tensor:
        x = self.into_attention(update, carried)
        if capture:
            capture(carried.streams.mean(dim=1))
        x = self.into_mlp(self.attention(x, batch), carried)
        return self.mlp(x, carried.tokens, batch.dp_max_tokens)


class DeepseekV4:
    """The target `Model`."""

    def __init__(self, config: Config, builder: Builder) -> None:
        self.shape = shape = read_shape(config)
        self.logits = builder.head("lm_head")
        self.embedding = builder.embedding("embed.weight")
        self.window_cos_sin, compressed = builder.cos_sin(shape.window_rope), builder.cos_sin(shape.compressed_rope)
        tables = [compressed if kind.compress_ratio else self.window_cos_sin for kind in shape.layers]
        self.layers = [
            DecoderLayer(f"layers.{layer}", shape, shape.layers[layer], tables[layer], builder, is_first=layer == 0)
            for layer in builder.layers
        ]
        self.collapse = HyperConnection("hc_head", None, shape, builder)
        self.norm = builder.norm("norm", shape.norm_eps)

    def embed(self, tokens: Tensor, batch: Batch) -> tuple[Tensor, Carried]:
        embedded = self.embedding(tokens)
        return embedded, Carried.of(embedded.new_zeros((len(tokens), self.shape.streams, self.shape.hidden)), tokens)

    def finish(self, update: Tensor, carried: Carried) -> tuple[Tensor, Tensor]:
        collapsed = self.collapse(update, carried)
        return self.norm(collapsed), collapsed


class MultiTokenPrediction:
    """The MTP layer's `DraftNetwork`. Its hidden states are all the streams of a token, end to end."""

    def __init__(self, config: Config, builder: Builder, target: Model) -> None:
        assert isinstance(target, DeepseekV4)
        self.shape = shape = target.shape
        self.target, self.max_tokens = target, builder.context.max_tokens
        self.token_norm = builder.norm(f"{MTP}.enorm", shape.norm_eps)
        self.token_projection = builder.linear(f"{MTP}.e_proj")
        self.stream_norm = builder.norm(f"{MTP}.hnorm", shape.norm_eps)
        self.stream_projection = builder.linear(f"{MTP}.h_proj")
        self.layer = DecoderLayer(MTP, shape, LayerKind(), target.window_cos_sin, builder, is_first=True)
        self.collapse = HyperConnection(f"{MTP}.hc_head", f"{MTP}.norm", shape, builder)

    def project(self, hidden_states: Tensor) -> Tensor:
        """Return the target's streams as they are, since the draft has the same."""
        return hidden_states

    def __call__(self, tokens: Tensor, hidden_states: Tensor, batch: Batch) -> Tensor:
        normed = self.stream_norm(hidden_states.reshape(len(tokens) * self.shape.streams, self.shape.hidden))
        # Each stream is a row of this GEMM, and a kernel takes no more rows than a step has tokens.
        pieces = [self.stream_projection(rows) for rows in normed.split(self.max_tokens)]
        joined = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
        streams = torch.unflatten(joined, 0, (len(tokens), self.shape.streams))
        carried = Carried.of(streams, tokens)
        update = self.layer(self.token_projection(self.token_norm(self.target.embedding(tokens))), carried, batch, None)
        self.collapse.ops.merge(self.collapse.group.all_reduce(update), streams, carried.mixing)
        return streams.flatten(1)

    def logits(self, hidden_states: Tensor) -> Tensor:
        streams = hidden_states.contiguous().unflatten(1, (self.shape.streams, self.shape.hidden))
        return self.target.logits(self.collapse.ops.connect(None, streams, None, None, self.collapse.mixer))

    def target_tokens(self, tokens: Tensor) -> Tensor:
        """Return the tokens as they are, since the two models have the same vocabulary."""
        return tokens
