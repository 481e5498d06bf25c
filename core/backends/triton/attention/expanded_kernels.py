"""Triton kernels for expanded (non-absorbed) MLA: the latents are up-projected to per-head keys and values.

`scratch` holds the rotary keys that all heads share, `[keys, ROPE]`, then the other keys and the values,
`[heads, keys, PLAIN + VALUE]`. `PLAIN` is the non-rotary (nope) part of a head. Each sequence starts at its entry in
`key_starts`, and is padded to whole blocks with copies of its last key.
"""

import triton
import triton.language as tl

from core.backends.triton.attention.columns import load_columns, store_columns
from core.backends.triton.attention.softmax import empty_state, fold


@triton.jit(
    do_not_specialize=["table_stride", "first_sequence", "keys"],
    do_not_specialize_on_alignment=["rows_ptr", "lengths_ptr", "key_starts_ptr", "owners_ptr"],
)
def expand(
    cache_ptr: tl.tensor,
    w_k_ptr: tl.tensor,
    w_v_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    table_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    key_starts_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    w_k_stride: tl.tensor,
    w_v_stride: tl.tensor,
    table_stride: tl.tensor,
    first_sequence: tl.tensor,
    keys: tl.tensor,
    PLAIN: tl.constexpr,
    ROPE: tl.constexpr,
    VALUE: tl.constexpr,
    LATENT: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_LATENT: tl.constexpr,
) -> None:
    """Up-project one block of latents to a tile of one head's keys and values. `owners` maps blocks to sequences."""
    TILES: tl.constexpr = (PLAIN + VALUE + BLOCK_OUT - 1) // BLOCK_OUT
    head, tile = (tl.program_id(0) // TILES).to(tl.int64), tl.program_id(0) % TILES
    owner = tl.load(owners_ptr + tl.program_id(1))
    pages_ptr = table_ptr + tl.load(rows_ptr + first_sequence + owner).to(tl.int64) * table_stride
    key_indices = tl.program_id(1) * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
    positions = tl.minimum(
        key_indices - tl.load(key_starts_ptr + owner), tl.load(lengths_ptr + first_sequence + owner) - 1
    )
    slots = tl.load(pages_ptr + positions // PAGE_SIZE).to(tl.int64) * PAGE_SIZE + positions % PAGE_SIZE
    cached_ptr = cache_ptr + slots * (LATENT + ROPE)
    dtype: tl.constexpr = scratch_ptr.dtype.element_ty
    if tl.program_id(0) == 0:
        k_rope = load_columns(cached_ptr + LATENT, ROPE, BLOCK_ROPE).to(dtype)
        store_columns(scratch_ptr + key_indices * ROPE, k_rope, key_indices < keys, ROPE)

    outputs = tile * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    weights_ptr = tl.where(
        outputs < PLAIN,
        w_k_ptr + head * w_k_stride + outputs * LATENT,
        w_v_ptr + head * w_v_stride + tl.minimum(outputs - PLAIN, VALUE - 1) * LATENT,
    )
    result = tl.zeros([BLOCK_KEYS, BLOCK_OUT], tl.float32)
    for start in range(0, LATENT, BLOCK_LATENT):
        columns = start + tl.arange(0, BLOCK_LATENT)[None, :]
        latents = tl.load(cached_ptr[:, None] + columns, columns < LATENT, other=0.0).to(dtype)
        weights = tl.load(weights_ptr[:, None] + columns, columns < LATENT, other=0.0)
        result = tl.dot(latents, tl.trans(weights), result, input_precision="ieee")
    expanded_ptr = scratch_ptr + keys * ROPE + (head * keys + key_indices[:, None]) * (PLAIN + VALUE) + outputs[None, :]
    tl.store(expanded_ptr, result, outputs[None, :] < PLAIN + VALUE)


@triton.jit
def _fold_keys(
    state: tl.tuple,
    q: tl.tensor,
    q_rope: tl.tensor,
    query_positions: tl.tensor,
    expanded_ptr: tl.tensor,
    rotary_ptr: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    scale: tl.tensor,
    PLAIN: tl.constexpr,
    ROPE: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Add the keys at positions `start` to `stop` to the online softmax `state`."""
    for block in range(start, stop, BLOCK_KEYS):
        positions = block + tl.arange(0, BLOCK_KEYS)
        keys_ptr = expanded_ptr + positions * (PLAIN + VALUE)
        k_rope = load_columns(rotary_ptr + positions * ROPE, ROPE, q_rope.shape[1])
        scores = tl.dot(q_rope, tl.trans(k_rope), input_precision="ieee")
        scores = tl.dot(q, tl.trans(load_columns(keys_ptr, PLAIN, q.shape[1])), scores, input_precision="ieee") * scale
        if MASKED:
            scores = tl.where(positions[None, :] <= query_positions[:, None], scores, -float("inf"))
        state = fold(state, scores, load_columns(keys_ptr + PLAIN, VALUE, BLOCK_VALUE))
    return state


@triton.jit(
    do_not_specialize=["first_sequence", "first_token", "keys"],
    do_not_specialize_on_alignment=["lengths_ptr", "query_starts_ptr", "key_starts_ptr"],
)
def attend(
    queries_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    query_starts_ptr: tl.tensor,
    key_starts_ptr: tl.tensor,
    query_stride: tl.tensor,
    out_stride: tl.tensor,
    first_sequence: tl.tensor,
    first_token: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    PLAIN: tl.constexpr,
    ROPE: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK_PLAIN: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Compute causal attention over the expanded keys and values, for one head and one block of a sequence's
    queries.
    """
    head, sequence = tl.program_id(0), first_sequence + tl.program_id(2)
    # The last blocks see the most keys, so they start first.
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * BLOCK_QUERIES
    query_start = tl.load(query_starts_ptr + sequence)
    count = tl.load(query_starts_ptr + sequence + 1) - query_start
    if first >= count:
        return
    length = tl.load(lengths_ptr + sequence)
    indices = first + tl.arange(0, BLOCK_QUERIES)
    token = (query_start - first_token + tl.minimum(indices, count - 1)).to(tl.int64)
    queries_ptr += token * query_stride + head * (PLAIN + ROPE)
    q, q_rope = load_columns(queries_ptr, PLAIN, BLOCK_PLAIN), load_columns(queries_ptr + PLAIN, ROPE, BLOCK_ROPE)

    key_start = tl.load(key_starts_ptr + tl.program_id(2)).to(tl.int64)
    expanded_ptr = scratch_ptr + keys * ROPE + (head * keys + key_start) * (PLAIN + VALUE)
    rotary_ptr = scratch_ptr + key_start * ROPE
    positions, earliest = length - count + indices, length - count + first
    edge = earliest // BLOCK_KEYS * BLOCK_KEYS
    state = _fold_keys(
        empty_state(BLOCK_QUERIES, BLOCK_VALUE), q, q_rope, positions, expanded_ptr, rotary_ptr, 0, edge, scale,
        PLAIN, ROPE, VALUE, BLOCK_VALUE, BLOCK_KEYS, MASKED=False,
    )  # fmt: skip
    _, total, weighted = _fold_keys(
        state, q, q_rope, positions, expanded_ptr, rotary_ptr, edge, tl.minimum(earliest + BLOCK_QUERIES, length),
        scale, PLAIN, ROPE, VALUE, BLOCK_VALUE, BLOCK_KEYS, MASKED=True,
    )  # fmt: skip
    store_columns(out_ptr + token * out_stride + head * VALUE, weighted / total[:, None], indices < count, VALUE)
