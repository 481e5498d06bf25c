"""The torch modules of a DFlash draft."""

from torch import Tensor

from core.api import QKTransform
from core.api.models import Batch, Builder, Config, DecoderLayer, GatedMLP, GroupedAttention, Model
from core_spec_dflash.config import read_shape
from core_spec_dflash.description import CONTEXT_KV


class DFlash:
    """DFlash's `BlockDraftNetwork`: Qwen3 layers, whose past keys and values come from the target's hidden states."""

    def __init__(self, config: Config, builder: Builder, target: Model) -> None:
        shape = read_shape(config)
        cos_sin, eps = builder.cos_sin(shape.rope), shape.norm_eps
        self.mask_token, self.embedding, self.logits = shape.mask_token, target.embedding, target.logits
        self.fc = builder.linear(shape.fc)
        self.context_norm = builder.norm(shape.context_norm, eps)
        self.context_kv = builder.linear(CONTEXT_KV)
        self.layers, self.kv_writers = [], []
        for index in range(len(shape.masks)):
            name, attention = f"layers.{index}", f"layers.{index}.self_attn"
            self.layers.append(
                DecoderLayer(
                    builder.add_norm(f"{name}.input_layernorm", eps, 1.0 if index else shape.embedding_scale),
                    GroupedAttention(attention, builder, cos_sin, eps),
                    builder.add_norm(f"{name}.post_attention_layernorm", eps),
                    GatedMLP(f"{name}.mlp", builder),
                )
            )
            norms = builder.tensor(f"{attention}.q_norm.weight"), builder.tensor(f"{attention}.k_norm.weight")
            self.kv_writers.append(builder.kv_writer(attention, QKTransform(cos_sin, norms, eps)))
        self.norm = builder.add_norm("norm", eps)

    def write_context(self, hidden_states: Tensor, batch: Batch) -> None:
        """Cache the context's keys and values. All layers project the same input, without their input norms."""
        projected = self.context_kv(self.context_norm(self.fc(hidden_states)))
        for write, kv in zip(self.kv_writers, projected.chunk(len(self.layers), dim=1), strict=True):
            write(kv, batch)

    def __call__(self, tokens: Tensor, batch: Batch) -> Tensor:
        update = self.embedding.partial(tokens)
        residual = update.new_zeros(update.shape)
        for layer in self.layers:
            update = layer(update, residual, batch, None)
        return self.norm(update, residual)
