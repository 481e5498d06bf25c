"""The small operations that belong to no backend, each in plain torch and as a Triton kernel."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from core.ops import eager
from core.ops.sampling_tables import SamplingTables


@dataclass(frozen=True, slots=True)
class Ops:
    """`core.ops.eager` says what each one does."""

    add_rms_norm: Callable[[Tensor, Tensor, Tensor, float], Tensor]
    silu_and_mul: Callable[[Tensor], Tensor]
    sample: Callable[[Tensor, Tensor, Tensor, SamplingTables], Tensor]


def load_ops(fused: bool) -> Ops:
    if not fused:
        return Ops(eager.add_rms_norm, eager.silu_and_mul, eager.sample)
    from core.ops.fused import elementwise, sampling

    return Ops(elementwise.add_rms_norm, elementwise.silu_and_mul, sampling.sample)
