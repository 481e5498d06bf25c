"""The MoE layer, which holds its router, its backend's kernel and this rank's experts."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from core.api import (
    MoEKernel,
)
from core.layers.groups import Group
from core.ops import Ops

_NEGLIGIBLE_WEIGHT = 1e-30


@dataclass(frozen=True, slots=True)
class Experts:
    """The routed experts of one MoE layer. With DP attention, they run the tokens of all DP-attention groups."""

    ops: Ops
    router: Tensor
    kernel: MoEKernel[Any]
    weights: Any
    dp_group: Group

    def __call__(self, x: Tensor, dp_max_tokens: int) -> Tensor:
        """Return this rank's partial output, which still has to be all-reduced over its DP-attention group."""
        if missing := max(dp_max_tokens - x.shape[0], 0):
            return self(pad(x, (0, 0, 0, missing)), 0)[:-missing]
        pooled = self.dp_group.all_gather(x)
        logits = self.ops.router_logits(pooled, self.router)
        return self.dp_group.reduce_scatter(self.kernel.run(self.weights, pooled, logits))


@dataclass(frozen=True, slots=True)
class LatentExperts:
    """Routed experts that work on a narrower projection of the hidden states than the router sees."""

    ops: Ops
    router: Tensor
    kernel: MoEKernel[Any]
    weights: Any
    dp_group: Group

    def __call__(self, x: Tensor, latents: Tensor, dp_max_tokens: int) -> Tensor:
        """Route by `x`, and return this rank's partial output for `latents`."""
        if missing := max(dp_max_tokens - x.shape[0], 0):
            return self(pad(x, (0, 0, 0, missing)), pad(latents, (0, 0, 0, missing)), 0)[:-missing]
        logits = self.dp_group.all_gather(self.ops.router_logits(x, self.router))
        return self.dp_group.reduce_scatter(self.kernel.run(self.weights, self.dp_group.all_gather(latents), logits))


@dataclass(frozen=True, slots=True)
class RoutedExperts:
    """Experts whose routing the model computes. Kernels take logits, so it makes up logits that select the same."""

    kernel: MoEKernel[Any]
    weights: Any
    dp_group: Group

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, dp_max_tokens: int) -> Tensor:
        """Return this rank's partial output for each token's experts `ids`, with their non-negative `weights`."""
        if missing := max(dp_max_tokens - x.shape[0], 0):
            x, ids, weights = (pad(each, (0, 0, 0, missing)) for each in (x, ids, weights))
            return self(x, ids, weights, 0)[:-missing]
        # The renormalized softmax of the weights' logarithms is the weights over their sum.
        weights = weights.float()
        by_expert = weights.new_zeros((len(x), self.kernel.need.experts)).scatter_add_(1, ids.long(), weights)
        logits = self.dp_group.all_gather(by_expert.clamp_min_(_NEGLIGIBLE_WEIGHT).log_())
        out = self.dp_group.reduce_scatter(self.kernel.run(self.weights, self.dp_group.all_gather(x), logits))
        return out.mul_(weights.sum(1, keepdim=True))
