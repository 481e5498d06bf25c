"""The interface of kernels for linear layers."""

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
"""A kernel's own representation of one layer's weights, which `prepare` returns and `run` receives."""


@dataclass(frozen=True, slots=True)
class Weights:
    """One weight matrix in its weight format. It is on the device, already fused (as for QKV) and sharded."""

    tensors: Mapping[str, Tensor]
    """The format's tensors, keyed by `TensorSpec.suffix`, such as `weight` and `weight_scale`."""
    bias: Tensor | None
    """The layer's bias, or None if it has none. For stacked experts it is `[experts, out_features]`."""
    dequantize: Callable[[Mapping[str, Tensor]], Tensor]
    """The format's dequantization function. `dequantize(tensors)` is the `[out_features, in_features]` matrix."""


class LinearKernel(ABC, Generic[Prepared]):
    """The kernel that a `QuantBackend` implements. One instance serves every linear layer that has the same need."""

    def __init__(self, need: LinearNeed, context: BuildContext) -> None:
        self.need = need
        """The shape and weight format that this kernel was built for."""
        self.context = context
        """The device, dtype and batch limits that this kernel was built for."""

    @abstractmethod
    def prepare(self, weights: Weights) -> Prepared:
        """Pad or repack one layer's weights for `run`. Core calls this once per layer, and keeps only the result."""

    @abstractmethod
    def run(self, weights: Prepared, x: Tensor) -> Tensor:
        """Apply the layer, including its bias, to `x`, which is `[tokens, in_features]`.

        Returns a new, contiguous `[tokens, out_features]` tensor.
        """

    def warm_up(self, weights: Prepared, token_counts: Sequence[int]) -> None:
        """Do one-time work, such as autotuning, for steps with these token counts. The default does nothing.

        On a GPU, core calls this once at start-up with random weights, before it probes the kernel and captures CUDA
        graphs. A kernel that overrides it is probed in full at every start, because it may choose different variants
        each time.
        """
