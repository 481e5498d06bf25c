"""A MoE layer's down GEMV that also sums each token's experts, which saves a launch."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import triton
import triton.language as tl
from torch import Tensor

from core.api import NVFP4
from core.api.kernels.launch import Launch, await_inputs, ceil_div
from core.api.kernels.products import Routes, SummingProduct, Work
from core.backends.triton.gemm.matmul import Matrix
from core.backends.triton.gemm.numerics import GROUP, decode_e4m3
from core.backends.triton.gemm.tiles import Problem

_MOST_TOKENS = 8
_MOST_BYTES_PER_THREAD = 256
_FEWEST_ROW_BYTES_OF_EIGHT_WARPS = 4096
_LOAD_BYTES = 256
"""How much of a weight row one load takes. Expert widths are small, and seldom a power of two."""


@dataclass(frozen=True, slots=True)
class SummedStrip:
    """A configuration of the summing GEMV. Tuning tables store these field names."""

    summed_rows: int
    """The output features per program, which it reads from each of the token's experts."""
    warps: int


def summed_strips_for(problem: Problem, work: Work) -> Iterator[SummedStrip]:
    """Yield the configurations whose weights fit in registers, if `work` is the down GEMM of very few tokens."""
    is_down = work.experts and not work.activation
    if not is_down or work.ordered or work.tokens > _MOST_TOKENS or problem.weight_format == NVFP4:
        return
    row_bytes = triton.next_power_of_2(work.top_k) * work.columns * problem.weight_bytes
    for rows, warps in product((4, 2), (8, 4) if row_bytes >= _FEWEST_ROW_BYTES_OF_EIGHT_WARPS else (4, 8)):
        if rows * row_bytes <= 32 * warps * _MOST_BYTES_PER_THREAD:
            yield SummedStrip(rows, warps)


class SummedMatvec(SummingProduct[Matrix]):
    """One planned summing GEMV."""

    def __init__(self, problem: Problem, work: Work, strip: SummedStrip) -> None:
        self._rows, self._top_k = work.rows, work.top_k
        self._programs = ceil_div(work.rows, strip.summed_rows)
        self._multiply = Launch(
            _summed_matvec,
            ROWS=work.rows,
            COLUMNS=work.columns,
            EXPERTS=work.experts,
            TOP_K=work.top_k,
            CHOICES=triton.next_power_of_2(work.top_k),
            BLOCK_ROWS=strip.summed_rows,
            BLOCK_COLUMNS=_LOAD_BYTES // problem.weight_bytes,
            EVICTION=work.eviction_policy,
            num_warps=strip.warps,
        )

    def __call__(self, matrix: Matrix, x: Tensor, count: int, token_tiles: int, routes: Routes) -> Tensor:
        out = x.new_empty((tokens := count // self._top_k, self._rows))
        weights = matrix.values, matrix.block_scales, matrix.row_scales, matrix.bias
        self._multiply((self._programs, tokens, 1), x, *weights, out, routes.tiles, routes.shares, routes.first_expert)
        return out


@triton.jit(do_not_specialize=["first_expert"])
def _summed_matvec(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    block_scales_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    first_expert: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    CHOICES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    EVICTION: tl.constexpr,
) -> None:
    """Compute `BLOCK_ROWS` output features of one token. The tile has a row for each feature and each of its experts.

    As in `matvec_kernel`, the weights are loaded before the PDL wait: the gate-up GEMV has waited for the top-k ids.
    """
    token, first_row, index = tl.program_id(1), tl.program_id(0) * BLOCK_ROWS, tl.arange(0, BLOCK_ROWS * CHOICES)
    rows, pairs = tl.minimum(first_row + index // CHOICES, ROWS - 1), token * TOP_K + index % CHOICES
    is_chosen = index % CHOICES < TOP_K
    experts = tl.load(experts_ptr + pairs, is_chosen) - first_expert
    live = is_chosen & (experts >= 0) & (experts < EXPERTS)
    stacked, columns = (experts * ROWS + rows).to(tl.int64), tl.arange(0, BLOCK_COLUMNS)[None, :]

    VECTOR: tl.constexpr = 128 // w_ptr.dtype.element_ty.primitive_bitwidth
    LANES: tl.constexpr = BLOCK_COLUMNS // VECTOR
    GROUPS: tl.constexpr = (COLUMNS + GROUP - 1) // GROUP
    weights: tl.tuple = ()
    scales: tl.tuple = ()
    for start in tl.static_range(0, COLUMNS, BLOCK_COLUMNS):
        inside = live[:, None] & (start + columns < COLUMNS)
        w_ptrs = w_ptr + stacked[:, None] * COLUMNS + start + columns
        weights += (tl.load(w_ptrs, inside, other=0.0, eviction_policy=EVICTION),)
        if block_scales_ptr is not None:
            blocks = experts * ((ROWS + GROUP - 1) // GROUP) + rows // GROUP
            groups = (start + tl.arange(0, LANES)[None, :] * VECTOR) // GROUP
            scale_ptrs = block_scales_ptr + blocks[:, None] * GROUPS + groups
            scales += (tl.load(scale_ptrs, live[:, None] & (groups < GROUPS), other=0.0),)
    topk_weights = tl.load(shares_ptr + pairs, live, other=0.0)
    await_inputs()

    totals = tl.zeros([BLOCK_ROWS * CHOICES, LANES], tl.float32)
    for step in tl.static_range(len(weights)):
        offsets, w = step * BLOCK_COLUMNS + columns, weights[step]
        x = tl.load(x_ptr + pairs[:, None] * COLUMNS + offsets, live[:, None] & (offsets < COLUMNS), other=0.0)
        if w_ptr.dtype.element_ty == tl.int8:
            w = decode_e4m3(w, tl.float16)
        sums = tl.sum(tl.reshape(w.to(tl.float32) * x.to(tl.float32), [BLOCK_ROWS * CHOICES, LANES, VECTOR]), 2)
        totals += sums if block_scales_ptr is None else sums * scales[step]

    y = tl.sum(totals, 1)
    if row_scales_ptr is not None:
        y *= tl.load(row_scales_ptr + stacked, live, other=0.0)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + stacked, live, other=0.0)
    y = tl.sum(tl.reshape(y * topk_weights, [BLOCK_ROWS, CHOICES]), 1)
    outputs = first_row + tl.arange(0, BLOCK_ROWS)
    tl.store(out_ptr + token * ROWS + outputs, y, outputs < ROWS)
