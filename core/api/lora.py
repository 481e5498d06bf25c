"""The interface of kernels that add LoRA adapters' updates to a linear layer's output.

For a token `t` that uses slot `s`, and for each part `p` of the layer with its output features `own`:

    out[t, own] += (a[s, p] @ x[t]) @ b[s, :, own]

The kernel never sees the base weights, so it serves every weight format.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

from core.api.context import BuildContext
from core.api.needs import LoRANeed

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, slots=True)
class LoRAWeights:
    """One linear layer's adapter slots, as contiguous tensors on the device.

    Core overwrites a slot between two steps to swap an adapter in, so a kernel must keep no copy of these.
    """

    a: Tensor
    """The down projections, `[slots, parts, rank, columns]`, in the activations' dtype."""
    b: Tensor
    """The up projections of all parts side by side, `[slots, rank, rows]`, already multiplied by `alpha / r`."""
    ranks: Tensor
    """Each adapter's own rank, int32 `[slots, parts]`. Past it, `a` and `b` hold zeros, which a kernel may skip."""


@dataclass(frozen=True, slots=True)
class LoRABatch:
    """A step's tokens, grouped by slot. Tokens of the base model, and padding, are in no group.

    Both tensors are int32 and on the device. They keep their addresses, and are complete before the step's first kernel
    starts.
    """

    order: Tensor
    """The indices of slot 0's tokens, then those of slot 1's, and so on. Entries from `starts[-1]` on mean nothing."""
    starts: Tensor
    """Where each slot's tokens begin in `order`, and then where the last slot's end: `[slots + 1]`."""


class LoRAKernel(ABC):
    """The kernel that a `LoRABackend` implements. One instance serves every linear layer that has the same need."""

    def __init__(self, need: LoRANeed, context: BuildContext) -> None:
        self.need = need
        """The shapes that this kernel was built for."""
        self.context = context
        """The device, dtype and batch limits that this kernel was built for."""

    @abstractmethod
    def run(self, weights: LoRAWeights, x: Tensor, batch: LoRABatch, out: Tensor) -> None:
        """Add each token's update to `out` in place, and leave the tokens that are in no group as they are.

        `x` is `[tokens, columns]`. `out` is the base layer's contiguous output, `[tokens, rows]`.
        """
