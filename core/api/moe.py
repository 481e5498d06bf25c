"""The interface of kernels for mixture-of-experts (MoE) layers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic

from core.api.context import BuildContext
from core.api.linear import Prepared, Weights
from core.api.needs import MoENeed

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, slots=True)
class ExpertWeights:
    """The weights of this rank's experts in one MoE layer. Each matrix tensor has a leading expert dimension."""

    gate_up: Weights
    """The fused gate and up projections (`w13`). The gate's output features come first.

    If the need is not `gated`, these are the up projections alone.
    """
    down: Weights
    """The down projections (`w2`)."""
    first_expert: int
    """The global id of this rank's first expert."""
    routing_bias: Tensor | None
    """The router's score correction bias, float32, over the experts of all ranks. None if the model has none.

    The bias affects which experts are selected, but not their top-k weights.
    """


class MoEKernel(ABC, Generic[Prepared]):
    """The kernel that a `MoEBackend` implements. One instance serves every MoE layer that has the same need."""

    def __init__(self, need: MoENeed, context: BuildContext) -> None:
        self.need = need
        """The expert shapes, routing method and weight format that this kernel was built for."""
        self.context = context
        """The device, dtype and batch limits that this kernel was built for."""

    @abstractmethod
    def prepare(self, weights: ExpertWeights) -> Prepared:
        """Pad or repack one layer's experts for `run`. Core calls this once per layer, and keeps only the result."""

    @abstractmethod
    def run(self, weights: Prepared, x: Tensor, router_logits: Tensor) -> Tensor:
        """Route the tokens, run this rank's experts, and return the weighted sum of their outputs, `[tokens, hidden]`.

        `x` is `[tokens, hidden]`, and `router_logits` is float32 `[tokens, experts]`. A kernel without fused routing
        can call `BuildContext.route`.
        """

    def run_routed(self, weights: Prepared, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        """Like `run`, for tokens that are already routed. Implement it if an offer accepts `routed=True`.

        `expert_ids` is int32 `[tokens, top_k]`, and counts the experts of all ranks. `expert_weights` is float32 of the
        same shape, and final: the kernel neither normalizes nor scales it.
        """
        raise NotImplementedError(f"{type(self).__name__} is offered for routed=True, but has no run_routed")

    def warm_up(self, weights: Prepared, token_counts: Sequence[int]) -> None:
        """Do one-time work, such as autotuning, for steps with these token counts. The default does nothing.

        Core calls this just as it calls `LinearKernel.warm_up`.
        """
