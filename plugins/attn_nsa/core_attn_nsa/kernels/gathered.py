"""Attention to the picked latents themselves, by queries that have absorbed `w_k`."""

import triton
import triton.language as tl

from core.api.kernels.launch import await_inputs
from core_attn_nsa.kernels.common import NO_SCORE, load_latents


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
    """One program takes a block of a query's heads, and one split of its picks.

    `absorbed` is `[HEADS, tokens, LATENT]`, `parts` is `[HEADS, tokens, splits, LATENT]`, and `log_totals` says how
    to weigh the splits.

    In a `chain` of queries that pick all they see, each one's picks begin the next one's. With `SHARED`, a program
    takes the heads of such a chain together, and reads their latents once. Without it, it skips those chains.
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
    dims, turned = tl.arange(0, LATENT)[None, :], tl.arange(0, ROPE)[None, :]
    pairs = heads.to(tl.int64) * tokens + token
    q = tl.load(absorbed_ptr + pairs[:, None] * LATENT + dims)
    q_rope = tl.load(queries_ptr + (token * query_stride + heads * (PLAIN + ROPE))[:, None] + PLAIN + turned)

    share = tl.cdiv(count, splits * BLOCK_KEYS) * BLOCK_KEYS
    stop = tl.minimum((split + 1) * share, count)
    stops = tl.minimum(stop, tl.load(counts_ptr + token))[None, :] if SHARED else stop
    # Keys run down the tiles: Hopper's matrix instruction wants 64 rows, and one rank may have only 16 heads.
    peak = tl.full([BLOCK_HEADS], NO_SCORE, tl.float32)
    totals = tl.zeros([BLOCK_KEYS, BLOCK_HEADS], tl.float32)
    weighted = tl.zeros([LATENT, BLOCK_HEADS], tl.float32)
    for block in range(split * share, stop, BLOCK_KEYS):
        places = block + tl.arange(0, BLOCK_KEYS)
        slots = tl.load(picks_ptr + last * TOPK + tl.minimum(places, stop - 1)).to(tl.int64)
        latents = load_latents(latents_ptr, scales_ptr, slots, q.dtype, LATENT, LATENT_STRIDE)
        rotary = tl.load(rotary_ptr + slots[:, None] * ROTARY_STRIDE + turned)
        scores = tl.dot(rotary, tl.trans(q_rope), input_precision="ieee")
        scores = tl.dot(latents, tl.trans(q), scores, input_precision="ieee") * scale
        scores = tl.where(places[:, None] < stops, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 0))
        shares, decay = tl.exp2(scores - new_peak[None, :]), tl.exp2(peak - new_peak)[None, :]
        totals = totals * decay + shares  # Summing over the keys crosses warps, so it waits for the end.
        weighted = tl.dot(tl.trans(latents), shares.to(q.dtype), weighted * decay, input_precision="ieee")
        peak = new_peak

    total = tl.sum(totals, 0)
    total = tl.where(total > 0, total, 1.0)
    results = pairs * splits + split
    attended = tl.trans((weighted / total[None, :]).to(q.dtype))
    tl.store(parts_ptr + results[:, None] * LATENT + dims, attended, real[:, None])
    tl.store(log_totals_ptr + results, peak + tl.log2(total), real)


@triton.jit(do_not_specialize=["splits"])
def merge(
    parts_ptr: tl.tensor,
    log_totals_ptr: tl.tensor,
    merged_ptr: tl.tensor,
    splits: tl.tensor,
    LATENT: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
) -> None:
    """One program takes one head of one query."""
    await_inputs(BRIEF=True)
    pair, lanes, dims = tl.program_id(0).to(tl.int64), tl.arange(0, MOST_SPLITS), tl.arange(0, LATENT)
    own = pair * splits + lanes
    log_totals = tl.load(log_totals_ptr + own, lanes < splits, other=NO_SCORE)
    shares = tl.exp2(log_totals - tl.max(log_totals))
    parts = tl.load(parts_ptr + own[:, None] * LATENT + dims[None, :], lanes[:, None] < splits, other=0.0)
    tl.store(merged_ptr + pair * LATENT + dims, tl.sum(parts.to(tl.float32) * shares[:, None], 0) / tl.sum(shares))
