"""The multi-token prediction (MTP) layer that DeepSeek-V3 introduced, as a draft model for any family that has one.

It is a decoder layer, whose input joins the next token's embedding with the target's hidden states. DeepSeek stores it
after the target's last layer, and `MTPLayout` describes where other families do.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec.structs import replace

from core.api.models.config import Config, Count
from core.api.models.decoder import FeedForward, SelfAttention, feed_forward
from core.api.models.description import ModelDescription
from core.api.models.layers import Batch, Builder
from core.api.models.model import Model
from core.api.models.sites import Sites, layer_name

if TYPE_CHECKING:
    from torch import Tensor


def mtp_prefix(config: Config) -> str | None:
    """Return the prefix of the MTP layer's tensor names, or None if there is none. Use it as `prefix_in_target`."""
    has_one = config.get("num_nextn_predict_layers", int, 0) > 0
    return f"{layer_name(config.require('num_hidden_layers', Count))}." if has_one else None


@dataclass(frozen=True, slots=True, kw_only=True)
class MTPLayout:
    """The names in the checkpoint of an MTP layer's modules, apart from its attention and its MLP."""

    token_norm: str
    hidden_norm: str
    join: str
    """The projection of the normed embedding and the normed hidden states, concatenated in that order."""
    attention_norm: str
    mlp_norm: str
    final_norm: str
    unused_prefixes: tuple[str, ...] = ()
    """The prefixes of the layer's copies of the embedding and the LM head."""
    norm_offset: float = 0.0
    """What is added to each norm's stored weight."""


def _after_the_target(layer: int) -> MTPLayout:
    name = layer_name(layer)
    return MTPLayout(
        token_norm=f"{name}.enorm",
        hidden_norm=f"{name}.hnorm",
        join=f"{name}.eh_proj",
        attention_norm=f"{name}.input_layernorm",
        mlp_norm=f"{name}.post_attention_layernorm",
        final_norm=f"{name}.shared_head.norm",
        unused_prefixes=(f"{name}.embed_tokens.", f"{name}.shared_head.head."),
    )


def _join_site(layout: MTPLayout) -> str:
    return f"{layout.join.rpartition('.')[0]}.join"


def describe_mtp(sites: Sites, factory: str, max_context: int, layout: MTPLayout | None = None) -> ModelDescription:
    """Describe an MTP draft, given `sites` that hold only the attention and the MLP of layer `len(sites.layers)`.

    The layout is by default DeepSeek's.
    """
    layer = len(sites.layers)
    layout = layout or _after_the_target(layer)
    sites.linear(
        layer, _join_site(layout), {layout.join.rpartition(".")[2]: sites.hidden}, 2 * sites.hidden, plain=True
    )
    for norm in (layout.token_norm, layout.hidden_norm, layout.attention_norm, layout.mlp_norm, layout.final_norm):
        sites.norm(norm, sites.hidden, "float32" if layout.norm_offset else None)  # Adding in 16 bits would round.
    return replace(sites.collected(factory, max_context, layout.unused_prefixes), draft_kind="mtp")


class MultiTokenPrediction:
    """The `DraftNetwork` for `describe_mtp`, built around a family's attention. It uses the target's vocabulary.

    A family that has a `layout` of its own also gives the layer's `mlp`.
    """

    def __init__(
        self,
        builder: Builder,
        target: Model,
        attention: SelfAttention,
        norm_eps: float,
        layout: MTPLayout | None = None,
        mlp: FeedForward | None = None,
    ) -> None:
        layout = layout or _after_the_target(len(target.layers))
        offset = layout.norm_offset
        self.embedding, self.logits = target.embedding, target.logits
        self.token_norm = builder.norm(layout.token_norm, norm_eps, offset=offset)
        self.hidden_norm = builder.norm(layout.hidden_norm, norm_eps, offset=offset)
        self.join = builder.linear(_join_site(layout))
        self.attention_norm = builder.norm(layout.attention_norm, norm_eps, offset=offset)
        self.attention = attention
        self.mlp_norm = builder.add_norm(layout.mlp_norm, norm_eps, offset=offset)
        self.mlp = mlp or feed_forward(f"{layer_name(len(target.layers))}.mlp", builder)
        self.norm = builder.add_norm(layout.final_norm, norm_eps, offset=offset)

    def project(self, hidden_states: Tensor) -> Tensor:
        """Return the target's hidden states as they are, since the two models have the same hidden size."""
        return hidden_states

    def __call__(self, tokens: Tensor, hidden_states: Tensor, batch: Batch) -> Tensor:
        import torch

        embedded = self.token_norm(self.embedding(tokens))
        residual = self.join(torch.cat([embedded, self.hidden_norm(hidden_states)], dim=1))
        attended = self.attention(self.attention_norm(residual), batch)
        update = self.mlp(self.mlp_norm(attended, residual), batch.dp_max_tokens)
        return self.norm(update, residual)

    def target_tokens(self, tokens: Tensor) -> Tensor:
        """Return the tokens as they are, since the two models have the same vocabulary."""
        return tokens
