"""FP8 linear kernels on sgl_kernel. Activations are quantized dynamically, so a static input scale is ignored."""

from dataclasses import dataclass

import sgl_kernel
import torch
from torch import Tensor
from torch.nn.functional import pad

from core.api import FP8_BLOCK, BuildContext, LinearKernel, LinearNeed, Weights

_BLOCK = 128
_E4M3 = torch.finfo(torch.float8_e4m3fn)


@dataclass(frozen=True, slots=True)
class Layer:
    """One linear layer's FP8 weights, as the GEMM takes them."""

    weight: Tensor
    """A transposed view of the stored matrix, `[in_features, out_features]`."""
    scales: Tensor
    bias: Tensor | None


def make_kernel(need: LinearNeed, context: BuildContext) -> LinearKernel[Layer]:
    return BlockScaled(need, context) if need.weight_format == FP8_BLOCK else RowScaled(need, context)


class BlockScaled(LinearKernel[Layer]):
    """The kernel for block-wise FP8 weights. It quantizes activations per token and group of 128 features."""

    def prepare(self, weights: Weights) -> Layer:
        weight = weights.tensors["weight"]
        if missing := -self.need.rows % _BLOCK:
            weight = pad(weight.view(torch.uint8), (0, 0, 0, missing)).view(weight.dtype)
        return Layer(weight.T, weights.tensors["weight_scale"].T, weights.bias)

    def run(self, weights: Layer, x: Tensor) -> Tensor:
        tokens, columns = x.shape
        if not tokens:
            return x.new_empty((0, self.need.rows))
        # Unless the token count is a multiple of 4, the GEMM pads both operands by copying them. The padding rows here
        # are never written, and affect only their own rows of the output.
        padded = tokens + -tokens % 4
        values = x.new_empty((padded, columns), dtype=torch.float8_e4m3fn)
        scales = x.new_empty((columns // _BLOCK, padded), dtype=torch.float32).T
        sgl_kernel.sgl_per_token_group_quant_8bit(
            x.contiguous(), values[:tokens], scales[:tokens], _BLOCK, 1e-10, _E4M3.min, _E4M3.max
        )
        product: Tensor = sgl_kernel.fp8_blockwise_scaled_mm(values, weights.weight, scales, weights.scales, x.dtype)
        out = product[:tokens, : self.need.rows]
        return (out if weights.bias is None else out + weights.bias).contiguous()


class RowScaled(LinearKernel[Layer]):
    """The kernel for per-channel and per-tensor FP8 weights. It quantizes activations per token."""

    def prepare(self, weights: Weights) -> Layer:
        return Layer(weights.tensors["weight"].T, weights.tensors["weight_scale"].contiguous(), weights.bias)

    def run(self, weights: Layer, x: Tensor) -> Tensor:
        if not len(x):
            return x.new_empty((0, self.need.rows))
        values = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
        scales = x.new_empty((len(x), 1), dtype=torch.float32)
        sgl_kernel.sgl_per_token_quant_fp8(x.contiguous(), values, scales)
        out: Tensor = sgl_kernel.fp8_scaled_mm(values, weights.weight, scales, weights.scales, x.dtype, weights.bias)
        return out
