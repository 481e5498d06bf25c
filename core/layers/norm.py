"""RMS norm layers."""

from dataclasses import dataclass

from torch import Tensor

from core.layers.groups import Group
from core.ops import Ops


@dataclass(frozen=True, slots=True)
class Norm:
    """An RMS norm."""

    ops: Ops
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self.weight, self.eps)


@dataclass(frozen=True, slots=True)
class AddNorm:
    """Adds a layer's output to the residual stream, in place, and returns the stream's RMS norm.

    Outputs reach the stream nowhere else, so this is the one place where ranks all-reduce their partial sums.
    """

    ops: Ops
    weight: Tensor
    eps: float
    scale: float
    """The factor by which the layer's output is multiplied before it is added."""
    group: Group

    def __call__(self, update: Tensor, residual: Tensor) -> Tensor:
        return self.ops.add_rms_norm(self.group.all_reduce(update), residual, self.weight, self.eps, self.scale)


@dataclass(frozen=True, slots=True)
class QKNormAcrossHeads:
    """Normalizes the queries and the keys of a fused QKV projection in place, each over the heads of all ranks."""

    ops: Ops
    weight: Tensor
    """This rank's shard of the queries' weight, followed by its shard of the keys'."""
    q_width: int
    eps: float
    group: Group

    def __call__(self, qkv: Tensor) -> Tensor:
        self.ops.qk_rms_norm(qkv, self.weight, self.q_width, self.eps, self.group.size, self.group.all_reduce)
        return qkv
