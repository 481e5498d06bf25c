from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from core.api import (
    AttentionKernel,
    GQACache,
    LatentTransform,
    LinearKernel,
    MLACache,
    MLAKernel,
    MoEKernel,
    Phase,
    QKTransform,
)
from core.layers.batch import Batch, Span
from core.layers.groups import Group
from core.ops import Ops


@dataclass(frozen=True, slots=True)
class Linear:
    kernel: LinearKernel[Any]
    weights: Any
    """As the kernel prepared them."""

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernel.run(self.weights, x)


@dataclass(frozen=True, slots=True)
class Experts:
    ops: Ops
    router: Tensor
    kernel: MoEKernel[Any]
    weights: Any
    peers: Group

    def __call__(self, x: Tensor, peer_tokens: int) -> Tensor:
        """This rank's part of the sum over its attention group."""
        if missing := max(peer_tokens - x.shape[0], 0):
            return self(pad(x, (0, 0, 0, missing)), 0)[:-missing]
        pooled = self.peers.all_gather(x)
        logits = self.ops.router_logits(pooled, self.router)
        return self.peers.reduce_scatter(self.kernel.run(self.weights, pooled, logits))


@dataclass(frozen=True, slots=True)
class Norm:
    ops: Ops
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self.weight, self.eps)


@dataclass(frozen=True, slots=True)
class AddNorm:
    """Adds a layer's update to the residual stream, in place, and returns the stream's RMS norm.

    Updates reach the stream nowhere else, so this is the one place for ranks to reduce partial sums.
    """

    ops: Ops
    weight: Tensor
    eps: float
    scale: float
    """Multiplies the update."""
    group: Group

    def __call__(self, update: Tensor, residual: Tensor) -> Tensor:
        return self.ops.add_rms_norm(self.group.all_reduce(update), residual, self.weight, self.eps, self.scale)


@dataclass(frozen=True, slots=True)
class Attention:
    """Writes a step's keys and values once, then gives each phase's backend its share of the queries."""

    site: str
    """Whose cache it reads."""
    writes: bool
    transform: QKTransform
    kernels: Mapping[Phase | None, AttentionKernel[Any]]

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        batch = batch.holding(self.site)
        cache: GQACache = batch.caches[self.site]
        if self.writes:
            queries = cache.write(qkv, batch.positions, batch.slots, self.transform)
        else:
            queries = cache.transform_queries(qkv, batch.positions, self.transform)

        def attend(span: Span, out: Tensor, queries: Tensor) -> None:
            self.kernels[span.phase].run(queries, cache, span.sequences, out)

        return batch.attend(attend, queries.shape[1:], queries)


@dataclass(frozen=True, slots=True)
class LatentAttention:
    """The same for MLA. Backends get the queries unabsorbed, with the matrices, and absorb or expand."""

    site: str
    transform: LatentTransform
    w_k: Tensor
    w_v: Tensor
    kernels: Mapping[Phase | None, MLAKernel[Any]]

    def __call__(self, queries: Tensor, latents: Tensor, batch: Batch) -> Tensor:
        cache: MLACache = batch.caches[self.site]
        cache.write(queries, latents, batch.positions, batch.slots, self.transform)

        def attend(span: Span, out: Tensor, queries: Tensor) -> None:
            self.kernels[span.phase].run(queries, cache, self.w_k, self.w_v, span.sequences, out)

        return batch.attend(attend, self.w_v.shape[:2], queries)
