"""The torch modules of Gemma 3, and those that Gemma 3n and Gemma 4 have in common with it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import gelu

from core.api import QKTransform
from core.api.models import Batch, Builder, Capture, Config
from core.models.gemma.description import find_root
from core.models.gemma.shape import GemmaShape, read_shape


class Parts:
    """Holds what all layers of one Gemma model need while they are built, and makes their norms."""

    def __init__(self, config: Config, shape: GemmaShape, builder: Builder) -> None:
        self.builder = builder
        self.shape = shape
        self.root = find_root(config, builder.has_tensor)
        self.cos_sin = {window: builder.cos_sin(rope) for window, rope in shape.ropes.items()}

    def layer(self, index: int) -> str:
        return f"{self.root}.layers.{index}"

    def norm_weight(self, name: str) -> Tensor:
        return self.builder.tensor(f"{name}.weight") + self.shape.norm_offset

    def norm(self, name: str) -> Callable[[Tensor], Tensor]:
        return self.builder.norm(name, self.shape.norm_eps, offset=self.shape.norm_offset)

    def add_norm(self, name: str, scale: float = 1.0) -> Callable[[Tensor, Tensor], Tensor]:
        """Build an `add_norm` with no all-reduce: Gemma norms each block's output, so ranks have already summed it."""
        return self.builder.add_norm(name, self.shape.norm_eps, scale, offset=self.shape.norm_offset, all_reduce=False)

    def embedding_scale(self, width: int) -> float:
        """Return the square root of `width`, rounded to the activations' dtype as it was in training."""
        return torch.tensor(width**0.5, dtype=self.builder.context.dtype).item()


class SelfAttention:
    """Gemma's attention with its projections, followed by the post-attention norm."""

    def __init__(self, parts: Parts, index: int) -> None:
        builder, shape, name = parts.builder, parts.shape, f"{parts.layer(index)}.self_attn"
        queries = parts.norm_weight(f"{name}.q_norm")
        keys = parts.norm_weight(f"{name}.k_norm") if shape.kv_sources[index] is None else queries
        transform = QKTransform(
            parts.cos_sin[shape.windows[index]], (queries, keys), shape.norm_eps, shape.norms_values
        )
        self.qkv = builder.linear(f"{name}.qkv")
        self.attend = builder.attention(name, transform)
        self.output = builder.linear(f"{name}.output")
        self.norm = parts.norm(f"{parts.layer(index)}.post_attention_layernorm")
        self.group = builder.group

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.norm(self.group.all_reduce(self.output(self.attend(self.qkv(x), batch))))


class FeedForward:
    """Gemma's GeGLU MLP, followed by the layer's norm called `norm`. A `cutoff` turns on activation sparsity."""

    def __init__(
        self, parts: Parts, index: int, cutoff: float | None = None, norm: str = "post_feedforward_layernorm"
    ) -> None:
        builder, name = parts.builder, parts.layer(index)
        self.gate_up = builder.linear(f"{name}.mlp.gate_up")
        self.activate = builder.ops.gelu_and_mul
        self.down = builder.linear(f"{name}.mlp.down")
        self.norm = parts.norm(f"{name}.{norm}")
        self.group = builder.group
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


class PerLayerInputs:
    """Computes the per-layer embeddings: one extra input for each layer, from the tokens and their embeddings."""

    def __init__(self, parts: Parts, width: int) -> None:
        self.table = parts.builder.embedding(f"{parts.root}.embed_tokens_per_layer.weight")
        self.table_scale = parts.embedding_scale(width)
        self.projection = parts.builder.linear(f"{parts.root}.per_layer_model_projection")
        self.norm = parts.norm(f"{parts.root}.per_layer_projection_norm")
        self.width = width

    def __call__(self, tokens: Tensor, embedded: Tensor) -> Sequence[Tensor]:
        looked_up = self.table(tokens.masked_fill(tokens >= self.table.vocabulary, 0))
        projected = self.projection(embedded).mul_(embedded.shape[1] ** -0.5)
        normed = self.norm(projected.view(-1, self.width)).view_as(projected)
        return torch.split(normed.add_(looked_up, alpha=self.table_scale).mul_(0.5**0.5), self.width, dim=1)


class PerLayerUpdate:
    """Turns one layer's per-layer embedding into an update of the residual stream, through a gate."""

    def __init__(self, parts: Parts, index: int) -> None:
        self.gate = parts.builder.linear(f"{parts.layer(index)}.per_layer_input_gate")
        self.projection = parts.builder.linear(f"{parts.layer(index)}.per_layer_projection")
        self.norm = parts.norm(f"{parts.layer(index)}.post_per_layer_input_norm")
        self.index = index

    def __call__(self, x: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        return self.norm(self.projection(gelu(self.gate(x), approximate="tanh").mul_(inputs[self.index])))


class Gemma:
    """The embedding and the LM head, with its optional soft cap, that every Gemma has."""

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

    def __call__(self, update: Tensor, residual: Tensor, batch: Batch, capture: Capture | None) -> Tensor:
        normed = self.attention_norm(update, residual)
        if capture:
            capture(residual.clone())
        return self.mlp(self.mlp_norm(self.attention(normed, batch), residual))


class Gemma3(Gemma):
    """Gemma 3's text model, as a `Model`."""

    def __init__(self, config: Config, builder: Builder) -> None:
        super().__init__(parts := Parts(config, read_shape(config), builder))
        self.layers = [Layer(parts, index) for index in builder.layers]
        self.norm = parts.add_norm(f"{parts.root}.norm")

    def embed(self, tokens: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        update = self.embedding(tokens).mul_(self.embedding_scale)
        return update, torch.zeros_like(update)

    def finish(self, update: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        return self.norm(update, residual), residual
