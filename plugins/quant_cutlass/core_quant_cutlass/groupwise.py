"""Block-wise FP8 linear kernels on FlashInfer's `gemm_fp8_nt_groupwise`, for Blackwell."""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from flashinfer import gemm
from torch import Tensor
from torch.nn.functional import pad

from core.api import LinearKernel, Weights
from core.api.kernels.quantize import quantize_fp8

_BLOCK = 128
_TOKEN_ALIGNMENT = 4
"""The GEMMs read each group's activation scales 16 bytes at a time."""


@dataclass(frozen=True, slots=True)
class Layer:
    """One linear layer's weights, with the output features padded to whole blocks."""

    weight: Tensor
    scales: Tensor
    bias: Tensor | None


class _Groupwise(LinearKernel[Layer]):
    """The base of both kernels. They quantize activations per token and group of 128 features."""

    def prepare(self, weights: Weights) -> Layer:
        weight = weights.tensors["weight"]
        if missing := -self.need.rows % _BLOCK:
            weight = pad(weight.view(torch.uint8), (0, 0, 0, missing)).view(weight.dtype)
        return Layer(weight, self._lay_out(weights.tensors["weight_scale"]), weights.bias)

    def run(self, weights: Layer, x: Tensor) -> Tensor:
        if not len(x):
            return x.new_empty((0, self.need.rows))
        values, scales = quantize_fp8(x.contiguous(), pad_to=_TOKEN_ALIGNMENT)
        out = self._multiply(values, scales, weights)[: len(x), : self.need.rows]
        return (out if weights.bias is None else out + weights.bias).contiguous()

    @abstractmethod
    def _lay_out(self, scales: Tensor) -> Tensor:
        """Arrange the checkpoint's `[output blocks, input blocks]` scales for the GEMM."""

    @abstractmethod
    def _multiply(self, values: Tensor, scales: Tensor, weights: Layer) -> Tensor:
        """Run the GEMM on quantized activations, whose `scales` are a contiguous `[groups, tokens]`."""


class CutlassGroupwise(_Groupwise):
    """The kernel on the library's CUTLASS GEMM, which takes both operands' scales with the input features first."""

    def _lay_out(self, scales: Tensor) -> Tensor:
        return scales.T.contiguous()

    def _multiply(self, values: Tensor, scales: Tensor, weights: Layer) -> Tensor:
        out: Tensor = gemm.gemm_fp8_nt_groupwise(
            a=values,
            b=weights.weight,
            a_scale=scales,
            b_scale=weights.scales,
            scale_major_mode="MN",
            out_dtype=self.context.dtype,
            backend="cutlass",
        )
        return out


class TrtllmGroupwise(_Groupwise):
    """The kernel on the library's TensorRT-LLM GEMM, which takes the weight's scales as the checkpoint has them."""

    def _lay_out(self, scales: Tensor) -> Tensor:
        return scales.contiguous()

    def _multiply(self, values: Tensor, scales: Tensor, weights: Layer) -> Tensor:
        out: Tensor = gemm.gemm_fp8_nt_groupwise(
            a=values,
            b=weights.weight,
            a_scale=scales.T,
            b_scale=weights.scales.T,
            out_dtype=self.context.dtype,
            backend="trtllm",
        )
        return out
