"""Running a few tokens for each request, past the length that the device knows for it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from core.api import AttentionBatch, Chunks, Phase, Requests, Role
from core.engine.runner.attention_planner import AttentionPlanner
from core.engine.runner.sequences import Caches, DeviceSequences
from core.layers.batch import Batch, DraftNetwork, Span


@dataclass(frozen=True, slots=True)
class Extender:
    role: Role
    caches: Caches
    state: DeviceSequences
    planner: AttentionPlanner | None
    """Only if some backend must know exact lengths. Then the host waits for them before every pass."""

    def batch(self, requests: Requests, count: int, offset: int, tree: Tensor | None) -> Batch:
        rows, state = requests.rows, self.state
        positions, slots, lengths = state.locate(requests, range(offset, offset + count))
        if tree is not None:  # A node's position follows from its depth, wherever it is cached.
            depths = tree.sum(dim=-1, dtype=torch.int32) - 1
            positions = (requests.lengths[:, None] + depths).flatten().clamp(max=state.last_position)
        phase: Phase = "decode" if count == 1 else "verify"
        if self.planner:
            self.planner.uniform(phase, rows.cpu().numpy(), lengths.cpu().numpy(), count, False, self.role)
        sequences = AttentionBatch(state.page_table, rows, lengths, state.counting[: len(rows) + 1] * count, tree)
        return state.batch(positions, slots, [Span(phase, slice(None), sequences)], self.caches)


class Draft:
    """The `DraftModel` that a worker gets: the network, joined to its caches."""

    def __init__(self, network: DraftNetwork, width: int, extender: Extender) -> None:
        self.width = width
        self._network = network
        self._extender = extender

    def project(self, features: Tensor) -> Tensor:
        return self._network.project(features.flatten(0, -2)).view(*features.shape[:-1], -1)

    def prefill(self, chunks: Chunks, features: Tensor) -> Tensor:
        spans = [Span("prefill", slice(None), chunks.sequences)]
        batch = Batch(chunks.positions, chunks.slots, spans, self._extender.caches[0], chunks.peer_tokens)
        return self._network(chunks.following, features, batch)

    def extend(
        self, requests: Requests, tokens: Tensor, features: Tensor, offset: int, tree: Tensor | None = None
    ) -> Tensor:
        batch = self._extender.batch(requests, tokens.shape[1], offset, tree)
        return self._network(tokens.flatten(), features.flatten(0, 1), batch).view(*tokens.shape, -1)

    def logits(self, features: Tensor) -> Tensor:
        return self._network.logits(features.flatten(0, -2)).view(*features.shape[:-1], -1)

    def target_tokens(self, tokens: Tensor) -> Tensor:
        return self._network.target_tokens(tokens).int()
