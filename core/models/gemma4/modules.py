"""The torch modules of Gemma 4's text model."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from core.api.models import Batch, Builder, Capture, Config
from core.models.gemma.modules import FeedForward, Gemma, Parts, PerLayerInputs, PerLayerUpdate, SelfAttention
from core.models.gemma4.shape import Gemma4Shape, read_shape

Carried = Sequence[Tensor]
"""What every layer gets: each layer's per-layer embedding, if the model has those, and last the residual stream."""


class RoutedExperts:
    """A layer's router and experts, between their own norms. Both read the residual stream."""

    def __init__(self, parts: Parts, index: int, top_k: int) -> None:
        builder, name = parts.builder, parts.layer(index)
        self.ops, self.group, self.eps, self.top_k = builder.ops, builder.group, parts.shape.norm_eps, top_k
        self.router_norm = builder.tensor(f"{name}.router.scale") * parts.shape.frame.hidden**-0.5
        self.router = builder.tensor(f"{name}.router.proj.weight")
        self.scales = builder.tensor(f"{name}.router.per_expert_scale")
        self.input_norm = parts.norm(f"{name}.pre_feedforward_layernorm_2")
        self.experts = builder.routed_experts(f"{name}.experts")
        self.output_norm = parts.norm(f"{name}.post_feedforward_layernorm_2")

    def __call__(self, residual: Tensor, dp_max_tokens: int) -> Tensor:
        logits = self.ops.router_logits(self.ops.rms_norm(residual, self.router_norm, self.eps), self.router)
        best, ids = logits.topk(self.top_k, sorted=False)
        weights = best.softmax(dim=1).mul_(self.scales.take(ids))
        routed = self.experts(self.input_norm(residual), ids, weights, dp_max_tokens)
        return self.output_norm(self.group.all_reduce(routed))


class Layer:
    """One decoder layer. It scales the stream by its `scalar`, and the next norm scales the update that it returns."""

    def __init__(self, parts: Parts, shape: Gemma4Shape, index: int) -> None:
        name = parts.layer(index)
        self.attention_norm = parts.add_norm(f"{name}.input_layernorm", _scalar(parts, index - 1) if index else 1.0)
        self.attention = SelfAttention(parts, index)
        self.mlp_norm = parts.add_norm(f"{name}.pre_feedforward_layernorm")
        self.mlp = FeedForward(parts, index, norm=f"post_feedforward_layernorm{'_1' if shape.experts else ''}")
        self.experts = None
        if shape.experts:
            self.experts = RoutedExperts(parts, index, shape.experts.top_k)
            self.sum_norm = parts.add_norm(f"{name}.post_feedforward_layernorm")
        self.input_update = PerLayerUpdate(parts, index) if shape.input_width else None
        self.scalar = _scalar(parts, index)

    def __call__(self, update: Tensor, carried: Carried, batch: Batch, capture: Capture | None) -> Tensor:
        residual = carried[-1]
        normed = self.attention_norm(update, residual)
        if capture:
            capture(residual.clone())
        update = self.mlp(self.mlp_norm(self.attention(normed, batch), residual))
        if self.experts:
            update = self.sum_norm(self.experts(residual, batch.dp_max_tokens), update)
        if self.input_update:
            update = self.input_update(residual.add_(update), carried)
        residual.mul_(self.scalar)
        return update


def _scalar(parts: Parts, index: int) -> float:
    return parts.builder.tensor(f"{parts.layer(index)}.layer_scalar").item()


def build_layers(parts: Parts, shape: Gemma4Shape) -> tuple[list[Layer], Callable[[Tensor, Tensor], Tensor]]:
    """Build the decoder layers, and the final `add_norm`."""
    layers = [Layer(parts, shape, index) for index in parts.builder.layers]
    return layers, parts.add_norm(f"{parts.root}.norm", layers[-1].scalar)


class Gemma4(Gemma):
    """Gemma 4's text model, as a `Model`."""

    def __init__(self, config: Config, builder: Builder) -> None:
        shape = read_shape(config)
        super().__init__(parts := Parts(config, shape, builder))
        self.embedded_as = torch.arange(shape.frame.vocabulary, dtype=torch.int32, device=builder.context.device)
        """The row of the embedding tables that each token reads."""
        for token in shape.placeholders:
            self.embedded_as[token] = shape.padding
        self.inputs = PerLayerInputs(parts, shape.input_width) if shape.input_width else None
        self.layers, self.norm = build_layers(parts, shape)

    def embed(self, tokens: Tensor, batch: Batch) -> tuple[Tensor, Carried]:
        tokens = self.embedded_as.index_select(0, tokens)
        update = self.embedding(tokens).mul_(self.embedding_scale)
        if batch.replacements:
            update.index_copy_(0, batch.replacements.indices, batch.replacements.embeddings)
        return update, (*(self.inputs(tokens, update) if self.inputs else ()), torch.zeros_like(update))

    def finish(self, update: Tensor, carried: Carried) -> tuple[Tensor, Tensor]:
        return self.norm(update, carried[-1]), carried[-1]
