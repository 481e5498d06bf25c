"""The torch modules of Qwen3-VL's text model: Qwen3's layers, the first few of them followed by DeepStack."""

from dataclasses import dataclass

from torch import Tensor

from core.api.models import (
    Batch,
    Builder,
    Capture,
    Config,
    DecoderLayer,
    GroupedAttention,
    Layer,
    PreNormModel,
    feed_forward,
)
from core.models.qwen3_vl.description import ROOT, read_shape
from core.models.qwen3_vl.tower import read_deepstack


@dataclass(frozen=True, slots=True)
class DeepStackLayer:
    """A decoder layer after which the features of an inner vision block are added to the images' tokens."""

    layer: DecoderLayer
    features: slice
    """Where those features lie in the encoder's output."""

    def __call__(self, update: Tensor, residual: Tensor, batch: Batch, capture: Capture | None) -> Tensor:
        update = self.layer(update, residual, batch, capture)
        if images := batch.replacements:
            residual.index_add_(0, images.indices, images.embeddings[:, self.features])
        return update


def build(config: Config, builder: Builder) -> PreNormModel:
    shape, stacked = read_shape(config), len(read_deepstack(config))
    cos_sin, eps, hidden = builder.cos_sin(shape.rope), shape.norm_eps, shape.frame.hidden

    def layer(index: int) -> Layer:
        name = f"{ROOT}.layers.{index}"
        attention = GroupedAttention(f"{name}.self_attn", builder, cos_sin, eps)
        mlp = feed_forward(f"{name}.mlp", builder)
        plain = DecoderLayer(
            builder.add_norm(f"{name}.input_layernorm", eps, feeds=attention),
            attention,
            builder.add_norm(f"{name}.post_attention_layernorm", eps, feeds=mlp),
            mlp,
        )
        return DeepStackLayer(plain, slice((index + 1) * hidden, (index + 2) * hidden)) if index < stacked else plain

    return PreNormModel(
        builder.head("lm_head"),
        builder.embedding(f"{ROOT}.embed_tokens.weight"),
        [layer(index) for index in builder.layers],
        builder.add_norm(f"{ROOT}.norm", eps),
    )
