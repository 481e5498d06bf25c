"""The small operations that belong to no backend, each in plain torch and as a Triton kernel."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from torch import Tensor

from core.api import InputFormat, MoENeed, QuantizedInput
from core.api.kernels.invariance import token_by_token
from core.ops import eager
from core.ops.sampling_tables import SamplingTables


class RouterLogits(Protocol):
    """The signature of `router_logits`, whose bias is optional."""

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None, /) -> Tensor: ...


@dataclass(frozen=True, slots=True)
class Ops:
    """One implementation of each small operation. The functions of the same names in `core.ops.eager` define them."""

    rms_norm: Callable[[Tensor, Tensor, float], Tensor]
    add_rms_norm: Callable[[Tensor, Tensor, Tensor, float, float], Tensor]
    qk_rms_norm: Callable[[Tensor, Tensor, int, float, int, Callable[[Tensor], Tensor]], None]
    silu_and_mul: Callable[[Tensor], Tensor]
    gelu_and_mul: Callable[[Tensor, Tensor | None], Tensor]
    clamped_swiglu: Callable[[Tensor, str, float], Tensor]
    relu_squared: Callable[[Tensor], Tensor]
    sigmoid_and_mul: Callable[[Tensor, Tensor], Tensor]
    add_gated: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    router_logits: RouterLogits
    route: Callable[[MoENeed, Tensor, Tensor | None], tuple[Tensor, Tensor]]
    sample: Callable[[Tensor, Tensor, Tensor, SamplingTables], Tensor]
    locate: Callable[[Tensor, int, Tensor, Tensor, range, int, Tensor | None], tuple[Tensor, Tensor, Tensor]]
    advance: Callable[[Tensor, Tensor, Tensor, Tensor], None]
    quantized_add_rms_norm: Callable[[Tensor, Tensor, Tensor, float, float, InputFormat], QuantizedInput]
    quantized_swiglu: Callable[[Tensor, str, float, InputFormat], QuantizedInput]


def load_ops(fused: bool, batch_invariant: bool = False) -> Ops:
    """Return the Triton implementations if `fused`, or else the plain torch ones. Only the former import Triton.

    With `batch_invariant`, each gives a token the same bits in any batch. Most Triton kernels always do, as each of
    their programs takes one token.
    """
    if not fused:
        ops = Ops(
            eager.rms_norm,
            eager.add_rms_norm,
            eager.qk_rms_norm,
            eager.silu_and_mul,
            eager.gelu_and_mul,
            eager.clamped_swiglu,
            eager.relu_squared,
            eager.sigmoid_and_mul,
            eager.add_gated,
            eager.router_logits,
            eager.route,
            eager.sample,
            eager.locate,
            eager.advance,
            eager.quantized_add_rms_norm,
            eager.quantized_swiglu,
        )
        return _token_by_token(ops) if batch_invariant else ops
    from core.ops.fused import elementwise, progress, quantized, routing, sampling

    return Ops(
        elementwise.rms_norm,
        elementwise.add_rms_norm,
        elementwise.qk_rms_norm,
        elementwise.silu_and_mul,
        elementwise.gelu_and_mul,
        elementwise.clamped_swiglu,
        elementwise.relu_squared,
        elementwise.sigmoid_and_mul,
        elementwise.add_gated,
        routing.tiled_router_logits if batch_invariant else routing.router_logits,
        routing.route,
        sampling.sample,
        progress.locate,
        progress.advance,
        quantized.quantized_add_rms_norm,
        quantized.quantized_swiglu,
    )


def _token_by_token(ops: Ops) -> Ops:
    """Have the plain torch operations take one token at a time. The others already do, or are exact."""
    return replace(
        ops,
        rms_norm=token_by_token(ops.rms_norm, 0),
        add_rms_norm=token_by_token(ops.add_rms_norm, 0, 1),
        qk_rms_norm=token_by_token(ops.qk_rms_norm, 0),
        silu_and_mul=token_by_token(ops.silu_and_mul, 0),
        gelu_and_mul=token_by_token(ops.gelu_and_mul, 0, 1),
        clamped_swiglu=token_by_token(ops.clamped_swiglu, 0),
        sigmoid_and_mul=token_by_token(ops.sigmoid_and_mul, 0, 1),
        add_gated=token_by_token(ops.add_gated, 0, 1, 2),
        router_logits=token_by_token(ops.router_logits, 0),
        route=token_by_token(ops.route, 1),
    )
