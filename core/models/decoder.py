"""The pre-norm decoder that every family fills with its own attention."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from core.api.models import layer_name
from core.layers.batch import Batch
from core.layers.builder import Builder
from core.layers.norm import AddNorm

SelfAttention = Callable[[Tensor, Batch], Tensor]


class GatedMLP:
    """A SwiGLU MLP. Under tensor parallelism it returns this rank's partial sum."""

    def __init__(self, name: str, builder: Builder) -> None:
        self.gate_up = builder.linear(f"{name}.gate_up")
        self.activate = builder.ops.silu_and_mul
        self.down = builder.linear(f"{name}.down")

    def __call__(self, x: Tensor, dp_max_tokens: int = 0) -> Tensor:
        return self.down(self.activate(self.gate_up(x)))


class SparseMLP:
    """An MoE block: the routed experts, plus the shared experts if the model has any."""

    def __init__(self, name: str, builder: Builder) -> None:
        self.routed = builder.experts(f"{name}.experts")
        shared = f"{name}.shared_experts"
        self.shared = GatedMLP(shared, builder) if builder.has_site(f"{shared}.down") else None

    def __call__(self, x: Tensor, dp_max_tokens: int) -> Tensor:
        routed = self.routed(x, dp_max_tokens)
        return routed.add_(self.shared(x)) if self.shared else routed


@dataclass(frozen=True, slots=True)
class DecoderLayer:
    """One pre-norm transformer layer: attention, then an MLP or an MoE block."""

    attention_norm: AddNorm
    attention: SelfAttention
    mlp_norm: AddNorm
    mlp: GatedMLP | SparseMLP

    def __call__(self, normed: Tensor, residual: Tensor, batch: Batch) -> Tensor:
        """Take the output of `attention_norm`, and return the MLP's output, which the next norm adds to `residual`."""
        return self.mlp(self.mlp_norm(self.attention(normed, batch), residual), batch.dp_max_tokens)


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
    return DecoderLayer(
        builder.add_norm(f"{name}.input_layernorm", norm_eps, incoming),
        attention,
        builder.add_norm(f"{name}.post_attention_layernorm", norm_eps, multipliers.update),
        (SparseMLP if builder.has_site(f"{name}.mlp.experts") else GatedMLP)(f"{name}.mlp", builder),
    )


class Layer(Protocol):
    """What `run_layers` needs of a decoder layer."""

    @property
    def attention_norm(self) -> AddNorm: ...

    def __call__(self, normed: Tensor, residual: Tensor, batch: Batch) -> Tensor: ...


def run_layers(
    layers: Sequence[Layer], norm: AddNorm, update: Tensor, batch: Batch, aux_hidden_state_layers: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Run the layers and the final norm on the embeddings in `update`, and return what `LanguageModel` does."""
    residual, layer_inputs = torch.zeros_like(update), {}
    for index, layer in enumerate(layers):
        normed = layer.attention_norm(update, residual)
        if index in aux_hidden_state_layers:
            layer_inputs[index] = residual.clone()
        update = layer(normed, residual, batch)
    hidden_states = norm(update, residual)
    layer_inputs[len(layers)] = residual
    if not aux_hidden_state_layers:
        return hidden_states, hidden_states
    return hidden_states, torch.cat([layer_inputs[index] for index in aux_hidden_state_layers], dim=1)


class Decoder:
    """A decoder-only `LanguageModel`: the embedding, the layers, the final norm and the LM head."""

    def __init__(
        self, builder: Builder, attentions: Sequence[SelfAttention], norm_eps: float, multipliers: Multipliers
    ) -> None:
        # The head loads first, because a backend that repacks it holds it twice, and it can outweigh several layers.
        self.head = builder.head("lm_head")
        self.embedding = builder.embedding("model.embed_tokens.weight")
        self.layers = [decoder_layer(builder, n, each, norm_eps, multipliers) for n, each in enumerate(attentions)]
        self.norm = builder.add_norm("model.norm", norm_eps, multipliers.update)
        self.logit_scale = multipliers.logits

    def __call__(self, tokens: Tensor, batch: Batch, aux_hidden_state_layers: Sequence[int]) -> tuple[Tensor, Tensor]:
        return run_layers(self.layers, self.norm, self.embedding.partial(tokens), batch, aux_hidden_state_layers)

    def logits(self, hidden_states: Tensor) -> Tensor:
        return self.head(hidden_states if self.logit_scale == 1 else hidden_states * self.logit_scale)
