"""The kernels that fill the caches: `write` stores a token, and `compress` the entry that a token completes."""

import triton
import triton.language as tl

from core.api.kernels.attention import NO_SCORE, slots_of
from core.api.kernels.launch import await_inputs
from core_attn_dsv4.kernels.common import UNALIGNED, VARYING, angles_at, locate, rotate

_E4M3_MAX = tl.constexpr(448.0)


@triton.jit
def _store_key(
    x: tl.tensor, weight_ptr: tl.tensor, eps: tl.tensor, angles_ptr: tl.tensor, key_ptr: tl.tensor, ROPE: tl.constexpr
) -> None:
    """Store a float32 vector after its RMSNorm and RoPE."""
    columns = tl.arange(0, x.shape[0])
    key = rotate(x * tl.rsqrt(tl.sum(x * x) / x.shape[0] + eps) * tl.load(weight_ptr + columns), angles_ptr, ROPE)
    if key_ptr.dtype.element_ty.primitive_bitwidth == 8:
        key = tl.clamp(key, -_E4M3_MAX, _E4M3_MAX)
    tl.store(key_ptr + columns, key.to(key_ptr.dtype.element_ty))


@triton.jit(do_not_specialize_on_alignment=["positions_ptr", "slots_ptr"])
def write(
    kv_ptr: tl.tensor,
    inputs_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    tails_ptr: tl.tensor,
    kv_stride: tl.tensor,
    input_stride: tl.tensor,
    eps: tl.tensor,
    DIM: tl.constexpr,
    ROPE: tl.constexpr,
    TAIL: tl.constexpr,
    TAIL_BLOCK: tl.constexpr,
) -> None:
    """Store one token's key, and its compressor inputs if it has any, in the window cache."""
    await_inputs(BRIEF=True)
    token = tl.program_id(0).to(tl.int64)
    slot, position = tl.load(slots_ptr + token).to(tl.int64), tl.load(positions_ptr + token).to(tl.int64)
    kv = tl.load(kv_ptr + token * kv_stride + tl.arange(0, DIM)).to(tl.float32)
    if inputs_ptr is not None:
        columns = tl.arange(0, TAIL_BLOCK)
        inputs = tl.load(inputs_ptr + token * input_stride + columns, columns < TAIL)
        tl.store(tails_ptr + slot * TAIL + columns, inputs, columns < TAIL)
    _store_key(kv, weight_ptr, eps, cos_sin_ptr + position * ROPE, keys_ptr + slot * DIM, ROPE)


@triton.jit
def _pool(
    tails_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    last: tl.tensor,
    DIM: tl.constexpr,
    TAIL: tl.constexpr,
    RATIO: tl.constexpr,
    POOLED: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Pool the `POOLED` tokens that end at position `last`, by an online softmax in each channel."""
    WIDTH: tl.constexpr = POOLED // RATIO * DIM
    best = tl.full([DIM], NO_SCORE, tl.float32)
    total, pooled = tl.zeros([DIM], tl.float32), tl.zeros([DIM], tl.float32)
    for start in range(0, POOLED, BLOCK):
        lanes = start + tl.arange(0, BLOCK)
        offsets = tl.minimum(lanes, POOLED - 1)
        positions = last + 1 - POOLED + offsets
        slots = slots_of(tl.maximum(positions, 0), pages_ptr, PAGE_SIZE).to(tl.int64)
        # Where groups overlap, the previous group gives its first halves, and this one its second halves.
        columns = (offsets // RATIO * DIM)[:, None] + tl.arange(0, DIM)[None, :]
        values_ptr = tails_ptr + slots[:, None] * TAIL + columns
        bias = tl.load(bias_ptr + (offsets % RATIO)[:, None] * WIDTH + columns)
        gates = tl.load(values_ptr + WIDTH).to(tl.float32) + bias
        gates = tl.where(((lanes < POOLED) & (positions >= 0))[:, None], gates, -float("inf"))
        new_best = tl.maximum(best, tl.max(gates, 0))
        weights, decay = tl.exp(gates - new_best[None, :]), tl.exp(best - new_best)
        pooled = pooled * decay + tl.sum(weights * tl.load(values_ptr).to(tl.float32), 0)
        total, best = total * decay + tl.sum(weights, 0), new_best
    return pooled / total


@triton.jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=UNALIGNED)
def compress(
    starts_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    sequences: tl.tensor,
    table_stride: tl.tensor,
    window_table_ptr: tl.tensor,
    entry_table_ptr: tl.tensor,
    tails_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    rope_rows: tl.tensor,
    keys_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    index_keys_ptr: tl.tensor,
    index_bias_ptr: tl.tensor,
    index_norm_ptr: tl.tensor,
    index_eps: tl.tensor,
    DIM: tl.constexpr,
    INDEX_DIM: tl.constexpr,
    ROPE: tl.constexpr,
    TAIL: tl.constexpr,
    RATIO: tl.constexpr,
    POOLED: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TOKENS_PER_SLOT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """If a token is the last of its group, store the group's entry, or in the grid's second column its index key."""
    position, table_row = locate(tl.program_id(0), starts_ptr, lengths_ptr, rows_ptr, sequences, table_stride)
    await_inputs(BRIEF=True)
    if (position + 1) % RATIO != 0:
        return
    pages_ptr, angles_ptr = window_table_ptr + table_row, angles_at(cos_sin_ptr, position + 1 - RATIO, rope_rows, ROPE)
    row = slots_of(position, entry_table_ptr + table_row, PAGE_SIZE).to(tl.int64) // TOKENS_PER_SLOT
    if tl.program_id(1) == 0:
        entry = _pool(tails_ptr, bias_ptr, pages_ptr, position, DIM, TAIL, RATIO, POOLED, PAGE_SIZE, BLOCK)
        _store_key(entry, norm_ptr, eps, angles_ptr, keys_ptr + row * DIM, ROPE)
    elif index_keys_ptr is not None:
        own_ptr = tails_ptr + (TAIL - 4 * INDEX_DIM)
        key = _pool(own_ptr, index_bias_ptr, pages_ptr, position, INDEX_DIM, TAIL, RATIO, POOLED, PAGE_SIZE, BLOCK)
        _store_key(key, index_norm_ptr, index_eps, angles_ptr, index_keys_ptr + row * INDEX_DIM, ROPE)
