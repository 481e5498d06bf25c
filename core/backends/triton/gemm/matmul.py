"""The launcher of the tiled GEMM kernel, and the weight representation that it shares with the GEMV kernel."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from core.api import FP8_BLOCK, NVFP4, UNQUANTIZED, QuantizedInput, Weights, torch_dtype
from core.api.kernels.launch import Launch, aligned, ceil_div
from core.api.kernels.products import Routes, Work
from core.backends.triton.gemm import matmul_kernel, numerics
from core.backends.triton.gemm.tiles import Problem, Tile

_GROUPS_PER_PROGRAM = 16


@dataclass(frozen=True, slots=True)
class Matrix:
    """Weights of any built-in format, as the kernels take them. Experts are concatenated along the output features."""

    values: Tensor
    block_scales: Tensor | None
    row_scales: Tensor | None
    bias: Tensor | None

    @classmethod
    def of(cls, weights: Weights, problem: Problem) -> Self:
        tensors = {suffix: aligned(each.flatten(0, -2)) for suffix, each in weights.tensors.items()}
        values, bias = tensors["weight"], None if weights.bias is None else aligned(weights.bias)
        if problem.weight_format == UNQUANTIZED:
            return cls(values, None, None, bias)
        if problem.weight_format == NVFP4:
            return cls(values, tensors["weight_scale"].view(torch.int8), tensors["weight_scale_2"], bias)
        values, scales = values if problem.in_fp8 else values.view(torch.int8), tensors["weight_scale"]
        return (
            cls(values, scales, None, bias) if problem.weight_format == FP8_BLOCK else cls(values, None, scales, bias)
        )


class Matmul:
    """One planned tiled GEMM. For FP8 on GPUs that support it, it first quantizes the activations."""

    def __init__(self, problem: Problem, work: Work, tile: Tile, device: torch.device, fuses: bool = True) -> None:
        """Without `fuses`, the compiler contracts no multiply and add into an FMA, which rounds differently."""
        self.tile = tile
        self._in_fp8 = problem.in_fp8
        self._dtype = torch_dtype(problem.dtype)
        self._width = work.rows // 2 if work.gated else work.rows
        self._row_programs = ceil_div(work.rows, tile.rows * tile.span)
        self._groups = ceil_div(work.columns, numerics.GROUP.value)
        self._arrivals = None
        if tile.splits > 1:
            self._arrivals = torch.zeros(work.token_tiles * self._row_programs, dtype=torch.int32, device=device)
        self._quantize = Launch(numerics.quantize, COLUMNS=work.columns, BLOCK=_GROUPS_PER_PROGRAM)
        self._multiply = Launch(
            matmul_kernel.matmul,
            ROWS=work.rows,
            COLUMNS=work.columns,
            EXPERTS=work.experts,
            TOP_K=work.top_k,
            GATED=work.gated,
            ACTIVATION=work.activation or ("silu" if work.gated else ""),
            LIMIT=work.swiglu_limit,
            BLOCK_TOKENS=tile.tokens,
            BLOCK_ROWS=tile.rows,
            BLOCK_COLUMNS=tile.columns,
            SPLITS=tile.splits,
            SPAN=tile.span,
            BAND=tile.band,
            TRANSPOSED=tile.transposed,
            STAGES=tile.stages,
            num_warps=tile.warps,
            num_stages=tile.stages,
            enable_fp_fusion=fuses,
        )

    def __call__(self, matrix: Matrix, x: Tensor, count: int, token_tiles: int, routes: Routes) -> Tensor:
        x, x_scales = self._quantized(x) if self._in_fp8 else (x, None)
        return self._product(matrix, x, x_scales, count, token_tiles, routes)

    def of_quantized(self, matrix: Matrix, x: QuantizedInput, token_tiles: int) -> Tensor:
        return self._product(matrix, x.values, x.scales, x.tokens, token_tiles, Routes())

    def _product(
        self, matrix: Matrix, x: Tensor, x_scales: Tensor | None, count: int, token_tiles: int, routes: Routes
    ) -> Tensor:
        tile, out, parts = self.tile, x.new_empty((count, self._width), dtype=self._dtype), None
        if tile.splits > 1:
            size = token_tiles * self._row_programs * tile.splits * tile.tokens * tile.rows
            parts = x.new_empty(size, dtype=torch.float32)
        grid = (self._row_programs * tile.band, ceil_div(token_tiles, tile.band), tile.splits)
        weights = matrix.values, matrix.block_scales, matrix.row_scales, matrix.bias
        self._multiply(grid, x, x_scales, *weights, out, parts, self._arrivals, count, *routes)
        return out

    def _quantized(self, x: Tensor) -> tuple[Tensor, Tensor]:
        groups = x.shape[0] * self._groups
        codes, scales = torch.empty_like(x, dtype=torch.float8_e4m3fn), x.new_empty(groups, dtype=torch.float32)
        self._quantize((ceil_div(groups, _GROUPS_PER_PROGRAM), 1, 1), x, codes, scales, groups)
        return codes, scales
