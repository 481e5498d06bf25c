"""NVFP4 linear layers on FlashInfer's `mm_fp4`, with activations rounded to 4 bits too."""

from collections.abc import Sequence
from dataclasses import dataclass

import flashinfer
import torch
from torch import Tensor

from core.api import LinearKernel, Weights


@dataclass(frozen=True, slots=True)
class Layer:
    weight: Tensor
    block_scales: Tensor
    """Swizzled, in whole tiles of 128 x 4."""
    inverse_input_scale: Tensor
    product_scale: Tensor
    row_factors: Tensor | None
    """What `product_scale`, a single number, leaves over when the parts of a joined matrix differ in scale."""
    bias: Tensor | None


class NVFP4Linear(LinearKernel[Layer]):
    def prepare(self, weights: Weights) -> Layer:
        tensors = weights.tensors
        block_scales, row_scales = tensors["weight_scale"], tensors["weight_scale_2"].flatten()
        swizzled = flashinfer.block_scale_interleave(unswizzled_sf=block_scales.view(torch.uint8))
        # The parts of a join read one input, so the widest of their calibrations serves them all.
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
