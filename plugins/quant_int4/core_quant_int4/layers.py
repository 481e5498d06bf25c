"""The factories and launchers of the W4A16 linear and MoE kernels."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from core.api import BuildContext, LinearNeed, MoENeed, Weights
from core.api.kernels.launch import Launch, ceil_div, multiprocessors
from core.api.kernels.linear import TiledLinear
from core.api.kernels.moe import TiledMoE
from core.api.kernels.products import Product, Routes, Work, tuning_key
from core_quant_int4 import kernels, tiles
from core_quant_int4.layout import STEP, Packed, groups_per_step
from core_quant_int4.matvec import matvec
from core_quant_int4.tiles import Strip, Tile
from core_quant_int4.variants import VARIANTS, Variant

_EXPANDED_ROWS = 64


def make_linear(need: LinearNeed, context: BuildContext) -> TiledLinear[Packed]:
    return TiledLinear(need, context, _Products(need, context))


def make_moe(need: MoENeed, context: BuildContext) -> TiledMoE[Packed]:
    return TiledMoE(need, context, _Products(need, context))


class _Matmul:
    """One planned W4A16 GEMM. With act-order, it first permutes the input features."""

    def __init__(self, work: Work, tile: Tile, variant: Variant, context: BuildContext) -> None:
        self.tile = tile
        self._work = work
        self._row_programs = ceil_div(work.rows, tile.rows)
        self._arrivals = None
        if tile.splits > 1:
            self._arrivals = torch.zeros(
                work.token_tiles * self._row_programs, dtype=torch.int32, device=context.device
            )
        shape = {"COLUMNS": work.columns, "EXPERTS": work.experts, "TOP_K": work.top_k, "GATED": work.gated}
        shape |= {"BLOCK_TOKENS": work.tile_tokens, "STEP": STEP, "num_warps": tile.warps}
        self._gather = Launch(kernels.gather, **shape)
        self._multiply = Launch(
            kernels.matmul,
            **shape,
            ROWS=work.rows,
            BLOCK_ROWS=tile.rows,
            GROUPS=groups_per_step(variant),
            GATHERED=variant.act_order,
            SPLITS=tile.splits,
            BAND=tile.band,
            STAGES=tile.stages,
            UNROLL=tile.unroll,
            num_stages=tile.stages,
        )

    def __call__(self, matrix: Packed, x: Tensor, count: int, token_tiles: int, routes: Routes) -> Tensor:
        work, tile, parts = self._work, self.tile, None
        if matrix.order is not None:
            scattered, x = x, x.new_empty((count, work.columns))
            grid = (ceil_div(work.columns, STEP), token_tiles, 1)
            self._gather(grid, scattered, matrix.order, x, count, routes.tiles, routes.order, routes.first_expert)
        if tile.splits > 1:
            programs = token_tiles * self._row_programs * tile.splits
            parts = x.new_empty(programs * work.tile_tokens * tile.rows, dtype=torch.float32)
        out = x.new_empty((count, work.rows // 2 if work.gated else work.rows))
        grid = (self._row_programs * tile.band, ceil_div(token_tiles, tile.band), tile.splits)
        weights = matrix.words, matrix.groups, matrix.bias
        self._multiply(grid, x, *weights, out, parts, self._arrivals, count, *routes)
        return out


class _Matvec:
    """One planned W4A16 GEMV."""

    def __init__(self, work: Work, strip: Strip, variant: Variant) -> None:
        self._width = work.rows // 2 if work.gated else work.rows
        self._programs = ceil_div(work.rows, strip.rows)
        self._multiply = Launch(
            matvec,
            ROWS=work.rows,
            COLUMNS=work.columns,
            EXPERTS=work.experts,
            TOP_K=work.top_k,
            GATED=work.gated,
            BLOCK_ROWS=strip.rows,
            BLOCK_STEPS=strip.steps,
            STEP=STEP,
            GROUPS=groups_per_step(variant),
            EVICTION=work.eviction_policy,
            num_warps=strip.warps,
        )

    def __call__(self, matrix: Packed, x: Tensor, count: int, token_tiles: int, routes: Routes) -> Tensor:
        out, weights = x.new_empty((count, self._width)), (matrix.words, matrix.groups, matrix.bias)
        self._multiply((self._programs, count, 1), x, *weights, out, routes.tiles, routes.shares, routes.first_expert)
        return out


class _ExpandedMatmul:
    """A linear layer's GEMM on cuBLAS, through a temporary 16-bit copy of its weights."""

    def __init__(self, work: Work, variant: Variant) -> None:
        self._shape = work.rows, work.columns
        self._grid = ceil_div(work.rows, _EXPANDED_ROWS), ceil_div(work.columns, STEP), 1
        shape = {"ROWS": work.rows, "COLUMNS": work.columns, "STEP": STEP, "GROUPS": groups_per_step(variant)}
        self._expand = Launch(kernels.expand, **shape, BLOCK_ROWS=_EXPANDED_ROWS)

    def __call__(self, matrix: Packed, x: Tensor, count: int, token_tiles: int, routes: Routes) -> Tensor:
        self._expand(self._grid, matrix.words, matrix.groups, weights := x.new_empty(self._shape))
        return linear(x, weights, matrix.bias)


class _Products:
    """The `Products` of the `triton_int4` backend: plans each GEMM and repacks its weights."""

    def __init__(self, need: LinearNeed | MoENeed, context: BuildContext) -> None:
        self._need, self._variant, self._context = need, VARIANTS[need.weight_format], context

    def tile_tokens(self, tokens: int) -> int:
        return tiles.tile_tokens(self._need.device, tokens)

    def plan(self, work: Work) -> Product[Packed]:
        shape = tuning_key(self._need.weight_format, self._need.dtype, work)
        candidates = tiles.candidates_for(self._need.device, self._variant, work, multiprocessors(self._context.device))
        match self._context.choose(shape, work.tokens, candidates):
            case Tile() as tile:
                return _Matmul(work, tile, self._variant, self._context)
            case Strip() as strip:
                return _Matvec(work, strip, self._variant)
        return _ExpandedMatmul(work, self._variant)

    def prepare(self, weights: Weights, gated: bool) -> Packed:
        return Packed.of(weights, self._variant, self._context.dtype, gated)
