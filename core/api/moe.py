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
    """This rank's experts, stacked along a new first axis."""

    gate_up: Weights
    """The gate's rows, then the up projection's."""
    down: Weights
    first_expert: int
    """The global number of the first one."""
    routing_bias: Tensor | None
    """Float32, over all experts; it sways the choice of experts but not their weights."""


class MoEKernel(ABC, Generic[Prepared]):
    """One instance serves every MoE layer with the same need."""

    def __init__(self, need: MoENeed, context: BuildContext) -> None:
        self.need = need
        self.context = context

    @abstractmethod
    def prepare(self, weights: ExpertWeights) -> Prepared:
        """Pad or repack one layer's experts, once. Only the result is kept."""

    @abstractmethod
    def run(self, weights: Prepared, x: Tensor, router_logits: Tensor) -> Tensor:
        """Route `[tokens, hidden]` by float32 logits, and return the weighted sum over this rank's experts."""

    def warm_up(self, weights: Prepared, token_counts: Sequence[int]) -> None:
        """Do one-time work, such as autotuning, for steps of these sizes. See `LinearKernel.warm_up`."""
