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
