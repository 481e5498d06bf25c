"""The torch modules of Muse Glimmer's text model. Each block has a norm before it and another after it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from core.api import QKTransform
from core.api.models import Batch, Builder, Config, DecoderLayer, GatedMLP, Group
from core.models.muse.description import ROOT, MuseShape, read_shape


class GatedAttention:
    """Grouped-query attention whose output is multiplied by a sigmoid gate. If it can, the QKV GEMM gives the gate."""

    def __init__(self, name: str, builder: Builder, shape: MuseShape, transform: QKTransform) -> None:
        self.qkv = builder.linear(f"{name}.qkv")
        self.gate = builder.linear(f"{name}.gate") if builder.has_site(f"{name}.gate") else None
        self.attend = builder.attention(name, transform)
        self.apply_gate = builder.ops.sigmoid_and_mul
        self.output = builder.linear(f"{name}.output")
        self.width = shape.heads.sharded(builder.group.size).queries * shape.heads.dim

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        qkv = self.qkv(x)
        qkv, gate = (qkv, self.gate(x)) if self.gate else (qkv[:, : -self.width], qkv[:, -self.width :])
        return self.output(self.apply_gate(gate, self.attend(qkv, batch)))


@dataclass(frozen=True, slots=True)
class Normed:
    """A block followed by a norm, before which the ranks must add up their partial sums."""

    block: Callable[..., Tensor]
    group: Group
    norm: Callable[[Tensor], Tensor]

    def __call__(self, x: Tensor, argument: Batch | int) -> Tensor:
        return self.norm(self.group.all_reduce(self.block(x, argument)))


class MuseGlimmer:
    """Muse Glimmer's text model, as a `Model`."""

    def __init__(self, config: Config, builder: Builder) -> None:
        self.shape = shape = read_shape(config)
        self.head = builder.head("lm_head")
        self.embedding = builder.embedding(f"{ROOT}.embed_tokens.weight")
        self.rms_norm = builder.ops.rms_norm
        self.ones = torch.ones(max(shape.frame.hidden, shape.heads.dim), device=builder.context.device)
        """The weight of the norms that have none: those of the embeddings, the queries and the keys."""
        # A layer without RoPE turns by angles of zero, so that one kernel still norms its heads and writes the cache.
        ropes = {True: shape.rope, False: replace(shape.rope, frequencies=(0.0,) * (shape.heads.dim // 2), magnitude=1)}
        norms = (self.ones[: shape.heads.dim],) * 2
        transforms = {
            key: QKTransform(builder.cos_sin(ropes[key]), norms, shape.norm_eps) for key in set(shape.rotates)
        }
        self.layers = [_layer(builder, shape, n, transforms[shape.rotates[n]]) for n in builder.layers]
        self.norm = builder.add_norm(f"{ROOT}.norm", shape.norm_eps, all_reduce=False)

    def embed(self, tokens: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        update = self.rms_norm(self.embedding(tokens), self.ones[: self.shape.frame.hidden], self.shape.norm_eps)
        return update, torch.zeros_like(update)

    def finish(self, update: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        return self.norm(update, residual), residual

    def logits(self, hidden_states: Tensor) -> Tensor:
        cap = self.shape.logit_cap
        return self.head(hidden_states).mul_(self.shape.logit_scale / cap).tanh_().mul_(cap)


def _layer(builder: Builder, shape: MuseShape, index: int, transform: QKTransform) -> DecoderLayer:
    name = f"{ROOT}.layers.{index}"

    def before(place: str) -> Callable[[Tensor, Tensor], Tensor]:
        return builder.add_norm(f"{name}.{place}_layernorm", shape.norm_eps, offset=1, all_reduce=False)

    def normed(block: Callable[..., Tensor], place: str) -> Normed:
        return Normed(block, builder.group, builder.norm(f"{name}.{place}_layernorm", shape.post_norm_eps, offset=1))

    return DecoderLayer(
        before("input"),
        normed(GatedAttention(f"{name}.self_attn", builder, shape, transform), "post_attention"),
        before("pre_feedforward"),
        normed(GatedMLP(f"{name}.mlp", builder), "post_feedforward"),
    )
