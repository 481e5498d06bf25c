"""The torch modules of Gemma 3, and those that Gemma 3n has in common with it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from core.api import QKTransform
from core.api.models import Config
from core.layers.batch import Batch
from core.layers.builder import Builder
from core.layers.groups import Group
from core.layers.norm import AddNorm, Norm
from core.layers.rope import cos_sin_table
from core.models.decoder import run_layers
from core.models.gemma.description import find_root
from core.models.gemma.shape import is_nano, read_shape


class Parts:
    """Holds what all layers of one Gemma model need while they are built, and makes their norms."""

    def __init__(self, config: Config, builder: Builder) -> None:
        self.builder = builder
        self.shape = shape = read_shape(config)
        self.root = find_root(config, builder.has_tensor)
        self.is_nano = is_nano(config)
        ropes = shape.ropes.items()
        self.cos_sin = {window: cos_sin_table(r.frequencies, r.magnitude, builder.context) for window, r in ropes}

    def layer(self, index: int) -> str:
        return f"{self.root}.layers.{index}"

    def norm_weight(self, name: str) -> Tensor:
        """Load a norm's weight. Gemma 3 stores it minus one, and Gemma 3n stores it as it is."""
        stored = self.builder.tensor(f"{name}.weight")
        return stored if self.is_nano else stored + 1

    def norm(self, name: str) -> Norm:
        return Norm(self.builder.ops, self.norm_weight(name), self.shape.norm_eps)

    def add_norm(self, name: str) -> AddNorm:
        """Build an `AddNorm` with no all-reduce: Gemma norms each block's output, so ranks have already summed it."""
        return AddNorm(self.builder.ops, self.norm_weight(name), self.shape.norm_eps, 1.0, Group())

    def embedding_scale(self, width: int) -> float:
        """Return the square root of `width`, rounded to the activations' dtype as it was in training."""
        return torch.tensor(width**0.5, dtype=self.builder.context.dtype).item()


class SelfAttention:
    """Gemma's attention with its projections, followed by the post-attention norm."""

    def __init__(self, parts: Parts, index: int) -> None:
        builder, shape, name = parts.builder, parts.shape, f"{parts.layer(index)}.self_attn"
        queries = parts.norm_weight(f"{name}.q_norm")
        keys = parts.norm_weight(f"{name}.k_norm") if shape.kv_sources[index] is None else queries
        transform = QKTransform(parts.cos_sin[shape.windows[index]], (queries, keys), shape.norm_eps, parts.is_nano)
        self.qkv = builder.linear(f"{name}.qkv")
        self.attend = builder.attention(name, transform)
        self.output = builder.linear(f"{name}.output")
        self.norm = parts.norm(f"{parts.layer(index)}.post_attention_layernorm")
        self.group = builder.ranks.attention

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.norm(self.group.all_reduce(self.output(self.attend(self.qkv(x), batch))))


class FeedForward:
    """Gemma's GeGLU MLP, followed by the post-feedforward norm. A `cutoff` turns on activation sparsity."""

    def __init__(self, parts: Parts, index: int, cutoff: float | None = None) -> None:
        builder, name = parts.builder, parts.layer(index)
        self.gate_up = builder.linear(f"{name}.mlp.gate_up")
        self.activate = builder.ops.gelu_and_mul
        self.down = builder.linear(f"{name}.mlp.down")
        self.norm = parts.norm(f"{name}.post_feedforward_layernorm")
        self.group = builder.ranks.attention
        self.cutoff = cutoff

    def __call__(self, x: Tensor) -> Tensor:
        gate_up = self.gate_up(x)
        thresholds = None if self.cutoff is None else self._thresholds(gate_up.chunk(2, dim=1)[0], self.cutoff)
        return self.norm(self.group.all_reduce(self.down(self.activate(gate_up, thresholds))))

    def _thresholds(self, gates: Tensor, cutoff: float) -> Tensor:
        """Return each token's sparsity threshold, from the mean and standard deviation of its gates on all ranks."""
        variance, mean = torch.var_mean(gates.float(), dim=1, correction=0)
        if self.group.size > 1:
            mean, squares = self.group.all_reduce(torch.stack([mean, variance + mean.square()])) / self.group.size
            variance = (squares - mean.square()).clamp_(min=0)
        return mean.add(variance.sqrt_(), alpha=cutoff)


class Gemma:
    """The embedding and the LM head, with its optional soft cap, that Gemma 3 and Gemma 3n have in common."""

    def __init__(self, parts: Parts) -> None:
        self.head = parts.builder.head("lm_head")
        self.embedding = parts.builder.embedding(f"{parts.root}.embed_tokens.weight")
        self.embedding_scale = parts.embedding_scale(parts.shape.frame.hidden)
        self.logit_cap = parts.shape.logit_cap

    def logits(self, hidden_states: Tensor) -> Tensor:
        logits = self.head(hidden_states)
        return logits if self.logit_cap is None else logits.div_(self.logit_cap).tanh_().mul_(self.logit_cap)


class Layer:
    """One decoder layer of Gemma 3."""

    def __init__(self, parts: Parts, index: int) -> None:
        self.attention_norm = parts.add_norm(f"{parts.layer(index)}.input_layernorm")
        self.attention = SelfAttention(parts, index)
        self.mlp_norm = parts.add_norm(f"{parts.layer(index)}.pre_feedforward_layernorm")
        self.mlp = FeedForward(parts, index)

    def __call__(self, normed: Tensor, residual: Tensor, batch: Batch) -> Tensor:
        return self.mlp(self.mlp_norm(self.attention(normed, batch), residual))


class Gemma3(Gemma):
    """Gemma 3's text model, as a `LanguageModel`."""

    def __init__(self, config: Config, builder: Builder) -> None:
        super().__init__(parts := Parts(config, builder))
        self.layers = [Layer(parts, index) for index in range(parts.shape.frame.layers)]
        self.norm = parts.add_norm(f"{parts.root}.norm")

    def __call__(self, tokens: Tensor, batch: Batch, aux_hidden_state_layers: Sequence[int]) -> tuple[Tensor, Tensor]:
        return run_layers(
            self.layers, self.norm, self.embedding(tokens).mul_(self.embedding_scale), batch, aux_hidden_state_layers
        )
