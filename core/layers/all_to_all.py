"""The MoE layer under all-to-all expert parallelism, in which a token goes only to the ranks of its experts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from core.api import Dispatcher, MoEKernel
from core.layers.groups import Group

Route = Callable[[Tensor], tuple[Tensor, Tensor]]
"""Takes hidden states, and returns their top-k expert ids and weights."""


@dataclass(frozen=True, slots=True)
class _TokenShard:
    """The tokens that one rank dispatches, out of the `total` that its DP-attention group has."""

    start: int
    stop: int
    total: int
    padding: int
    fixed: bool

    def of(self, x: Tensor) -> Tensor:
        """Return the shard's rows of `x`, padded with zeros."""
        own = x[self.start : self.stop]
        return pad(own, (0, 0, 0, self.padding)) if self.padding else own.contiguous()

    def in_place_among_zeros(self, out: Tensor) -> Tensor:
        own, after = out[: self.stop - self.start], self.total - self.stop
        return pad(own, (0, 0, self.start, after)) if self.start or after else own


@dataclass(frozen=True, slots=True)
class AllToAllExperts:
    """The routed experts of one MoE layer, behind a dispatcher.

    The ranks of a DP-attention group hold the same tokens, so each dispatches a shard of them. It returns zeros for the
    others, which makes its result a partial sum like that of any other layer.
    """

    dispatcher: Dispatcher[Any]
    kernel: MoEKernel[Any]
    weights: Any
    attention: Group

    def by_router(self, route: Route, x: Tensor, dp_max_tokens: int) -> Tensor:
        """Take the place of `Experts`."""
        shard = self._shard(len(x), dp_max_tokens)
        own = shard.of(x)
        return self._run(shard, own, *route(own))

    def on_latents(self, route: Route, x: Tensor, latents: Tensor, dp_max_tokens: int) -> Tensor:
        """Take the place of `LatentExperts`."""
        shard = self._shard(len(x), dp_max_tokens)
        return self._run(shard, shard.of(latents), *route(shard.of(x)))

    def routed(self, x: Tensor, ids: Tensor, weights: Tensor, dp_max_tokens: int) -> Tensor:
        """Take the place of `RoutedExperts`."""
        shard = self._shard(len(x), dp_max_tokens)
        ids = shard.of(ids.int())
        if shard.padding:  # Kernels may count on a token's experts being distinct.
            ids[-shard.padding :] = torch.arange(ids.shape[1], dtype=ids.dtype, device=ids.device)
        return self._run(shard, shard.of(x), ids, shard.of(weights.float()))

    def _shard(self, tokens: int, dp_max_tokens: int) -> _TokenShard:
        """Choose this rank's tokens. All ranks know the largest group's count, so they agree on whether it is fixed."""
        largest = -(-max(tokens, dp_max_tokens) // self.attention.size)
        fixed = largest <= self.dispatcher.context.max_fixed_tokens
        size = largest if fixed else -(-tokens // self.attention.size)
        start, stop = (min(size * (self.attention.rank + end), tokens) for end in (0, 1))
        return _TokenShard(start, stop, tokens, size - (stop - start), fixed)

    def _run(self, shard: _TokenShard, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        dispatched = self.dispatcher.dispatch(x, ids, weights, fixed=shard.fixed)
        output = self.kernel.run_routed(self.weights, dispatched.x, dispatched.expert_ids, dispatched.expert_weights)
        return shard.in_place_among_zeros(self.dispatcher.combine(output, dispatched))
