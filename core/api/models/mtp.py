"""The multi-token prediction (MTP) layer that DeepSeek-V3 introduced, as a draft model for any family that has one.

It is stored after the target's last layer: a decoder layer, whose input joins the next token's embedding with the
target's hidden states.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec.structs import replace

from core.api.models.config import Config, Count
from core.api.models.decoder import Multipliers, SelfAttention, decoder_layer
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


def describe_mtp(sites: Sites, factory: str, max_context: int) -> ModelDescription:
    """Describe an MTP draft, given `sites` that hold only the attention and the MLP of layer `len(sites.layers)`.

    The layer's copies of the embedding and the LM head go unused.
    """
    layer = len(sites.layers)
    name = layer_name(layer)
    sites.linear(layer, f"{name}.join", {"eh_proj": sites.hidden}, 2 * sites.hidden, plain=True)
    for norm in ("enorm", "hnorm", "input_layernorm", "post_attention_layernorm", "shared_head.norm"):
        sites.norm(f"{name}.{norm}", sites.hidden)
    unused = [f"{name}.embed_tokens.", f"{name}.shared_head.head."]
    return replace(sites.collected(factory, max_context, unused), draft_kind="mtp")


class MultiTokenPrediction:
    """The `DraftNetwork` for `describe_mtp`, built around a family's attention. It uses the target's vocabulary."""

    def __init__(self, builder: Builder, target: Model, attention: SelfAttention, norm_eps: float) -> None:
        index = len(target.layers)
        name = layer_name(index)
        self.embedding, self.logits = target.embedding, target.logits
        self.token_norm = builder.norm(f"{name}.enorm", norm_eps)
        self.hidden_norm = builder.norm(f"{name}.hnorm", norm_eps)
        self.join = builder.linear(f"{name}.join")
        self.layer = decoder_layer(builder, index, attention, norm_eps, Multipliers())
        self.input_norm = builder.norm(f"{name}.input_layernorm", norm_eps)
        self.norm = builder.add_norm(f"{name}.shared_head.norm", norm_eps, 1.0)

    def project(self, hidden_states: Tensor) -> Tensor:
        """Return the target's hidden states as they are, since the two models have the same hidden size."""
        return hidden_states

    def __call__(self, tokens: Tensor, hidden_states: Tensor, batch: Batch) -> Tensor:
        import torch

        embedded = self.token_norm(self.embedding(tokens))
        residual = self.join(torch.cat([embedded, self.hidden_norm(hidden_states)], dim=1))
        attended = self.layer.attention(self.input_norm(residual), batch)
        update = self.layer.mlp(self.layer.mlp_norm(attended, residual), batch.dp_max_tokens)
        return self.norm(update, residual)

    def target_tokens(self, tokens: Tensor) -> Tensor:
        """Return the tokens as they are, since the two models have the same vocabulary."""
        return tokens
