"""Reference linear kernels in plain PyTorch."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from core.api import CPU, UNQUANTIZED, BuildContext, LinearKernel, LinearNeed, Weights
from core.api.kernels.invariance import BLOCK_TOKENS, in_fixed_blocks


def make_kernel(need: LinearNeed, context: BuildContext) -> LinearKernel[Any]:
    packable = (need.device, need.dtype, need.weight_format) == (CPU, "float32", UNQUANTIZED)
    return (PackedLinear if packable and torch.backends.mkldnn.is_available() else PlainLinear)(need, context)


class PlainLinear(LinearKernel[Weights]):
    """Runs any weight format by dequantizing on every call, so the weights stay quantized in memory."""

    def prepare(self, weights: Weights) -> Weights:
        return weights

    def run(self, weights: Weights, x: Tensor) -> Tensor:
        multiply = partial(linear, weight=weights.dequantize(weights.tensors).to(x.dtype), bias=weights.bias)
        return in_fixed_blocks(multiply, x) if self.need.batch_invariant else multiply(x)


class PackedLinear(LinearKernel[tuple[Tensor, Tensor | None]]):
    """A float32 CPU kernel that packs its weights once with oneDNN.

    `torch.nn.functional.linear` repacks the matrix on every call, which takes most of a decode step on a CPU.
    """

    def prepare(self, weights: Weights) -> tuple[Tensor, Tensor | None]:
        tokens = BLOCK_TOKENS if self.need.batch_invariant else self.context.max_sequences
        return torch.ops.mkldnn._reorder_linear_weight(weights.tensors["weight"], tokens), weights.bias

    def run(self, weights: tuple[Tensor, Tensor | None], x: Tensor) -> Tensor:
        def multiply(tokens: Tensor) -> Tensor:
            out: Tensor = torch.ops.mkldnn._linear_pointwise(tokens, *weights, "none", [], "")
            return out

        return in_fixed_blocks(multiply, x) if self.need.batch_invariant else multiply(x)
