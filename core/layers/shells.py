from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from core.api import AttentionKernel, GQACache, LinearKernel, Phase, QKTransform
from core.layers.batch import Batch
from core.ops import Ops


@dataclass(frozen=True, slots=True)
class Linear:
    kernel: LinearKernel[Any]
    weights: Any
    """As the kernel prepared them."""

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernel.run(self.weights, x)


@dataclass(frozen=True, slots=True)
class AddNorm:
    """Adds a layer's update to the residual stream, in place, and returns the stream's RMS norm.

    Updates reach the stream nowhere else, so this is the one place for ranks to reduce partial sums.
    """

    ops: Ops
    weight: Tensor
    eps: float
    scale: float = 1.0
    """Multiplies the update."""

    def __call__(self, update: Tensor, residual: Tensor) -> Tensor:
        return self.ops.add_rms_norm(update, residual, self.weight, self.eps, self.scale)


@dataclass(frozen=True, slots=True)
class Attention:
    """Writes a step's keys and values once, then gives each phase's backend its share of the queries."""

    site: str
    transform: QKTransform
    kernels: Mapping[Phase, AttentionKernel[Any]]

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        cache: GQACache = batch.caches[self.site]
        queries = cache.write(qkv, batch.positions, batch.slots, self.transform)
        out = queries.new_empty(queries.shape)
        for span in batch.spans:
            self.kernels[span.phase].run(queries[span.tokens], cache, span.sequences, out[span.tokens])
        return out.flatten(1)
