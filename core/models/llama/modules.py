import torch
from torch import Tensor

from core.api import QKTransform
from core.checkpoint.config import Config
from core.layers.batch import Batch
from core.layers.builder import Builder
from core.layers.rope import cos_sin_table
from core.models.llama.description import LlamaShape, read_shape


class SelfAttention:
    def __init__(self, name: str, shape: LlamaShape, cos_sin: Tensor, builder: Builder) -> None:
        norms = None
        if shape.qk_norm:
            norms = builder.tensor(f"{name}.q_norm.weight"), builder.tensor(f"{name}.k_norm.weight")
        self.qkv = builder.linear(f"{name}.qkv")
        self.attend = builder.attention(name, QKTransform(cos_sin, norms, shape.norm_eps))
        self.output = builder.linear(f"{name}.output")

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.output(self.attend(self.qkv(x), batch))


class GatedMLP:
    def __init__(self, name: str, builder: Builder) -> None:
        self.gate_up = builder.linear(f"{name}.gate_up")
        self.activate = builder.ops.silu_and_mul
        self.down = builder.linear(f"{name}.down")

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.activate(self.gate_up(x)))


class DecoderLayer:
    def __init__(self, name: str, shape: LlamaShape, cos_sin: Tensor, builder: Builder) -> None:
        self.attention_norm = builder.add_norm(f"{name}.input_layernorm", shape.norm_eps)
        self.attention = SelfAttention(f"{name}.self_attn", shape, cos_sin, builder)
        self.mlp_norm = builder.add_norm(f"{name}.post_attention_layernorm", shape.norm_eps)
        self.mlp = GatedMLP(f"{name}.mlp", builder)

    def __call__(self, update: Tensor, residual: Tensor, batch: Batch) -> Tensor:
        """Take the previous layer's update and return this one's; the norms add them to `residual`."""
        update = self.attention(self.attention_norm(update, residual), batch)
        return self.mlp(self.mlp_norm(update, residual))


class Llama:
    def __init__(self, config: Config, builder: Builder) -> None:
        shape = read_shape(config)
        cos_sin = cos_sin_table(shape.rope.frequencies, shape.rope.magnitude, builder.context)
        self.embedding = builder.tensor("model.embed_tokens.weight")
        self.layers = [
            DecoderLayer(f"model.layers.{layer}", shape, cos_sin, builder) for layer in range(len(shape.windows))
        ]
        self.norm = builder.add_norm("model.norm", shape.norm_eps)
        self.head = builder.linear("lm_head")

    def hidden_states(self, tokens: Tensor, batch: Batch) -> Tensor:
        update = self.embedding.index_select(0, tokens)
        residual = torch.zeros_like(update)
        for layer in self.layers:
            update = layer(update, residual, batch)
        return self.norm(update, residual)

    def logits(self, hidden_states: Tensor) -> Tensor:
        return self.head(hidden_states)
