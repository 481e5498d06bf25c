"""RMS norm layers."""

from dataclasses import dataclass

from torch import Tensor

from core.layers.groups import Group
from core.ops import Ops


@dataclass(frozen=True, slots=True)
class Norm:
    ops: Ops
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self.weight, self.eps)


@dataclass(frozen=True, slots=True)
class AddNorm:
    """Adds a layer's update to the residual stream, in place, and returns the stream's RMS norm.

    Updates reach the stream nowhere else, so this is the one place for ranks to reduce partial sums.
    """

    ops: Ops
    weight: Tensor
    eps: float
    scale: float
    """Multiplies the update."""
    group: Group

    def __call__(self, update: Tensor, residual: Tensor) -> Tensor:
        return self.ops.add_rms_norm(self.group.all_reduce(update), residual, self.weight, self.eps, self.scale)
