"""What the kernels share: finding a token's sequence, the rows of entries, and RoPE.

Every kernel gives a program one token, and finds its position from lengths on the device. So the same code serves
prefill, decode and verify, inside a CUDA graph or not.
"""

import triton
import triton.language as tl
from torch import Tensor

from core.api import CompressedBatch
from core.api.kernels.attention import slots_of, swap_neighbours

# Sizes and addresses change from step to step, and no variant may compile while serving.
VARYING = ["sequences", "table_stride", "rope_rows", "first_token", "weight_stride"]
UNALIGNED = ["starts_ptr", "lengths_ptr", "rows_ptr", "window_table_ptr", "entry_table_ptr", "weights_ptr"]


def batch_arguments(batch: CompressedBatch) -> tuple[Tensor, Tensor, Tensor, int, int]:
    """Return a kernel's first arguments, which it passes to `locate`."""
    each = batch.sequences
    return each.query_starts, each.lengths, each.rows, len(each.rows), each.page_table.stride(0)


@triton.jit
def locate(
    token: tl.tensor,
    starts_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    sequences: tl.tensor,
    table_stride: tl.tensor,
) -> tl.tuple:
    """Return a token's position, and the offset of its sequence's row in either page table. It may precede the wait."""
    low, high = tl.full([], 0, tl.int32), sequences
    while high - low > 1:
        middle = (low + high) // 2
        is_later = tl.load(starts_ptr + middle) <= token
        low, high = tl.where(is_later, middle, low), tl.where(is_later, high, middle)
    position = tl.load(lengths_ptr + low) - tl.load(starts_ptr + low + 1) + token
    return position, tl.load(rows_ptr + low).to(tl.int64) * table_stride


@triton.jit
def entry_rows(
    numbers: tl.tensor,
    position: tl.tensor,
    pages_ptr: tl.tensor,
    RATIO: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TOKENS_PER_SLOT: tl.constexpr,
) -> tl.tensor:
    """Return the rows in the entry cache of a sequence's entries with these numbers.

    An entry that is not complete at `position` gets some other row, so that no page past that position is looked up.
    """
    return slots_of(tl.minimum((numbers + 1) * RATIO - 1, position), pages_ptr, PAGE_SIZE) // TOKENS_PER_SLOT


@triton.jit
def angles_at(cos_sin_ptr: tl.tensor, position: tl.tensor, rope_rows: tl.tensor, ROPE: tl.constexpr) -> tl.tensor:
    """Return a position's row of the RoPE table. Draft tokens may lie past its end."""
    return cos_sin_ptr + tl.minimum(position, rope_rows - 1).to(tl.int64) * ROPE


@triton.jit
def rotate(x: tl.tensor, angles_ptr: tl.tensor, ROPE: tl.constexpr, INVERSE: tl.constexpr = False) -> tl.tensor:
    """Turn adjacent pairs of the last `ROPE` values of a float32 vector, or of each row of a matrix."""
    DIM: tl.constexpr = x.shape[len(x.shape) - 1]
    columns = tl.arange(0, DIM) - (DIM - ROPE)
    cos = tl.load(angles_ptr + columns // 2, columns >= 0, other=1.0)
    sin = tl.load(angles_ptr + ROPE // 2 + columns // 2, columns >= 0, other=0.0)
    return x * cos + swap_neighbours(x) * tl.where((columns & 1) == (1 if INVERSE else 0), -sin, sin)
