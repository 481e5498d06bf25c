"""The factories of the Triton linear and MoE kernels, which choose GEMV, tiled GEMM or cuBLAS for each shape."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from core.api import NVFP4, NVFP4_A16, UNQUANTIZED, BuildContext, LinearNeed, MoENeed, Weights
from core.api.kernels.launch import multiprocessors
from core.api.kernels.linear import TiledLinear
from core.api.kernels.moe import TiledMoE
from core.api.kernels.products import Product, Products, Routes, Work, tuning_key
from core.backends.triton.gemm import MX_FORMATS
from core.backends.triton.gemm.invariant import InvariantTiles
from core.backends.triton.gemm.matmul import Matmul, Matrix
from core.backends.triton.gemm.matvec import Matvec, Strip, beats_tiles, strips_for
from core.backends.triton.gemm.measured import measured_first
from core.backends.triton.gemm.microscaled.products import MicroscaledProducts
from core.backends.triton.gemm.summed_matvec import SummedMatvec, SummedStrip, summed_strips_for
from core.backends.triton.gemm.tiles import Problem, Tile, beats_cublas, tiles_for


def make_linear(need: LinearNeed, context: BuildContext) -> TiledLinear[Any]:
    return TiledLinear(need, context, make_products(need, context))


def make_moe(need: MoENeed, context: BuildContext) -> TiledMoE[Any]:
    return TiledMoE(need, context, make_products(need, context))


def make_products(need: LinearNeed | MoENeed, context: BuildContext) -> Products[Any]:
    """Return the GEMMs for the need's weight format."""
    if need.weight_format in MX_FORMATS:
        return MicroscaledProducts(need, context)
    return (_InvariantMatmuls if need.batch_invariant else _Matmuls)(need, context)


@dataclass(frozen=True, slots=True)
class _Cublas:
    """The tuning candidate that runs cuBLAS. It has no parameters."""


class _Matmuls:
    """The `Products` of the Triton backend: plans each GEMM and prepares its weights."""

    def __init__(self, need: LinearNeed | MoENeed, context: BuildContext) -> None:
        # The kernels never quantize activations for NVFP4, so its weight-only form is the same to them.
        self._problem = Problem(
            need.device, need.dtype, NVFP4 if need.weight_format == NVFP4_A16 else need.weight_format
        )
        self._context = context

    def tile_tokens(self, tokens: int) -> int:
        return self._problem.tile_tokens(tokens)

    def plan(self, work: Work) -> Product[Matrix]:
        shape = tuning_key(self._problem.weight_format, self._problem.dtype, work)
        candidates = measured_first(self._problem.architecture, shape, work.tokens, self._candidates(work))
        match self._context.choose(shape, work.tokens, candidates):
            case Strip() as strip:
                return Matvec(work, strip)
            case SummedStrip() as summed:
                return SummedMatvec(self._problem, work, summed)
            case Tile() as tile:
                return Matmul(self._problem, work, tile, self._context.device)
        return _by_cublas

    def prepare(self, weights: Weights, gated: bool) -> Matrix:
        return Matrix.of(_with_interleaved_bias(weights) if gated else weights, self._problem)

    def _candidates(self, work: Work) -> Iterator[Strip | SummedStrip | Tile | _Cublas]:
        """Return every configuration that can run `work`, starting with the heuristic's choice."""
        problem = self._problem
        strips, tiles = strips_for(problem, work), tiles_for(problem, work, multiprocessors(self._context.device))
        library = [_Cublas()] if problem.weight_format == UNQUANTIZED and not work.experts else []
        summed = summed_strips_for(problem, work)
        if problem.in_fp8 and work.tokens == 1:
            yield from chain(summed, strips, tiles)
        elif beats_tiles(problem, work):
            yield from chain(strips, library, tiles, summed)
        elif beats_cublas(problem, work):
            yield from chain(tiles, library, strips, summed)
        else:
            yield from chain(library, tiles, strips, summed)


class _InvariantMatmuls(_Matmuls):
    """The `Products` of a batch-invariant layer: always the tiled GEMM, in configurations that round alike."""

    def __init__(self, need: LinearNeed | MoENeed, context: BuildContext) -> None:
        super().__init__(need, context)
        self._tiles = InvariantTiles(need, self._problem, multiprocessors(context.device))

    def tile_tokens(self, tokens: int) -> int:
        return self._tiles.tile_tokens(tokens)

    def plan(self, work: Work) -> Product[Matrix]:
        return Matmul(self._problem, work, self._tiles.tile(work), self._context.device, fuses=False)


def _by_cublas(matrix: Matrix, x: Tensor, count: int, token_tiles: int, routes: Routes) -> Tensor:
    return linear(x, matrix.values, matrix.bias)


def _with_interleaved_bias(gate_up: Weights) -> Weights:
    """Order the bias like a tile's rows, in which gate and up features alternate. The matrix stays as it is stored."""
    if gate_up.bias is None:
        return gate_up
    return replace(gate_up, bias=torch.unflatten(gate_up.bias, 1, (2, -1)).transpose(1, 2).flatten(1, 2))
