"""The NVFP4 (W4A4) linear kernel, on FlashInfer's `mm_fp4`."""

from collections.abc import Sequence
from dataclasses import dataclass

import flashinfer
import torch
from torch import Tensor

from core.api import LinearKernel, Weights


@dataclass(frozen=True, slots=True)
class Layer:
    """One linear layer's NVFP4 weights and scales, as `mm_fp4` takes them."""

    weight: Tensor
    block_scales: Tensor
    """The e4m3 block scales, swizzled and padded to whole tiles of 128 x 4."""
    inverse_input_scale: Tensor
    product_scale: Tensor
    """The GEMM's `alpha`: the input scale times the largest global weight scale."""
    row_factors: Tensor | None
    """A correction to `product_scale` for each output feature, if the parts of a fused matrix differ in scale."""
    bias: Tensor | None


class NVFP4Linear(LinearKernel[Layer]):
    """The kernel for NVFP4 weights. It quantizes activations to NVFP4 with the checkpoint's static input scale."""

    def prepare(self, weights: Weights) -> Layer:
        tensors = weights.tensors
        block_scales, row_scales = tensors["weight_scale"], tensors["weight_scale_2"].flatten()
        swizzled = flashinfer.block_scale_interleave(unswizzled_sf=block_scales.view(torch.uint8))
        # The parts of a fused matrix share one input, so use the largest of their input scales.
        input_scale, weight_scale = tensors["input_scale"].amax().reshape(1), row_scales.amax()
        return Layer(
            weight=tensors["weight"],
            block_scales=swizzled.view(self.need.rows + -self.need.rows % 128, -1),
            inverse_input_scale=1 / input_scale,
            product_scale=input_scale * weight_scale,
            row_factors=None if (row_scales == weight_scale).all() else row_scales / weight_scale,
            bias=weights.bias,
        )

    def run(self, weights: Layer, x: Tensor) -> Tensor:
        if not len(x):
            return x.new_empty((0, self.need.rows))
        values, block_scales = flashinfer.fp4_quantize(
            input=x.contiguous(), global_scale=weights.inverse_input_scale, is_sf_swizzled_layout=True
        )
        out: Tensor = flashinfer.mm_fp4(
            a=values,
            a_descale=block_scales,
            b=weights.weight.T,
            b_descale=weights.block_scales.T,
            alpha=weights.product_scale,
            out_dtype=x.dtype,
            backend="cutlass",
        )
        if weights.row_factors is not None:
            out *= weights.row_factors
        return out if weights.bias is None else out.add_(weights.bias)

    def warm_up(self, weights: Layer, token_counts: Sequence[int]) -> None:
        """Run FlashInfer's autotuner, without which `mm_fp4` takes a fallback tactic.

        The library keeps its choices for the life of the process. A call tunes every bucket up to its own token count.
        """
        context = self.context
        with flashinfer.autotune():
            for tokens in sorted(token_counts, reverse=True):
                self.run(weights, torch.randn(tokens, self.need.columns, dtype=context.dtype, device=context.device))
