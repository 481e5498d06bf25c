"""The all-to-all dispatcher on `torch.distributed`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from core.api import Dispatched, Dispatcher


@dataclass(frozen=True, slots=True)
class _Routes:
    """Where the rows of a dispatch with exact sizes went."""

    sent: list[int]
    received: list[int]
    tokens: Tensor
    """The token of each row that was sent."""
    ordinals: Tensor
    """Which of its token's destinations each of those rows went to: 0 for the first, 1 for the second, and so on."""
    count: int


class TorchDispatcher(Dispatcher[_Routes | None]):
    """Sends a token's hidden state, ids and weights as one row of bytes, so that a dispatch is one collective.

    With exact sizes, a token goes only to the ranks of its experts, and the host waits to learn the sizes. Fixed shapes
    must have room for all tokens to choose one rank, or tokens would be dropped. Every token then goes to every rank,
    since sorting them would save no bytes. Between nodes, an all-gather does that with one copy for each node instead
    of one for each rank.
    """

    def dispatch(
        self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor, *, fixed: bool
    ) -> Dispatched[_Routes | None]:
        parts = x, expert_ids, expert_weights
        rows = torch.cat([each.reshape(-1).view(torch.uint8).view(len(x), -1) for each in parts], dim=1)
        if routes := None if fixed else self._routes(expert_ids):
            rows = self.group.all_to_all(rows.index_select(0, routes.tokens), routes.sent, routes.received)
        elif self.need.nodes > 1:
            rows = self.group.all_gather(rows)
        else:
            rows = self.group.all_to_all(rows.repeat(self.group.size, 1))
        columns = rows.split([each[0].nbytes for each in parts], dim=1)
        x, expert_ids, expert_weights = (
            own.clone(memory_format=torch.contiguous_format).view(each.dtype)
            for own, each in zip(columns, parts, strict=True)
        )
        return Dispatched(x, expert_ids, expert_weights, routes)

    def combine(self, output: Tensor, dispatched: Dispatched[_Routes | None]) -> Tensor:
        need = self.need
        if routes := dispatched.handle:
            # `index_add_` would round after every term, and on a GPU in no fixed order.
            terms = output.new_zeros((min(need.top_k, need.ep_size), routes.count, need.hidden))
            terms[routes.ordinals, routes.tokens] = self.group.all_to_all(output, routes.received, routes.sent)
        elif need.nodes > 1:
            return self.group.reduce_scatter(output)
        else:
            terms = self.group.all_to_all(output).view(need.ep_size, -1, need.hidden)
        return terms.sum(dim=0)

    def _routes(self, expert_ids: Tensor) -> _Routes:
        """Find the ranks that each token goes to, and exchange the numbers of rows with them."""
        goes_to = expert_ids.new_zeros((self.need.ep_size, len(expert_ids)), dtype=torch.bool)
        goes_to.scatter_(0, expert_ids.T.long() // self.need.local_experts, True)
        counts = goes_to.sum(dim=1)
        sent, received = torch.stack([counts, self.group.all_to_all(counts)]).tolist()
        ranks, tokens = goes_to.nonzero(as_tuple=True)
        return _Routes(sent, received, tokens, goes_to.cumsum(dim=0)[ranks, tokens] - 1, len(expert_ids))
