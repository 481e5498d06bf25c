"""The launcher and heuristics of the GEMV kernel. Its configurations are the best of about 250 timed on an H200."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from torch import Tensor
from triton import next_power_of_2

from core.api import NVFP4
from core.api.kernels.launch import Launch, ceil_div
from core.api.kernels.products import Routes, Work
from core.backends.triton.gemm import matvec_kernel
from core.backends.triton.gemm.matmul import Matrix
from core.backends.triton.gemm.tiles import Problem

# Each token reads the whole matrix again, from L2. Above this total, tensor cores are faster.
_MOST_REREAD_BYTES = 16 * 2**20
_MOST_TOKENS = 8
_MOST_ROWS = 32
# A longer weight row would not fit in a program's registers.
_MOST_ROW_BYTES = 56 * 2**10
_MOST_ROW_BYTES_OF_A_WARP = 2048
_BYTES_PER_LOAD = 16


@dataclass(frozen=True, slots=True)
class Strip:
    """A configuration of the GEMV kernel. Tuning tables store these field names."""

    rows: int
    """The output features per program."""
    columns: int
    """The input features per load."""
    warps: int


_WIDE = Strip(rows=8, columns=4096, warps=8)
"""Eight rows share the cost of converting the inputs, if a row is few enough whole loads to fit in registers."""


def strips_for(problem: Problem, work: Work) -> Iterator[Strip]:
    """Yield GEMV configurations: the heuristic's choice, then nearby ones for `core tune`, or none if unsupported."""
    row_bytes = work.columns * problem.weight_bytes
    if problem.weight_format == NVFP4 or work.ordered or row_bytes > _MOST_ROW_BYTES or work.tokens > _MOST_TOKENS:
        return
    if problem.in_fp8 and work.tokens == 1 and row_bytes % _WIDE.columns == 0 and row_bytes <= 3 * _WIDE.columns:
        yield _WIDE
    default_warps = 2 if row_bytes < 2**13 else 4 if row_bytes < 2**14 else 8
    bytes_per_thread = 200 if problem.weight_bytes == 1 else 128
    warp_counts = [default_warps, 2 * default_warps, default_warps // 2]
    if problem.in_fp8 and work.tokens == 1 and row_bytes <= _MOST_ROW_BYTES_OF_A_WARP:
        warp_counts.sort()
    for warps, load in product(warp_counts, (1, 0.5, 2)):
        rows = next_power_of_2(ceil_div(int(32 * warps * bytes_per_thread * load), row_bytes))
        columns = min(32 * warps * _BYTES_PER_LOAD // problem.weight_bytes, next_power_of_2(work.columns))
        if work.columns % columns == columns // 2:
            columns //= 2
        yield Strip(min(max(rows, 1 + work.gated), _MOST_ROWS), columns, warps)


def beats_tiles(problem: Problem, work: Work) -> bool:
    """Return whether the GEMV kernel is expected to be faster than the tiled GEMM for `work`."""
    reread = work.tokens * max(work.top_k, 1) * work.rows * work.columns * problem.weight_bytes
    return work.tokens == 1 or reread <= _MOST_REREAD_BYTES


class Matvec:
    """One planned GEMV, for steps of very few tokens."""

    def __init__(self, work: Work, strip: Strip) -> None:
        self._width = work.rows // 2 if work.gated else work.rows
        self._programs = ceil_div(work.rows, strip.rows)
        self._multiply = Launch(
            matvec_kernel.matvec,
            ROWS=work.rows,
            COLUMNS=work.columns,
            EXPERTS=work.experts,
            TOP_K=work.top_k,
            GATED=work.gated,
            ACTIVATION=work.activation or ("silu" if work.gated else ""),
            LIMIT=work.swiglu_limit,
            BLOCK_ROWS=strip.rows,
            BLOCK_COLUMNS=strip.columns,
            EVICTION=work.eviction_policy,
            num_warps=strip.warps,
        )

    def __call__(self, matrix: Matrix, x: Tensor, count: int, token_tiles: int, routes: Routes) -> Tensor:
        out = x.new_empty((count, self._width))
        weights = matrix.values, matrix.block_scales, matrix.row_scales, matrix.bias
        self._multiply((self._programs, count, 1), x, *weights, out, routes.tiles, routes.shares, routes.first_expert)
        return out
