"""The linear kernel on cuBLASLt's block-scaled FP8 GEMM, through torch's `scaled_mm`."""

from torch import Tensor
from torch.nn import functional

from core.api import QuantizedInput, Weights
from core.api.kernels.block_fp8 import BlockFP8Linear, BlockMatrix
from core.api.kernels.launch import aligned

_SCALES_IN_16_BYTES = 4


class CublasLtLinear(BlockFP8Linear):
    """The kernel for block-wise FP8 weights, which it reads as they are stored."""

    def prepare(self, weights: Weights) -> BlockMatrix:
        scales = weights.tensors["weight_scale"]
        if missing := -scales.shape[1] % _SCALES_IN_16_BYTES:  # Each row of scales must start on a 16-byte boundary.
            scales = functional.pad(scales, (0, missing))
        return BlockMatrix(weights.tensors["weight"].T, aligned(scales).T, weights.bias)

    def multiply(self, weights: BlockMatrix, x: QuantizedInput) -> Tensor:
        return functional.scaled_mm(
            mat_a=x.values,
            mat_b=weights.values,
            scale_a=x.scales,
            scale_recipe_a=functional.ScalingType.BlockWise1x128,
            scale_b=weights.scales,
            scale_recipe_b=functional.ScalingType.BlockWise128x128,
            output_dtype=self.context.dtype,
        )
