"""The torch modules of Gemma 4's assistant."""

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from core.api.models import Batch, Builder, Config
from core.models.gemma.modules import Parts
from core.models.gemma4.assistant_description import read_assistant_shape, read_clusters
from core.models.gemma4.modules import Gemma4, build_layers


class Clusters:
    """Limits predictions to the tokens of the few clusters whose centroids score highest."""

    def __init__(self, builder: Builder, count: int, kept: int) -> None:
        self.centroids, self.kept = builder.tensor("masked_embedding.centroids.weight"), kept
        ordering = builder.tensor("masked_embedding.token_ordering")
        self.of_token = ordering.argsort() // (len(ordering) // count)

    def __call__(self, logits: Tensor, x: Tensor) -> Tensor:
        scores = linear(x, self.centroids)
        penalties = torch.full_like(scores, -torch.inf).scatter_(1, scores.topk(self.kept, sorted=False).indices, 0)
        return logits.add_(penalties.index_select(1, self.of_token))


class Assistant:
    """The assistant, as a `DraftNetwork`.

    Its hidden states are what its next step reads, in the target's width, followed by what its LM head reads.
    """

    def __init__(self, config: Config, builder: Builder, target: Gemma4) -> None:
        shape = read_assistant_shape(config)
        parts = Parts(config, shape, builder)
        # Each row runs at the last cached position, but its query is rotated as the token after that one.
        parts.cos_sin = {window: table.roll(-1, dims=0) for window, table in parts.cos_sin.items()}
        self.target, self.width = target, shape.frame.hidden
        self.head = builder.head("lm_head")
        self.clusters = Clusters(builder, *sizes) if (sizes := read_clusters(config)) else None
        self.narrow, self.widen = builder.linear("pre_projection"), builder.linear("post_projection")
        self.layers, self.norm = build_layers(parts, shape)

    def project(self, hidden_states: Tensor) -> Tensor:
        return pad(hidden_states, (0, self.width))

    def __call__(self, tokens: Tensor, hidden_states: Tensor, batch: Batch) -> Tensor:
        embedded = self.target.embedding(tokens).mul_(self.target.embedding_scale)
        update = self.narrow(torch.cat([embedded, hidden_states[:, : -self.width]], dim=1))
        residual = torch.zeros_like(update)
        for layer in self.layers:
            update = layer(update, [residual], batch, None)
        normed = self.norm(update, residual)
        return torch.cat([self.widen(normed), normed], dim=1)

    def logits(self, hidden_states: Tensor) -> Tensor:
        normed = hidden_states[:, -self.width :].contiguous()
        return self.clusters(self.head(normed), normed) if self.clusters else self.head(normed)

    def target_tokens(self, tokens: Tensor) -> Tensor:
        return tokens
