"""Triton code that attention kernels share: slots, interleaved RoPE's pairs, and the merge after split-KV."""

import triton
import triton.language as tl

from core.api.kernels.launch import await_inputs

NO_SCORE = tl.constexpr(-1e30)
"""The initial maximum score. It is finite so that a softmax with no key yet gives exp2(0), not NaN."""


@triton.jit
def slots_of(positions: tl.tensor, pages_ptr: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    """Return the KV cache slots of `positions`, given the sequence's row of the page table."""
    return tl.load(pages_ptr + positions // PAGE_SIZE) * PAGE_SIZE + positions % PAGE_SIZE


@triton.jit
def swap_neighbours(x: tl.tensor) -> tl.tensor:
    """Return the value that interleaved RoPE pairs with each value of `x`, whose last axis is a head."""
    even, odd = tl.split(tl.reshape(x, [x.numel // 2, 2]))
    return tl.reshape(tl.join(odd, even), x.shape)


@triton.jit(do_not_specialize=["splits"])
def merge(
    parts_ptr: tl.tensor,
    log_totals_ptr: tl.tensor,
    merged_ptr: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
) -> None:
    """Merge the split-KV partial results of one head of one query, weighted by their log-sum-exp.

    `parts` is `[programs, splits, DIM]`, and `log_totals`, in base 2, is `[programs, splits]`.
    """
    await_inputs(BRIEF=True)
    pair, lanes, dims = tl.program_id(0).to(tl.int64), tl.arange(0, MOST_SPLITS), tl.arange(0, DIM)
    own = pair * splits + lanes
    log_totals = tl.load(log_totals_ptr + own, lanes < splits, other=NO_SCORE)
    weights = tl.exp2(log_totals - tl.max(log_totals))
    parts = tl.load(parts_ptr + own[:, None] * DIM + dims[None, :], lanes[:, None] < splits, other=0.0)
    tl.store(merged_ptr + pair * DIM + dims, tl.sum(parts.to(tl.float32) * weights[:, None], 0) / tl.sum(weights))
