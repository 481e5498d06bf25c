"""DeepSeek-V4's own small operations, each in plain torch and as Triton kernels: hyper-connections and routing."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from core_deepseek_v4.ops import eager
from core_deepseek_v4.ops.eager import Mixer

__all__ = ["Mixer", "Ops", "load_ops"]


@dataclass(frozen=True, slots=True)
class Ops:
    """One implementation of each operation. The functions of the same names in `eager` define them."""

    merge: Callable[[Tensor, Tensor, Tensor | None], None]
    connect: Callable[[Tensor | None, Tensor, Tensor | None, Tensor | None, Mixer], Tensor]
    route: Callable[[Tensor, Tensor | None, Tensor | None, Tensor, int, float], tuple[Tensor, Tensor]]


def load_ops(fused: bool) -> Ops:
    """Return the Triton implementations if `fused`, or else the plain torch ones. Only the former import Triton."""
    if not fused:
        return Ops(eager.merge, eager.connect, eager.route)
    from core_deepseek_v4.ops import fused_routing, fused_streams

    return Ops(fused_streams.merge, fused_streams.connect, fused_routing.route)
