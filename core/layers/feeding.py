"""Norms and activations that hand a linear layer its input already quantized, in the steps whose kernel takes that."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from core.api import InputFormat, QuantizedInput
from core.layers.linear import Linear
from core.layers.norm import AddNorm
from core.ops import Ops
from core.plan import Binding


class InputFormats:
    """The input format that a linear site's kernels take, as a function of a step's token count."""

    def __init__(self, kernels: Mapping[Binding, Any]) -> None:
        self._ranges = sorted(kernels.items(), key=lambda pair: pair[0].tokens)
        self._ends = [binding.tokens[1] for binding, _ in self._ranges]

    def __call__(self, tokens: int) -> InputFormat:
        binding, kernel = self._ranges[bisect_left(self._ends, tokens)]
        return binding.takes if tokens and binding.takes != "plain" and kernel.takes_quantized(tokens) else "plain"


@dataclass(frozen=True, slots=True)
class FedLinear(Linear):
    """A linear layer that may be given a quantized input. A layer that reads its input itself must not be one."""

    takes: InputFormats

    def __call__(self, x: Tensor | QuantizedInput) -> Tensor:
        if isinstance(x, QuantizedInput):
            return self.kernel.run_quantized(self.weights, x)
        return self.kernel.run(self.weights, x)


@dataclass(frozen=True, slots=True)
class FeedingAddNorm:
    """An `AddNorm` whose result only a `FedLinear` reads."""

    plain: AddNorm
    takes: InputFormats

    def __call__(self, update: Tensor, residual: Tensor) -> Tensor | QuantizedInput:
        norm = self.plain
        if (layout := self.takes(update.shape[0])) == "plain":
            return norm(update, residual)
        update = norm.group.all_reduce(update)
        return norm.ops.quantized_add_rms_norm(update, residual, norm.weight, norm.eps, norm.scale, layout)


def activated(ops: Ops, linear: Linear, activation: str, limit: float) -> Callable[[Tensor], Tensor]:
    """Return the function that applies a gated activation to the gate and up projections, and then `linear`."""

    def run(gate_up: Tensor) -> Tensor:
        if isinstance(linear, FedLinear) and (layout := linear.takes(gate_up.shape[0])) != "plain":
            return linear(ops.quantized_swiglu(gate_up, activation, limit, layout))
        if activation == "silu" and not limit:
            return linear(ops.silu_and_mul(gate_up))
        return linear(ops.clamped_swiglu(gate_up, activation, limit))

    return run
