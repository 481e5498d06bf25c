from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

from core.api.context import BuildContext
from core.api.needs import LinearNeed

if TYPE_CHECKING:
    from torch import Tensor

Prepared = TypeVar("Prepared")


@dataclass(frozen=True, slots=True)
class Weights:
    """A matrix as its format stores it: on the device, already joined and sharded."""

    tensors: Mapping[str, Tensor]
    """By the suffixes of the format's schema."""
    bias: Tensor | None
    dequantize: Callable[[Mapping[str, Tensor]], Tensor]
    """The format's own; `dequantize(tensors)` is the `[rows, columns]` matrix."""


class LinearKernel(ABC, Generic[Prepared]):
    """One instance serves every linear layer with the same need."""

    def __init__(self, need: LinearNeed, context: BuildContext) -> None:
        self.need = need
        self.context = context

    @abstractmethod
    def prepare(self, weights: Weights) -> Prepared:
        """Pad or repack one layer's weights, once. Only the result is kept."""

    @abstractmethod
    def run(self, weights: Prepared, x: Tensor) -> Tensor:
        """Map `[tokens, columns]` to a new, contiguous `[tokens, rows]`, the bias included."""

    def warm_up(self, weights: Prepared, token_counts: Sequence[int]) -> None:
        """Do one-time work, such as autotuning, for steps of these sizes. By default there is none.

        Core calls this once at start-up on a GPU, with random weights, before it probes the kernel and captures graphs.
        A kernel that overrides it is probed in full at every start, because it may choose other variants each time.
        """
