"""The torch modules of Gemma 3n ("nano").

It carries several residual streams (AltUp), `[tokens, streams, hidden]`, and its layers compute on the first.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm

from core.api.models import Batch, Builder, Capture, Config
from core.models.gemma.description import Embedder, read_embedders
from core.models.gemma.modules import FeedForward, Gemma, Parts, PerLayerInputs, PerLayerUpdate, SelfAttention
from core.models.gemma.shape import NanoShape, read_nano_shape, read_shape
from core.models.gemma.streams import Streams


class Layer:
    """One decoder layer of Gemma 3n: attention and an MLP, with AltUp, LAuReL and a per-layer input."""

    def __init__(self, parts: Parts, nano: NanoShape, index: int) -> None:
        builder, name = parts.builder, parts.layer(index)

        def weight(module: str) -> Tensor:
            return builder.tensor(f"{name}.{module}.weight")

        output_scale = builder.tensor(f"{name}.altup.correct_output_scale")
        self.streams = streams_class(builder.context.fused_ops)(
            router_norm=weight("altup.router_norm"),
            router=weight("altup.modality_router"),
            prediction=weight("altup.prediction_coefs"),
            correction=weight("altup.correction_coefs"),
            attention_norm=weight("input_layernorm"),
            laurel_norm=weight("laurel.post_laurel_norm"),
            mlp_norm=weight("pre_feedforward_layernorm"),
            output_scale=output_scale if nano.scales_output else torch.ones_like(output_scale),
            eps=parts.shape.norm_eps,
        )
        self.attention = SelfAttention(parts, index)
        self.laurel_down = builder.linear(f"{name}.laurel.linear_left")
        self.laurel_up = builder.linear(f"{name}.laurel.linear_right")
        self.mlp = FeedForward(parts, index, nano.cutoffs[index])
        self.input_update = PerLayerUpdate(parts, index)

    def __call__(self, streams: Tensor, inputs: Sequence[Tensor], batch: Batch, capture: Capture | None) -> Tensor:
        if capture:
            capture(streams[:, 0])
        streams, normed = self.streams.predict(streams)
        laurel = self.laurel_up(self.laurel_down(normed))
        x, normed = self.streams.merge(streams, normed, laurel, self.attention(normed, batch))
        corrected = self.streams.correct(streams, x, self.mlp(normed))
        streams[:, 1:].add_(self.input_update(corrected, inputs)[:, None])
        return streams


class TowerEmbedding:
    """Projects one modality's encoder outputs, and its own token ids, into the text model's embedding space."""

    def __init__(self, embedder: Embedder, builder: Builder) -> None:
        self.eps = embedder.norm_eps
        self.projection = builder.tensor(f"{embedder.name}.embedding_projection.weight")
        self.feature_norm = builder.tensor(f"{embedder.name}.soft_embedding_norm.weight")
        table = builder.tensor(f"{embedder.name}.embedding.weight")
        self.of_tokens = self._project(table, builder.tensor(f"{embedder.name}.hard_embedding_norm.weight"))

    def of_features(self, features: Tensor) -> Tensor:
        return self._project(features, self.feature_norm)

    def _project(self, x: Tensor, norm_weight: Tensor) -> Tensor:
        projected = linear(rms_norm(x, norm_weight.shape, norm_weight, self.eps), self.projection)
        return rms_norm(projected, projected.shape[1:], eps=self.eps)


class Gemma3n(Gemma):
    """Gemma 3n's text model, as a `Model`."""

    def __init__(self, config: Config, builder: Builder) -> None:
        super().__init__(parts := Parts(config, read_shape(config), builder))
        nano, root = read_nano_shape(config, parts.shape.frame.layers), parts.root
        self.tower_embeddings = towers = {each.kind: TowerEmbedding(each, builder) for each in read_embedders(config)}
        self.last_embeddings = torch.cat([each.of_tokens for each in towers.values()]) if towers else None
        """The embeddings of the vision and audio ids that end the vocabulary. The LM head still uses the text table."""
        self.inputs = PerLayerInputs(parts, nano.input_width)
        self.spread = [builder.linear(f"{root}.altup_projections.{n}") for n in range(nano.streams - 1)]
        self.layers = [Layer(parts, nano, index) for index in builder.layers]
        self.gather = [builder.linear(f"{root}.altup_unembed_projections.{n}") for n in range(nano.streams - 1)]
        self.norm = parts.norm(f"{root}.norm")

    def embed(self, tokens: Tensor, batch: Batch) -> tuple[Tensor, Sequence[Tensor]]:
        """Return the residual streams, and each layer's own input."""
        embedded = self._embed(tokens)
        if batch.replacements:
            embedded.index_copy_(0, batch.replacements.indices, batch.replacements.embeddings)
        streams = _match_first_rms([embedded, *(project(embedded) for project in self.spread)])
        return streams, self.inputs(tokens, embedded)

    def finish(self, streams: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        first, *others = streams.unbind(dim=1)
        gathered = [project(each.contiguous()) for project, each in zip(self.gather, others, strict=True)]
        joined = _match_first_rms([first, *gathered]).mean(dim=1)
        return self.norm(joined), joined

    def _embed(self, tokens: Tensor) -> Tensor:
        embedded = self.embedding(tokens).mul_(self.embedding_scale)
        if self.last_embeddings is None:
            return embedded
        rows = tokens - (self.embedding.vocabulary - len(self.last_embeddings))
        return torch.where((rows < 0)[:, None], embedded, self.last_embeddings.index_select(0, rows.clamp(min=0)))


def _match_first_rms(streams: Sequence[Tensor]) -> Tensor:
    """Stack the streams, scaling each to the root mean square of the first."""
    stacked = torch.stack(list(streams), dim=1)
    sizes = torch.linalg.vector_norm(stacked, dim=2, keepdim=True, dtype=torch.float32) * stacked.shape[2] ** -0.5
    stacked[:, 1:].mul_(sizes[:, :1] / sizes[:, 1:].clamp(min=1e-5**0.5))
    return stacked


def streams_class(fused: bool) -> type[Streams]:
    """Chooses between the plain and the Triton implementation. Triton is imported only if it is chosen."""
    if not fused:
        return Streams
    from core.models.gemma.fused_streams import FusedStreams

    return FusedStreams
