from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import linear

from core.api import UNQUANTIZED, BuildContext, LinearNeed, MoENeed, Weights
from core.api.kernels.linear import TiledLinear
from core.api.kernels.moe import TiledMoE
from core.api.kernels.products import Product, Routes, Work
from core.backends.triton.gemm.matmul import Matmul, Matrix
from core.backends.triton.gemm.matvec import Matvec, suits_matvec
from core.backends.triton.gemm.tiles import Problem


def make_linear(need: LinearNeed, context: BuildContext) -> TiledLinear[Matrix]:
    return TiledLinear(need, context, _Matmuls(need, context))


def make_moe(need: MoENeed, context: BuildContext) -> TiledMoE[Matrix]:
    return TiledMoE(need, context, _Matmuls(need, context))


class _Matmuls:
    def __init__(self, need: LinearNeed | MoENeed, context: BuildContext) -> None:
        self._problem = Problem(need.device, need.dtype, need.weight_format)
        self._device = context.device

    def tile_tokens(self, tokens: int) -> int:
        return self._problem.tile_tokens(tokens)

    def plan(self, work: Work) -> Product[Matrix]:
        if suits_matvec(self._problem, work):
            return Matvec(self._problem, work)
        if self._problem.weight_format == UNQUANTIZED and not work.experts:
            return _by_cublas
        return Matmul(self._problem, work, self._device)

    def prepare(self, weights: Weights, gated: bool) -> Matrix:
        return Matrix.of(_interleaved(weights) if gated else weights, self._problem)


def _by_cublas(matrix: Matrix, x: Tensor, count: int, token_tiles: int, routes: Routes) -> Tensor:
    return linear(x, matrix.values, matrix.bias)


def _interleaved(gate_up: Weights) -> Weights:
    """Rows of the gate and of the up projection alternate, so that one tile holds both."""

    def alternate(tensor: Tensor) -> Tensor:
        return torch.unflatten(tensor, 1, (2, -1)).transpose(1, 2).flatten(1, 2)

    return replace(gate_up, tensors={suffix: alternate(each) for suffix, each in gate_up.tensors.items()})
