"""What the kernels share: how a program finds its queries, and the slots of a block.

A *pass* covers the step's tokens from `pass_start` to `pass_stop`. Within it, each sequence's queries are cut into
*tiles* of consecutive tokens. Scratch tensors have a row for each KV head and token of the pass, in that order.
"""

import triton
import triton.language as tl

VARYING = ["pass_start", "pass_stop", "table_stride", "scores_stride", "sequences"]
"""The integer arguments that change from step to step. Specializing on them would compile while serving."""
UNALIGNED = ["table_ptr", "rows_ptr", "lengths_ptr", "starts_ptr"]
"""The pointers to a batch's metadata, which are slices of larger buffers."""


@triton.jit
def find_tile(
    tile: tl.tensor,
    lengths_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    pass_start: tl.tensor,
    pass_stop: tl.tensor,
    TOKENS: tl.constexpr,
) -> tl.tuple:
    """Return a tile's first token, its number of tokens, which may be 0 or less, and its first token's position.

    The sequence is the program's third index.
    """
    sequence = tl.program_id(2)
    stop = tl.load(starts_ptr + sequence + 1)
    first = tl.maximum(tl.load(starts_ptr + sequence), pass_start) + tile * TOKENS
    count = tl.minimum(tl.minimum(stop, pass_stop) - first, TOKENS)
    return first, count, tl.load(lengths_ptr + sequence) - stop + first


@triton.jit
def find_pages(table_ptr: tl.tensor, rows_ptr: tl.tensor, table_stride: tl.tensor) -> tl.tensor:
    """Return a pointer to the page table's row for the sequence that is the program's third index."""
    return table_ptr + tl.load(rows_ptr + tl.program_id(2)).to(tl.int64) * table_stride


@triton.jit
def slots_of(positions: tl.tensor, pages_ptr: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    pages = tl.load(pages_ptr + positions // PAGE_SIZE)
    return pages.to(tl.int64) * PAGE_SIZE + positions % PAGE_SIZE
