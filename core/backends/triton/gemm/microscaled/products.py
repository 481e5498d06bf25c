"""The launcher of the MXFP4 and MXFP8 GEMM, and the `Products` that plan it."""

import torch
from torch import Tensor

from core.api import MXFP4, MXFP8, BuildContext, LinearNeed, MoENeed, Weights
from core.api.kernels.launch import Launch, ceil_div, multiprocessors
from core.api.kernels.products import Routes, Work, tuning_key
from core.backends.triton.gemm.measured import measured_first
from core.backends.triton.gemm.microscaled import decode, kernel, tiles
from core.backends.triton.gemm.microscaled.layout import Packed

_BITS = {MXFP4: 4, MXFP8: 8}
_DECODERS = {MXFP4: decode.mxfp4, MXFP8: decode.mxfp8}
_INVARIANT_TOKENS, _INVARIANT_TILE = 64, tiles.Tile(128, 64, stages=4)
"""A batch-invariant layer runs this one compiled kernel in steps of every size."""


class Matmul:
    """One planned GEMM."""

    def __init__(self, weight_format: str, work: Work, tile: tiles.Tile, device: torch.device) -> None:
        self.work, self.tile = work, tile
        self._row_programs = ceil_div(work.rows, tile.rows)
        self._arrivals = None
        if tile.splits > 1:
            self._arrivals = torch.zeros(work.token_tiles * self._row_programs, dtype=torch.int32, device=device)
        self._multiply = Launch(
            kernel.matmul,
            DECODE=_DECODERS[weight_format],
            PLANES=_BITS[weight_format] // 4,
            ROWS=work.rows,
            COLUMNS=work.columns,
            EXPERTS=work.experts,
            TOP_K=work.top_k,
            GATED=work.gated,
            ACTIVATION=work.activation or "",
            LIMIT=work.swiglu_limit,
            BLOCK_TOKENS=work.tile_tokens,
            BLOCK_ROWS=tile.rows,
            STEP=tile.columns,
            STAGES=tile.stages,
            SPLITS=tile.splits,
            BAND=tile.band,
            HALVINGS=tile.halvings,
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=tile.registers or None,
        )

    def __call__(self, matrix: Packed, x: Tensor, count: int, token_tiles: int, routes: Routes) -> Tensor:
        work, tile, parts = self.work, self.tile, None
        out = x.new_empty((count, work.rows // 2 if work.gated else work.rows))
        if tile.splits > 1:
            programs = token_tiles * self._row_programs * tile.splits
            parts = x.new_empty(programs * work.tile_tokens * tile.rows, dtype=torch.float32)
        grid = (self._row_programs * tile.band, ceil_div(token_tiles, tile.band), tile.splits)
        self._multiply(grid, x, matrix.words, matrix.factors, matrix.bias, out, parts, self._arrivals, count, *routes)
        return out


class MicroscaledProducts:
    """The `Products` of the Triton backend for MXFP4 and MXFP8: plans each GEMM and repacks its weights."""

    def __init__(self, need: LinearNeed | MoENeed, context: BuildContext) -> None:
        self._need, self._context = need, context

    def tile_tokens(self, tokens: int) -> int:
        return _INVARIANT_TOKENS if self._need.batch_invariant else tiles.tile_tokens(self._need.device, tokens)

    def plan(self, work: Work) -> Matmul:
        need, device = self._need, self._context.device
        if need.batch_invariant:
            return Matmul(need.weight_format, work, _INVARIANT_TILE, device)
        candidates = tiles.tiles_for(_BITS[need.weight_format], work, multiprocessors(device))
        shape = tuning_key(need.weight_format, need.dtype, work)
        tile = self._context.choose(shape, work.tokens, measured_first(need.device, shape, work.tokens, candidates))
        return Matmul(need.weight_format, work, tile, device)

    def prepare(self, weights: Weights, gated: bool) -> Packed:
        return Packed.of(weights, _BITS[self._need.weight_format], self._context.dtype, gated)
