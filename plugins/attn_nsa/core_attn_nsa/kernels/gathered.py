"""Triton kernels for gathered attention: absorbed queries attend directly to their top-k latents."""

import triton
import triton.language as tl

from core.api.kernels.attention import NO_SCORE
from core.api.kernels.launch import await_inputs
from core_attn_nsa.kernels.common import load_latents


@triton.jit(do_not_specialize=["chain"])
def attend(
    absorbed_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    latents_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    rotary_ptr: tl.tensor,
    picks_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    log_totals_ptr: tl.tensor,
    query_stride: tl.tensor,
    chain: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    PLAIN: tl.constexpr,
    TOPK: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    LATENT_STRIDE: tl.constexpr,
    ROTARY_STRIDE: tl.constexpr,
    SHARED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Attend a block of one query's heads to one split of its top-k slots (split-KV).

    `absorbed` is `[HEADS, tokens, LATENT]`, and the output `parts` is `[HEADS, tokens, splits, LATENT]`. `log_totals`
    receives each split's log-sum-exp, for `merge`.

    In a `chain` of queries that select every position they see, each query's slots are a prefix of the next one's. With
    `SHARED`, a program handles the heads of such a chain together, and reads their latents once. Without `SHARED`, it
    skips those chains.
    """
    await_inputs(BRIEF=True)
    together = chain if SHARED else 1
    blocks = (together * HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    first, tokens = tl.program_id(0) // blocks * together, tl.num_programs(0) // blocks * together
    last = (first + together - 1).to(tl.int64)
    count = tl.load(counts_ptr + last)
    if ((chain > 1) & (tl.load(counts_ptr + (first // chain + 1) * chain - 1) < TOPK)) != SHARED:
        return
    split, splits = tl.program_id(1), tl.num_programs(1)
    lanes = tl.program_id(0) % blocks * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    real, lanes = lanes < together * HEADS, tl.minimum(lanes, together * HEADS - 1)
    token, heads = (first + lanes // HEADS).to(tl.int64), lanes % HEADS
    dims, rope_dims = tl.arange(0, LATENT)[None, :], tl.arange(0, ROPE)[None, :]
    pairs = heads.to(tl.int64) * tokens + token
    q = tl.load(absorbed_ptr + pairs[:, None] * LATENT + dims)
    q_rope = tl.load(queries_ptr + (token * query_stride + heads * (PLAIN + ROPE))[:, None] + PLAIN + rope_dims)

    split_size = tl.cdiv(count, splits * BLOCK_KEYS) * BLOCK_KEYS
    stop = tl.minimum((split + 1) * split_size, count)
    stops = tl.minimum(stop, tl.load(counts_ptr + token))[None, :] if SHARED else stop
    # Tiles are [keys, heads], because Hopper's MMA needs 64 rows and a rank may have only 16 heads.
    row_max = tl.full([BLOCK_HEADS], NO_SCORE, tl.float32)
    totals = tl.zeros([BLOCK_KEYS, BLOCK_HEADS], tl.float32)
    weighted = tl.zeros([LATENT, BLOCK_HEADS], tl.float32)
    for block in range(split * split_size, stop, BLOCK_KEYS):
        indices = block + tl.arange(0, BLOCK_KEYS)
        slots = tl.load(picks_ptr + last * TOPK + tl.minimum(indices, stop - 1)).to(tl.int64)
        latents = load_latents(latents_ptr, scales_ptr, slots, q.dtype, LATENT, LATENT_STRIDE)
        rotary = tl.load(rotary_ptr + slots[:, None] * ROTARY_STRIDE + rope_dims)
        scores = tl.dot(rotary, tl.trans(q_rope), input_precision="ieee")
        scores = tl.dot(latents, tl.trans(q), scores, input_precision="ieee") * scale
        scores = tl.where(indices[:, None] < stops, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 0))
        weights, decay = tl.exp2(scores - new_max[None, :]), tl.exp2(row_max - new_max)[None, :]
        totals = totals * decay + weights  # The sum over keys crosses warps, so it is done after the loop.
        weighted = tl.dot(tl.trans(latents), weights.to(q.dtype), weighted * decay, input_precision="ieee")
        row_max = new_max

    total = tl.sum(totals, 0)
    total = tl.where(total > 0, total, 1.0)
    results = pairs * splits + split
    attended = tl.trans((weighted / total[None, :]).to(q.dtype))
    tl.store(parts_ptr + results[:, None] * LATENT + dims, attended, real[:, None])
    tl.store(log_totals_ptr + results, row_max + tl.log2(total), real)
