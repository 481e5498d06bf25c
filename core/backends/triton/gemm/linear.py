from torch import Tensor

from core.api import BuildContext, LinearKernel, LinearNeed, Weights
from core.backends.triton.gemm.launch import aligned, ceil_div
from core.backends.triton.gemm.matmul import Matmul, Matrix, Routes
from core.backends.triton.gemm.tiles import Problem


class TritonLinear(LinearKernel[Matrix]):
    def __init__(self, need: LinearNeed, context: BuildContext) -> None:
        super().__init__(need, context)
        self._problem = Problem(need.device, need.dtype, need.weight_format, need.rows, need.columns)
        self._by_size = [self._matmul(2**size) for size in range(context.max_tokens.bit_length() + 1)]

    def _matmul(self, tokens: int) -> Matmul:
        tile_tokens = self._problem.tile_tokens(tokens)
        return Matmul(self._problem, self.context, tile_tokens, ceil_div(tokens, tile_tokens))

    def prepare(self, weights: Weights) -> Matrix:
        return Matrix.of(weights, self._problem)

    def run(self, weights: Matrix, x: Tensor) -> Tensor:
        if not (tokens := x.shape[0]):
            return x.new_empty((0, self.need.rows))
        matmul = self._by_size[(tokens - 1).bit_length()]
        return matmul(weights, aligned(x), tokens, ceil_div(tokens, matmul.tile.tokens), Routes())
