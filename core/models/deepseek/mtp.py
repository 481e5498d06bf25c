"""DeepSeek's multi-token prediction (MTP) layer, as a draft model."""

import torch
from torch import Tensor

from core.api.models import Batch, Builder, Config, Model, Multipliers, decoder_layer, layer_name
from core.models.deepseek.modules import self_attentions
from core.models.deepseek.shape import read_shape


class MultiTokenPrediction:
    """The MTP layer as a `DraftNetwork`. It uses the target's embedding and LM head."""

    def __init__(self, config: Config, builder: Builder, target: Model) -> None:
        shape = read_shape(config)
        name, eps = layer_name(shape.layers), shape.norm_eps
        self.embedding, self.logits = target.embedding, target.logits
        self.token_norm = builder.norm(f"{name}.enorm", eps)
        self.hidden_norm = builder.norm(f"{name}.hnorm", eps)
        self.join = builder.linear(f"{name}.join")
        (attention,) = self_attentions(shape, [shape.layers], builder)
        self.layer = decoder_layer(builder, shape.layers, attention, eps, Multipliers())
        self.input_norm = builder.norm(f"{name}.input_layernorm", eps)
        self.norm = builder.add_norm(f"{name}.shared_head.norm", eps, 1.0)

    def project(self, hidden_states: Tensor) -> Tensor:
        return hidden_states

    def __call__(self, tokens: Tensor, hidden_states: Tensor, batch: Batch) -> Tensor:
        embedded = self.token_norm(self.embedding(tokens))
        residual = self.join(torch.cat([embedded, self.hidden_norm(hidden_states)], dim=1))
        attended = self.layer.attention(self.input_norm(residual), batch)
        update = self.layer.mlp(self.layer.mlp_norm(attended, residual), batch.dp_max_tokens)
        return self.norm(update, residual)

    def target_tokens(self, tokens: Tensor) -> Tensor:
        return tokens
