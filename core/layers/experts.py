"""The MoE layer, which holds its router, its backend's kernel and this rank's experts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from core.api import (
    MoEKernel,
)
from core.layers.groups import Group


@dataclass(frozen=True, slots=True)
class Experts:
    """The routed experts of one MoE layer. With DP attention, they run the tokens of all DP-attention groups."""

    router: Callable[[Tensor], Tensor]
    kernel: MoEKernel[Any]
    weights: Any
    dp_group: Group

    def __call__(self, x: Tensor, dp_max_tokens: int) -> Tensor:
        """Return this rank's partial output, which still has to be all-reduced over its DP-attention group."""
        if missing := max(dp_max_tokens - x.shape[0], 0):
            return self(pad(x, (0, 0, 0, missing)), 0)[:-missing]
        pooled = self.dp_group.all_gather(x)
        logits = self.router(pooled)
        return self.dp_group.reduce_scatter(self.kernel.run(self.weights, pooled, logits))


@dataclass(frozen=True, slots=True)
class LatentExperts:
    """Routed experts that work on a narrower projection of the hidden states than the router sees."""

    router: Callable[[Tensor], Tensor]
    kernel: MoEKernel[Any]
    weights: Any
    dp_group: Group

    def __call__(self, x: Tensor, latents: Tensor, dp_max_tokens: int) -> Tensor:
        """Route by `x`, and return this rank's partial output for `latents`."""
        if missing := max(dp_max_tokens - x.shape[0], 0):
            return self(pad(x, (0, 0, 0, missing)), pad(latents, (0, 0, 0, missing)), 0)[:-missing]
        logits = self.dp_group.all_gather(self.router(x))
        return self.dp_group.reduce_scatter(self.kernel.run(self.weights, self.dp_group.all_gather(latents), logits))


@dataclass(frozen=True, slots=True)
class RoutedExperts:
    """Experts whose routing the model computes."""

    kernel: MoEKernel[Any]
    weights: Any
    dp_group: Group

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, dp_max_tokens: int) -> Tensor:
        """Return this rank's partial output for each token's experts `ids`, with their `weights`."""
        if missing := max(dp_max_tokens - x.shape[0], 0):
            # Kernels may count on a token's experts being distinct, so padding cannot name expert 0 throughout.
            distinct = torch.arange(ids.shape[1], dtype=ids.dtype, device=ids.device).expand(missing, -1)
            x, weights = (pad(each, (0, 0, 0, missing)) for each in (x, weights))
            return self(x, torch.cat([ids, distinct]), weights, 0)[:-missing]
        pooled = map(self.dp_group.all_gather, (x, ids.int(), weights.float()))
        return self.dp_group.reduce_scatter(self.kernel.run_routed(self.weights, *pooled))
