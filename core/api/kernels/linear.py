"""A ready-made `LinearKernel` for backends that supply only `Products`: weight packing, and a GEMM for each size."""

from torch import Tensor

from core.api import BuildContext, LinearKernel, LinearNeed, QuantizedInput, Weights
from core.api.kernels.launch import aligned, ceil_div
from core.api.kernels.products import Matrix, Products, QuantizingProduct, Routes, Work


class TiledLinear(LinearKernel[Matrix]):
    """A `LinearKernel` that runs the GEMMs of a `Products`. It plans one GEMM for each power-of-two token count."""

    def __init__(self, need: LinearNeed, context: BuildContext, products: Products[Matrix]) -> None:
        super().__init__(need, context)
        self._products = products
        self._tile_tokens = [products.tile_tokens(2**size) for size in range(context.max_tokens.bit_length() + 1)]
        self._by_size = [
            products.plan(Work(need.rows, need.columns, 2**size, each, ceil_div(2**size, each)))
            for size, each in enumerate(self._tile_tokens)
        ]
        self._quantizing: dict[int, QuantizingProduct[Matrix]] = {
            size: each for size, each in enumerate(self._by_size) if isinstance(each, QuantizingProduct)
        }

    def prepare(self, weights: Weights) -> Matrix:
        """Repack one layer's weights with `Products.prepare`."""
        return self._products.prepare(weights, gated=False)

    def run(self, weights: Matrix, x: Tensor) -> Tensor:
        """Run the GEMM planned for the smallest power of two that is at least the token count of `x`."""
        if not (tokens := x.shape[0]):
            return x.new_empty((0, self.need.rows))
        size = (tokens - 1).bit_length()
        return self._by_size[size](weights, aligned(x), tokens, ceil_div(tokens, self._tile_tokens[size]), Routes())

    def takes_quantized(self, tokens: int) -> bool:
        """Whether the GEMM planned for this token count is a `QuantizingProduct`."""
        return (tokens - 1).bit_length() in self._quantizing

    def run_quantized(self, weights: Matrix, x: QuantizedInput) -> Tensor:
        """Run the same GEMM as `run`, without its quantization."""
        size = (x.tokens - 1).bit_length()
        return self._quantizing[size].of_quantized(weights, x, ceil_div(x.tokens, self._tile_tokens[size]))
