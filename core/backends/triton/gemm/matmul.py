"""The host's side of the matrix kernel."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from core.api import FP8_BLOCK, NVFP4, UNQUANTIZED, BuildContext, Weights
from core.backends.triton.gemm import matmul_kernel, numerics
from core.backends.triton.gemm.launch import Launch, aligned, ceil_div
from core.backends.triton.gemm.tiles import Problem, Tile

_GROUPS_PER_PROGRAM = 16


@dataclass(frozen=True, slots=True)
class Matrix:
    """Weights of any format, in the kernel's terms. Experts lie one below the other."""

    values: Tensor
    codes: Tensor
    block_scales: Tensor | None
    row_scales: Tensor | None
    bias: Tensor | None

    @classmethod
    def of(cls, weights: Weights, weight_format: str) -> Self:
        tensors = {suffix: aligned(each.flatten(0, -2)) for suffix, each in weights.tensors.items()}
        values, bias = tensors["weight"], None if weights.bias is None else aligned(weights.bias)
        if weight_format == UNQUANTIZED:
            return cls(values, values, None, None, bias)
        if weight_format == NVFP4:
            return cls(values, values, tensors["weight_scale"].view(torch.int8), tensors["weight_scale_2"], bias)
        if weight_format == FP8_BLOCK:
            return cls(values, values.view(torch.int8), tensors["weight_scale"], None, bias)
        return cls(values, values.view(torch.int8), None, tensors["weight_scale"], bias)


class Routes(NamedTuple):
    tiles: Tensor | None = None
    order: Tensor | None = None
    shares: Tensor | None = None
    first_expert: int = 0


def multiprocessors(context: BuildContext) -> int:
    on_gpu = context.device.type == "cuda"
    return torch.cuda.get_device_properties(context.device).multi_processor_count if on_gpu else 4


class Matmul:
    def __init__(
        self, problem: Problem, tile: Tile, context: BuildContext, experts: int = 1, top_k: int = 1, gated: bool = False
    ) -> None:
        self._tile = tile
        self._gated = gated
        self._width = problem.rows // 2 if gated else problem.rows
        self._row_programs = ceil_div(problem.rows, tile.rows * tile.span)
        self._groups = ceil_div(problem.columns, numerics.GROUP.value)
        self._arrivals = torch.zeros(8192, dtype=torch.int32, device=context.device) if tile.splits > 1 else None
        self._quantize = Launch(
            numerics.quantize, problem.architecture, COLUMNS=problem.columns, BLOCK=_GROUPS_PER_PROGRAM
        )
        self._multiply = Launch(
            matmul_kernel.matmul,
            problem.architecture,
            ROWS=problem.rows,
            COLUMNS=problem.columns,
            EXPERTS=experts,
            TOP_K=top_k,
            GATED=gated,
            BLOCK_TOKENS=tile.tokens,
            BLOCK_ROWS=tile.rows,
            BLOCK_COLUMNS=tile.columns,
            SPLITS=tile.splits,
            SPAN=tile.span,
            BAND=tile.band,
            SWAP=tile.swap,
            STAGES=tile.stages if tile.ahead else None,
            INLINE=tile.mode == "inline",
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    def __call__(self, matrix: Matrix, x: Tensor, count: int, token_tiles: int, routes: Routes) -> Tensor:
        tile = self._tile
        out = x.new_empty((count, self._width))
        x_scales = parts = x_boxes = w_boxes = None
        if tile.mode == "quantized":
            x, x_scales = self._quantized(x)
        if tile.splits > 1:
            size = token_tiles * self._row_programs * tile.splits * tile.tokens * tile.rows
            parts = x.new_empty(size, dtype=torch.float32)
        w = matrix.codes if tile.mode == "bits" else matrix.values
        if tile.tma:
            w_boxes = TensorDescriptor.from_tensor(w, [tile.rows, tile.columns])
        if tile.tma > 1 and not self._gated:
            x_boxes = TensorDescriptor.from_tensor(x, [tile.tokens, tile.columns])
        self._multiply(
            (self._row_programs * tile.band, ceil_div(token_tiles, tile.band), tile.splits),
            x,
            x_scales,
            x_boxes,
            w,
            w_boxes,
            matrix.block_scales,
            matrix.row_scales,
            matrix.bias,
            out,
            parts,
            self._arrivals,
            count,
            *routes,
        )
        return out

    def _quantized(self, x: Tensor) -> tuple[Tensor, Tensor]:
        groups = x.shape[0] * self._groups
        codes, scales = torch.empty_like(x, dtype=torch.float8_e4m3fn), x.new_empty(groups, dtype=torch.float32)
        self._quantize((ceil_div(groups, _GROUPS_PER_PROGRAM), 1, 1), x, codes, scales, groups)
        return codes, scales
