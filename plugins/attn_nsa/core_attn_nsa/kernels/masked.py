"""Triton kernels for masked attention: expanded MLA over all of a sequence's keys, masking those outside the top k."""

import triton
import triton.language as tl

from core.api.kernels.attention import NO_SCORE
from core_attn_nsa.kernels.common import load_latents


@triton.jit(do_not_specialize_on_alignment=["slots_ptr"])
def line_up(
    latents_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    rotary_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    lined_latents_ptr: tl.tensor,
    lined_rotary_ptr: tl.tensor,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    LATENT_STRIDE: tl.constexpr,
    ROTARY_STRIDE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Gather the latents and rotary keys at `slots` into contiguous buffers, dequantizing them."""
    keys = tl.program_id(0).to(tl.int64) * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
    slots, rope_dims = tl.load(slots_ptr + keys).to(tl.int64), tl.arange(0, ROPE)[None, :]
    latents = load_latents(latents_ptr, scales_ptr, slots, rotary_ptr.dtype.element_ty, LATENT, LATENT_STRIDE)
    tl.store(lined_latents_ptr + keys[:, None] * LATENT + tl.arange(0, LATENT)[None, :], latents)
    rotary = tl.load(rotary_ptr + slots[:, None] * ROTARY_STRIDE + rope_dims)
    tl.store(lined_rotary_ptr + keys[:, None] * ROPE + rope_dims, rotary)


@triton.jit
def _word(mask_ptr: tl.tensor, seen: tl.tensor, start: tl.tensor, TOPK: tl.constexpr) -> tl.tensor:
    """Return each query's mask bits for the 32 positions from `start`. A query that selects all gets a causal mask."""
    remaining = tl.maximum(seen - start, 0)
    causal = tl.where(remaining >= 32, -1, ~(-1 << tl.minimum(remaining, 31)))
    return tl.where(seen > TOPK, tl.load(mask_ptr + start // 32, (seen > TOPK) & (remaining > 0), other=0), causal)


@triton.jit(
    do_not_specialize=["mask_stride", "keys"],
    do_not_specialize_on_alignment=["lengths_ptr", "tile_starts_ptr", "key_starts_ptr"],
)
def attend(
    queries_ptr: tl.tensor,
    plain_ptr: tl.tensor,
    rotary_ptr: tl.tensor,
    values_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    tile_starts_ptr: tl.tensor,
    key_starts_ptr: tl.tensor,
    query_stride: tl.tensor,
    out_stride: tl.tensor,
    mask_stride: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    PLAIN: tl.constexpr,
    TAIL: tl.constexpr,
    ROPE: tl.constexpr,
    VALUE: tl.constexpr,
    TOPK: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Compute masked attention for one head and one tile of a sequence's queries.

    `lengths` has the KV length that each token sees. `plain` (the non-rotary keys) and `values` are
    `[heads, keys, width]`, with each sequence's keys padded to whole blocks. A tile's width must be a power of two, so
    the last `TAIL` of the `PLAIN` values get a tile and a dot product of their own.
    """
    tl.static_assert(BLOCK_KEYS == 32 or BLOCK_KEYS == 64)
    head, tile = tl.program_id(0).to(tl.int64), tl.num_programs(1) - 1 - tl.program_id(1)  # Start with the longest.
    first, last = tl.load(tile_starts_ptr + tile), tl.load(tile_starts_ptr + tile + 1) - 1
    lanes = first + tl.arange(0, BLOCK_QUERIES)
    tokens, stop = tl.minimum(lanes, last).to(tl.int64), tl.load(lengths_ptr + last)
    seen = stop - tl.maximum(last - lanes, 0)
    dims, rope_dims = tl.arange(0, PLAIN - TAIL)[None, :], tl.arange(0, ROPE)[None, :]
    widths = tl.arange(0, VALUE)[None, :]
    queries_ptr += tokens[:, None] * query_stride + head * (PLAIN + ROPE)
    q, q_rope = tl.load(queries_ptr + dims), tl.load(queries_ptr + PLAIN + rope_dims)
    if TAIL > 0:
        tail_dims = PLAIN - TAIL + tl.arange(0, TAIL)[None, :]
        q_tail = tl.load(queries_ptr + tail_dims)

    key_start = tl.load(key_starts_ptr + tile).to(tl.int64)
    plain_ptr += (head * keys + key_start) * PLAIN
    values_ptr += (head * keys + key_start) * VALUE
    rotary_ptr += key_start * ROPE
    mask_ptr += tokens * mask_stride
    columns = tl.arange(0, BLOCK_KEYS)
    row_max = tl.full([BLOCK_QUERIES], NO_SCORE, tl.float32)
    total = tl.zeros([BLOCK_QUERIES], tl.float32)
    weighted = tl.zeros([BLOCK_QUERIES, VALUE], tl.float32)
    for block in range(0, stop, BLOCK_KEYS):
        words = _word(mask_ptr, seen, block, TOPK)[:, None]
        if BLOCK_KEYS == 64:
            words = tl.where(columns[None, :] < 32, words, _word(mask_ptr, seen, block + 32, TOPK)[:, None])
        positions = (block + columns)[:, None]
        scores = tl.dot(q_rope, tl.trans(tl.load(rotary_ptr + positions * ROPE + rope_dims)), input_precision="ieee")
        scores = tl.dot(q, tl.trans(tl.load(plain_ptr + positions * PLAIN + dims)), scores, input_precision="ieee")
        if TAIL > 0:
            tail = tl.load(plain_ptr + positions * PLAIN + tail_dims)
            scores = tl.dot(q_tail, tl.trans(tail), scores, input_precision="ieee")
        scores = tl.where(words & (1 << columns % 32)[None, :] != 0, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
        weights, decay = tl.exp2(scores * scale - new_max[:, None]), tl.exp2(row_max - new_max)
        total = total * decay + tl.sum(weights, 1)
        values = tl.load(values_ptr + positions * VALUE + widths)
        weighted = tl.dot(weights.to(q.dtype), values, weighted * decay[:, None], input_precision="ieee")
        row_max = new_max
    out_ptr += tokens[:, None] * out_stride + head * VALUE + widths
    tl.store(out_ptr, weighted / total[:, None], lanes[:, None] <= last)
