"""Triton kernels for absorbed MLA: `w_k` is folded into the queries, so all heads attend directly to the latents."""

import triton
import triton.language as tl

from core.api.kernels.launch import await_inputs
from core.backends.triton.attention.columns import load_columns, store_columns
from core.backends.triton.attention.softmax import NO_SCORE
from core.backends.triton.attention.trees import tree_allows


@triton.jit(
    do_not_specialize=["table_stride", "first_sequence", "first_token", "tokens", "heads", "span"],
    do_not_specialize_on_alignment=["rows_ptr", "lengths_ptr", "query_starts_ptr"],
)
def attend(
    absorbed_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    log_totals_ptr: tl.tensor,
    table_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    query_starts_ptr: tl.tensor,
    query_stride: tl.tensor,
    table_stride: tl.tensor,
    first_sequence: tl.tensor,
    first_token: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    tree_ptr: tl.tensor,
    span: tl.tensor,
    scale: tl.tensor,
    PLAIN: tl.constexpr,
    ROPE: tl.constexpr,
    LATENT: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
    BLOCK_LATENT: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Attend a block of one sequence's (query, head) pairs to one split of its keys (split-KV).

    `absorbed` is `[heads, tokens, LATENT]`, and the output `parts` is `[heads, tokens, splits, LATENT]`. `log_totals`
    receives each split's log-sum-exp, for the merge. If `query_starts` is None, each sequence has one query.
    """
    await_inputs(BRIEF=True)
    first, split, splits = tl.program_id(0) * BLOCK_PAIRS, tl.program_id(1), tl.num_programs(1)
    sequence = first_sequence + tl.program_id(2)
    if query_starts_ptr is None:
        query_start, count = sequence, 1
    else:
        query_start = tl.load(query_starts_ptr + sequence)
        count = tl.load(query_starts_ptr + sequence + 1) - query_start
        if first >= count * heads:
            return
    length = tl.load(lengths_ptr + sequence)
    pages_ptr = table_ptr + tl.load(rows_ptr + sequence).to(tl.int64) * table_stride
    pairs = first + tl.arange(0, BLOCK_PAIRS)
    indices, head = tl.minimum(pairs // heads, count - 1), pairs % heads
    token = (query_start - first_token + indices).to(tl.int64)
    q = load_columns(absorbed_ptr + (head * tokens + token) * LATENT, LATENT, BLOCK_LATENT)
    q_rope = load_columns(queries_ptr + token * query_stride + head * (PLAIN + ROPE) + PLAIN, ROPE, BLOCK_ROPE)

    seen = tl.minimum(length - count + (first + BLOCK_PAIRS - 1) // heads + 1, length)
    split_size = tl.cdiv(seen, splits * BLOCK_KEYS) * BLOCK_KEYS
    stop = tl.minimum((split + 1) * split_size, seen)
    # Tiles are [keys, pairs], because Hopper's MMA needs 64 rows but as few as 8 columns.
    row_max = tl.full([BLOCK_PAIRS], NO_SCORE, tl.float32)
    totals = tl.zeros([BLOCK_KEYS, BLOCK_PAIRS], tl.float32)
    weighted = tl.zeros([BLOCK_LATENT, BLOCK_PAIRS], tl.float32)
    for block in range(split * split_size, stop, BLOCK_KEYS):
        positions = block + tl.arange(0, BLOCK_KEYS)
        cached = tl.minimum(positions, stop - 1)  # Past the end, the last key is read again, and masked below.
        slots = tl.load(pages_ptr + cached // PAGE_SIZE).to(tl.int64) * PAGE_SIZE + cached % PAGE_SIZE
        keys_ptr = cache_ptr + slots * (LATENT + ROPE)
        latents = load_columns(keys_ptr, LATENT, BLOCK_LATENT).to(q.dtype)
        k_rope = load_columns(keys_ptr + LATENT, ROPE, BLOCK_ROPE).to(q.dtype)
        scores = tl.dot(k_rope, tl.trans(q_rope), input_precision="ieee")
        scores = tl.dot(latents, tl.trans(q), scores, input_precision="ieee") * scale
        scores = tl.where(positions[:, None] <= (length - count + indices)[None, :], scores, -float("inf"))
        if tree_ptr is not None:
            allowed = tree_allows(tree_ptr + token[None, :] * span, positions[:, None] - (length - span), span)
            scores = tl.where(allowed, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 0))
        weights = tl.exp2(scores - new_max[None, :])
        decay = tl.exp2(row_max - new_max)[None, :]
        totals = totals * decay + weights  # The sum over keys crosses warps, so it is done after the loop.
        weighted = tl.dot(tl.trans(latents), weights.to(q.dtype), weighted * decay, input_precision="ieee")
        row_max = new_max

    total = tl.sum(totals, 0)
    total = tl.where(total == 0, 1.0, total)
    # The merge multiplies other sequences' parts by zero, so keep a NaN out of `parts` and only in the total.
    attended = tl.where(total[None, :] > 0, weighted / total[None, :], 0.0)
    results, real = (head * tokens + token) * splits + split, pairs < count * heads
    store_columns(parts_ptr + results * LATENT, tl.trans(attended.to(q.dtype)), real, LATENT)
    tl.store(log_totals_ptr + results, row_max + tl.log2(total), real)


@triton.jit(do_not_specialize=["tokens", "splits"])
def merge_and_project(
    parts_ptr: tl.tensor,
    log_totals_ptr: tl.tensor,
    w_v_ptr: tl.tensor,
    out_ptr: tl.tensor,
    w_v_stride: tl.tensor,
    out_stride: tl.tensor,
    tokens: tl.tensor,
    splits: tl.tensor,
    LATENT: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_LATENT: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
) -> None:
    """Merge the KV splits and multiply by `w_v`, for a block of one head's outputs.

    A program handles as many tokens as have their splits in `BLOCK_PARTS`. The merge is a matmul with a block-diagonal
    matrix of weights, so one compiled kernel handles any number of splits.
    """
    await_inputs(BRIEF=True)
    head, per_block = tl.program_id(2).to(tl.int64), BLOCK_PARTS // splits
    first = tl.program_id(1) * per_block
    count = tl.minimum(per_block, tokens - first)
    lanes = tl.arange(0, BLOCK_PARTS)
    parts = (head * tokens + first) * splits + tl.minimum(lanes, count * splits - 1)
    own = lanes[:, None] == (lanes // splits)[None, :]
    log_totals = tl.where(own, tl.load(log_totals_ptr + parts)[None, :], 2 * NO_SCORE)
    mixture = tl.exp2(log_totals - tl.max(log_totals, 1)[:, None])
    mixture = (mixture / tl.sum(mixture, 1)[:, None]).to(parts_ptr.dtype.element_ty)

    values = tl.program_id(0) * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE)
    w_v_ptr += head * w_v_stride + tl.minimum(values, VALUE - 1) * LATENT
    out = tl.zeros([BLOCK_PARTS, BLOCK_VALUE], tl.float32)
    for start in range(0, LATENT, BLOCK_LATENT):
        columns = start + tl.arange(0, BLOCK_LATENT)[None, :]
        attended = tl.load(parts_ptr + parts[:, None] * LATENT + columns, columns < LATENT, other=0.0)
        w_v = tl.load(w_v_ptr[:, None] + columns, columns < LATENT, other=0.0)
        merged = tl.dot(mixture, attended, input_precision="ieee").to(w_v.dtype)
        out = tl.dot(merged, tl.trans(w_v), out, input_precision="ieee")
    out_ptr += (first + lanes).to(tl.int64)[:, None] * out_stride + head * VALUE + values[None, :]
    tl.store(out_ptr, out, (lanes < count)[:, None] & (values < VALUE)[None, :])


@triton.jit(do_not_specialize=["splits"])
def merge_and_project_few(
    parts_ptr: tl.tensor,
    log_totals_ptr: tl.tensor,
    w_v_ptr: tl.tensor,
    out_ptr: tl.tensor,
    w_v_stride: tl.tensor,
    out_stride: tl.tensor,
    splits: tl.tensor,
    LATENT: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_LATENT: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
) -> None:
    """Merge the KV splits and multiply by `w_v` for very few tokens, without tensor cores.

    Each program handles one token, and loads `w_v` before the PDL wait.
    """
    token, head = tl.program_id(1), tl.program_id(2).to(tl.int64)
    values, columns = tl.program_id(0) * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE), tl.arange(0, BLOCK_LATENT)[None, :]
    w_v_ptr += head * w_v_stride + tl.minimum(values, VALUE - 1) * LATENT
    w_v = tl.load(w_v_ptr[:, None] + columns, columns < LATENT, other=0.0)
    await_inputs(BRIEF=True)

    lanes = tl.arange(0, BLOCK_PARTS)
    parts, real = (head * tl.num_programs(1) + token) * splits + lanes, lanes < splits
    log_totals = tl.load(log_totals_ptr + parts, real, other=2 * NO_SCORE)
    attended = tl.load(parts_ptr + parts[:, None] * LATENT + columns, real[:, None] & (columns < LATENT), other=0.0)
    mixture = tl.exp2(log_totals - tl.max(log_totals))
    merged = tl.sum(attended * mixture[:, None], 0)
    out = tl.sum(w_v * merged[None, :], 1) / tl.sum(mixture)
    tl.store(out_ptr + token * out_stride + head * VALUE + values, out, values < VALUE)
