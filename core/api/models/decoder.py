"""A ready-made pre-norm decoder, which a family fills with its own attention.

It builds from the site names that `Sites` gives, which are Llama's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, final

from core.api.attention import QKTransform
from core.api.models.layers import Batch, Builder, Embedding
from core.api.models.model import Capture, Layer
from core.api.models.sites import layer_name

if TYPE_CHECKING:
    from torch import Tensor

SelfAttention = Callable[["Tensor", Batch], "Tensor"]
"""A layer's attention with its projections. It takes normed hidden states, and returns this rank's partial sum."""
FeedForward = Callable[["Tensor", int], "Tensor"]
"""A layer's MLP or MoE block. It takes normed hidden states and `Batch.dp_max_tokens`, and returns a partial sum."""


class GroupedAttention:
    """A `SelfAttention` for `Sites.grouped_attention`, with a norm of each head if the site has a `q_norm`.

    It `StartsWithLinear`, so a subclass that reads its input in another way must set `input_linear` to None.
    """

    def __init__(self, name: str, builder: Builder, cos_sin: Tensor, norm_eps: float) -> None:
        norms = None
        if builder.has_tensor(f"{name}.q_norm.weight"):
            norms = builder.tensor(f"{name}.q_norm.weight"), builder.tensor(f"{name}.k_norm.weight")
        self.qkv = self.input_linear = builder.linear(f"{name}.qkv")
        self.attend = builder.attention(name, QKTransform(cos_sin, norms, norm_eps))
        self.output = builder.linear(f"{name}.output")

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.output(self.attend(self.qkv(x), batch))


class GatedMLP:
    """A SwiGLU MLP, or one with another of `MoENeed`'s activations. It returns this rank's partial sum.

    Like `GroupedAttention`, it `StartsWithLinear`.
    """

    def __init__(self, name: str, builder: Builder, activation: str = "silu", swiglu_limit: float = 0.0) -> None:
        self.gate_up = self.input_linear = builder.linear(f"{name}.gate_up")
        self.down = builder.activated_linear(f"{name}.down", activation, swiglu_limit)

    def __call__(self, x: Tensor, dp_max_tokens: int = 0) -> Tensor:
        return self.down(self.gate_up(x))


class SparseMLP:
    """An MoE block: the routed experts, plus the shared experts if the model has any."""

    def __init__(self, name: str, builder: Builder) -> None:
        self.routed = builder.experts(f"{name}.experts")
        shared = f"{name}.shared_experts"
        self.shared = GatedMLP(shared, builder) if builder.has_site(f"{shared}.down") else None

    def __call__(self, x: Tensor, dp_max_tokens: int) -> Tensor:
        routed = self.routed(x, dp_max_tokens)
        return routed.add_(self.shared(x)) if self.shared else routed


def feed_forward(name: str, builder: Builder) -> FeedForward:
    """Build an MoE block if the description has experts for the module `name`, and otherwise a gated MLP."""
    return SparseMLP(name, builder) if builder.has_site(f"{name}.experts") else GatedMLP(name, builder)


@final
@dataclass(frozen=True, slots=True)
class DecoderLayer:
    """One pre-norm transformer layer: attention, then an MLP or an MoE block.

    It `SelectsTokens`, so core may run it without `__call__`. To add to what it does, wrap it in a layer of your own.
    """

    attention_norm: Callable[[Tensor, Tensor], Tensor]
    attention: SelfAttention
    mlp_norm: Callable[[Tensor, Tensor], Tensor]
    mlp: FeedForward

    def __call__(self, update: Tensor, residual: Tensor, batch: Batch, capture: Capture | None) -> Tensor:
        """Add the previous layer's output to `residual`, and return this layer's for the next norm to add."""
        normed = self.attention_norm(update, residual)
        if capture:
            capture(residual.clone())
        return self.mlp(self.mlp_norm(self.attention(normed, batch), residual), batch.dp_max_tokens)

    def for_tokens(self, indices: Tensor, update: Tensor, residual: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Run attention for every token, and the MLP for those at `indices`. Returns their output and residual."""
        update = self.attention(self.attention_norm(update, residual), batch)
        update, residual = update.index_select(0, indices), residual.index_select(0, indices)
        return self.mlp(self.mlp_norm(update, residual), 0), residual


@dataclass(frozen=True, slots=True)
class Multipliers:
    """Constant factors on the embeddings, on each block's output and on the logits, as Granite has."""

    embedding: float = 1.0
    update: float = 1.0
    logits: float = 1.0


def decoder_layer(
    builder: Builder, index: int, attention: SelfAttention, norm_eps: float, multipliers: Multipliers
) -> DecoderLayer:
    """Build layer `index` around its attention. It gets an MoE block if the description has experts for it."""
    name, incoming = layer_name(index), multipliers.update if index else multipliers.embedding
    mlp = feed_forward(f"{name}.mlp", builder)
    return DecoderLayer(
        builder.add_norm(f"{name}.input_layernorm", norm_eps, incoming, feeds=attention),
        attention,
        builder.add_norm(f"{name}.post_attention_layernorm", norm_eps, multipliers.update, feeds=mlp),
        mlp,
    )


@dataclass
class PreNormModel:
    """A `Model` made of any layers that add to one residual stream, as `DecoderLayer` does.

    Build the head first, because a backend that repacks it holds it twice, and it can outweigh several layers.
    """

    head: Callable[[Tensor], Tensor]
    embedding: Embedding
    layers: Sequence[Layer]
    norm: Callable[[Tensor, Tensor], Tensor]
    logit_scale: float = 1.0

    def embed(self, tokens: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the embeddings as the first update, and a residual stream of zeros.

        A tower's outputs are whole on every rank, not partial sums, so they go straight into the residual stream.
        """
        update = self.embedding.partial(tokens)
        residual = update.new_zeros(update.shape)
        if media := batch.replacements:
            update.index_fill_(0, media.indices, 0)
            residual.index_copy_(0, media.indices, media.embeddings[:, : update.shape[1]])
        return update, residual

    def finish(self, update: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Add the last layer's output to the residual stream, and return the stream's norm and the stream."""
        return self.norm(update, residual), residual

    def logits(self, hidden_states: Tensor) -> Tensor:
        """Apply the LM head and the logits' multiplier."""
        return self.head(hidden_states if self.logit_scale == 1 else hidden_states * self.logit_scale)


class Decoder(PreNormModel):
    """A decoder-only `Model` with Llama's names: the embedding, the layers, the final norm and the LM head."""

    def __init__(
        self, builder: Builder, attentions: Sequence[SelfAttention], norm_eps: float, multipliers: Multipliers
    ) -> None:
        """Build the model around `attentions`, which has one for each of `builder.layers`."""
        numbered = enumerate(attentions, builder.layers.start)
        super().__init__(
            builder.head("lm_head"),
            builder.embedding("model.embed_tokens.weight"),
            [decoder_layer(builder, n, each, norm_eps, multipliers) for n, each in numbered],
            builder.add_norm("model.norm", norm_eps, multipliers.update),
            multipliers.logits,
        )
