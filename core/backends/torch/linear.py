"""Reference linear kernels in plain PyTorch."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from core.api import CPU, UNQUANTIZED, BuildContext, LinearKernel, LinearNeed, Weights


def make_kernel(need: LinearNeed, context: BuildContext) -> LinearKernel[Any]:
    packable = (need.device, need.dtype, need.weight_format) == (CPU, "float32", UNQUANTIZED)
    return (PackedLinear if packable and torch.backends.mkldnn.is_available() else PlainLinear)(need, context)


class PlainLinear(LinearKernel[Weights]):
    """Runs any weight format by dequantizing on every call, so the weights stay quantized in memory."""

    def prepare(self, weights: Weights) -> Weights:
        return weights

    def run(self, weights: Weights, x: Tensor) -> Tensor:
        return linear(x, weights.dequantize(weights.tensors).to(x.dtype), weights.bias)


class PackedLinear(LinearKernel[tuple[Tensor, Tensor | None]]):
    """A float32 CPU kernel that packs its weights once with oneDNN.

    `torch.nn.functional.linear` repacks the matrix on every call, which takes most of a decode step on a CPU.
    """

    def prepare(self, weights: Weights) -> tuple[Tensor, Tensor | None]:
        packed = torch.ops.mkldnn._reorder_linear_weight(weights.tensors["weight"], self.context.max_sequences)
        return packed, weights.bias

    def run(self, weights: tuple[Tensor, Tensor | None], x: Tensor) -> Tensor:
        out: Tensor = torch.ops.mkldnn._linear_pointwise(x, *weights, "none", [], "")
        return out
