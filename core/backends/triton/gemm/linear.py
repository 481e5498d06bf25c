from torch import Tensor

from core.api import BuildContext, LinearKernel, LinearNeed, Weights
from core.backends.triton.gemm.launch import aligned, ceil_div
from core.backends.triton.gemm.matmul import Matmul, Matrix, Routes, multiprocessors
from core.backends.triton.gemm.tiles import Problem, choose_tile


class TritonLinear(LinearKernel[Matrix]):
    def __init__(self, need: LinearNeed, context: BuildContext) -> None:
        super().__init__(need, context)
        problem = Problem(need.device, need.dtype, need.weight_format, need.rows, need.columns)
        self._by_size = []
        for size in range(context.max_tokens.bit_length() + 1):
            tokens = min(max(2**size, 16), 64)
            tile = choose_tile(problem, tokens, ceil_div(2**size, tokens), multiprocessors(context))
            self._by_size.append(Matmul(problem, tile, context))

    def prepare(self, weights: Weights) -> Matrix:
        return Matrix.of(weights, self.need.weight_format)

    def run(self, weights: Matrix, x: Tensor) -> Tensor:
        if not (tokens := x.shape[0]):
            return x.new_empty((0, self.need.rows))
        matmul = self._by_size[(tokens - 1).bit_length()]
        return matmul(weights, aligned(x), tokens, ceil_div(tokens, matmul._tile.tokens), Routes())
