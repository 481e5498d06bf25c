"""A ready-made `LinearKernel` for a library's block-FP8 GEMM that reads column-major activation scales."""

from abc import abstractmethod
from dataclasses import dataclass

from torch import Tensor

from core.api import LinearKernel, QuantizedInput
from core.api.kernels.quantize import quantize_fp8


@dataclass(frozen=True, slots=True)
class BlockMatrix:
    """Block-FP8 weights, laid out as a library's GEMM takes them."""

    values: Tensor
    """The e4m3 matrix."""
    scales: Tensor
    """The float32 scale of each 128 x 128 block."""
    bias: Tensor | None = None
    """The layer's bias, which `BlockFP8Linear` adds after the GEMM."""


class BlockFP8Linear(LinearKernel[BlockMatrix]):
    """The base of a kernel that offers `takes="fp8_column_major"`. Implement `prepare` and `multiply`."""

    @abstractmethod
    def multiply(self, weights: BlockMatrix, x: QuantizedInput) -> Tensor:
        """Return the contiguous product, without the bias, and with a row for every token of `x` and of its padding."""

    def run(self, weights: BlockMatrix, x: Tensor) -> Tensor:
        """Quantize `x`, and pass it to `run_quantized`."""
        if not (tokens := x.shape[0]):
            return x.new_empty((0, self.need.rows))
        values, scales = quantize_fp8(x.contiguous(), pad_to=QuantizedInput.TOKEN_ALIGNMENT)
        return self.run_quantized(weights, QuantizedInput(values, scales.T, tokens))

    def run_quantized(self, weights: BlockMatrix, x: QuantizedInput) -> Tensor:
        """Call `multiply`, drop the padding and add the bias."""
        out = self.multiply(weights, x)[: x.tokens]
        return out if weights.bias is None else out.add_(weights.bias)
