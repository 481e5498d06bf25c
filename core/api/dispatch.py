"""The interface of all-to-all dispatchers, which send each token to the ranks that hold its experts.

Every rank of the expert group takes its own tokens through an MoE layer like this, in step with the others:

    dispatched = dispatcher.dispatch(x, expert_ids, expert_weights, fixed=fixed)
    partial = kernel.run_routed(weights, dispatched.x, dispatched.expert_ids, dispatched.expert_weights)
    out = dispatcher.combine(partial, dispatched)
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

from core.api.context import BuildContext
from core.api.needs import DispatchNeed

if TYPE_CHECKING:
    from torch import Tensor

Handle = TypeVar("Handle")


@dataclass(frozen=True, slots=True)
class Dispatched(Generic[Handle]):
    """The tokens that a rank received, as contiguous arguments for `MoEKernel.run_routed`.

    A token takes one row, however many of its experts the rank holds. There may be no rows, or rows of padding, but at
    most the number of ranks times the most tokens that any rank sent.
    """

    x: Tensor
    """The hidden states, `[rows, hidden]`."""
    expert_ids: Tensor
    """Int32 `[rows, top_k]`: valid global ids, distinct within a row. The kernel skips those of other ranks."""
    expert_weights: Tensor
    """Float32 `[rows, top_k]`. The kernel applies them, so `combine` only adds."""
    handle: Handle
    """Whatever `combine` needs to send the rows back. Core does not read it."""


class Dispatcher(ABC, Generic[Handle]):
    """The collectives that a `DispatchBackend` implements. One instance serves every MoE layer that has the same need.

    All ranks make their instances at the same time, so the constructor may communicate.
    """

    def __init__(self, need: DispatchNeed, context: BuildContext) -> None:
        if context.expert_group is None:
            raise ValueError("a dispatcher's context must have an expert_group")
        self.need = need
        """The shapes and the number of ranks that this dispatcher was built for."""
        self.context = context
        """The device, the dtype, and the most tokens that one rank sends: `max_tokens` and `max_fixed_tokens`."""
        self.group = context.expert_group
        """The ranks. Rank `r` holds `need.local_experts` consecutive experts, from `r * need.local_experts` on."""

    @abstractmethod
    def dispatch(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor, *, fixed: bool) -> Dispatched[Handle]:
        """Send this rank's tokens, of which there is at least one, and return those that it receives.

        The tensors are as for `MoEKernel.run_routed`. `fixed` is the same on all ranks, and is set only if the offer
        supports graphs. All ranks then have equally many tokens, the result's shapes must follow from that number
        alone, and nothing may wait for the device.
        """

    @abstractmethod
    def combine(self, output: Tensor, dispatched: Dispatched[Handle]) -> Tensor:
        """Send each row of the experts' `output` back, and return the sum for each of this rank's tokens.

        The result is contiguous `[tokens, hidden]`, and the model may overwrite it.
        """

    def global_ids(self, local_ids: Tensor) -> Tensor:
        """Convert ids that count this rank's experts, with -1 for any other choice, to `Dispatched.expert_ids`.

        DeepEP returns such ids, but not every MoE kernel accepts -1. Each becomes a different expert of a later rank.
        """
        absent, local = local_ids < 0, self.need.local_experts
        relative = local_ids.where(~absent, absent.cumsum(dim=1) + (local - 1))
        return ((relative + self.group.rank * local) % self.need.experts).int()
