"""Triton kernels for the bookkeeping before and after a forward pass, which would take torch ten launches.

Neither uses programmatic dependent launch: attention reads lengths before it waits for the kernel ahead of it.
"""

import triton
import triton.language as tl
from torch import Tensor

from core.api.kernels.launch import ceil_div

_BLOCK = 256


# Sizes and addresses change from step to step, and no variant may compile while serving.
@triton.jit(
    do_not_specialize=["group_stride", "row_stride", "tokens", "offset", "count", "last_position"],
    do_not_specialize_on_alignment=["rows_ptr", "starts_ptr"],
)
def _locate(
    tables_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    rope_offsets_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    group_stride: tl.tensor,
    row_stride: tl.tensor,
    tokens: tl.tensor,
    offset: tl.tensor,
    count: tl.tensor,
    last_position: tl.tensor,
    GROUPS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, request, index = token < tokens, token // count, token % count
    position = tl.load(starts_ptr + request, inside, other=0) + offset + index
    request_index = tl.load(rows_ptr + request, inside, other=0)
    rope_position = tl.minimum(position, last_position)
    if rope_offsets_ptr is not None:
        rope_position += tl.load(rope_offsets_ptr + request_index, inside, other=0)
    tl.store(positions_ptr + token, rope_position, inside)
    tl.store(lengths_ptr + request, position + 1, inside & (index == count - 1))
    entry = request_index.to(tl.int64) * row_stride + position // PAGE_SIZE
    for group in tl.static_range(GROUPS):
        page = tl.load(tables_ptr + group * group_stride + entry, inside, other=0)
        tl.store(slots_ptr + group * tokens + token, page * PAGE_SIZE + position % PAGE_SIZE, inside)


def locate(
    page_tables: Tensor,
    page_size: int,
    rows: Tensor,
    starts: Tensor,
    ahead: range,
    last_position: int,
    rope_offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    groups, tokens = page_tables.shape[0], rows.shape[0] * len(ahead)
    positions, slots = page_tables.new_empty(tokens), page_tables.new_empty((groups, tokens))
    lengths = page_tables.new_empty(rows.shape)
    _locate[(ceil_div(tokens, _BLOCK),)](
        page_tables, rows.contiguous(), starts.contiguous(), rope_offsets, positions, slots, lengths,
        page_tables.stride(0), page_tables.stride(1), tokens, ahead.start, len(ahead), last_position,
        GROUPS=groups, PAGE_SIZE=page_size, BLOCK=_BLOCK,
    )  # fmt: skip
    return positions, slots, lengths


@triton.jit(
    do_not_specialize=["stride", "count"], do_not_specialize_on_alignment=["rows_ptr", "lengths_ptr", "tokens_ptr"]
)
def _advance(
    progress_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    request_index = tl.load(rows_ptr + index, index < count, other=0)
    real = request_index != 0
    tl.store(progress_ptr + request_index, tl.load(lengths_ptr + index, real), real)
    tl.store(progress_ptr + stride + request_index, tl.load(tokens_ptr + index, real), real)


def advance(progress: Tensor, rows: Tensor, lengths: Tensor, last_tokens: Tensor) -> None:
    count, vectors = rows.shape[0], [each.contiguous() for each in (rows, lengths, last_tokens)]
    _advance[(ceil_div(count, _BLOCK),)](progress, *vectors, progress.stride(0), count, BLOCK=_BLOCK)
