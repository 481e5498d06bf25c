"""The Triton kernels that run before and after a MoE layer's grouped GEMMs.

A *pair* is a token and one of its top-k experts. Its index is `token * top_k + choice`.
"""

import triton
import triton.language as tl

from core.api.kernels.launch import await_inputs


@triton.jit(do_not_specialize=["count", "first_expert"])
def sort_pairs(
    experts_ptr: tl.tensor,
    order_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    count: tl.tensor,
    first_expert: tl.tensor,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sort this rank's token-expert pairs by expert into `order`, and split them into `(expert, start, stop)` tiles.

    Each program handles one expert, independently of the others, because tiles are numbered as if each expert had one
    more tile than it fills. There are `count // BLOCK_TOKENS + experts` tiles, and the spare ones are empty.
    """
    await_inputs(BRIEF=True)
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    earlier, own = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
    for block in range(0, count, BLOCK):
        chosen = tl.load(experts_ptr + block + lanes, block + lanes < count, other=-1) - first_expert
        earlier += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
        own += (chosen == expert).to(tl.int32)
    start = tl.sum(earlier)
    stop = start + tl.sum(own)

    offsets = start + tl.cumsum(own) - own  # Each lane fills its own contiguous range of `order`.
    for block in range(0, count, BLOCK):
        is_own = tl.load(experts_ptr + block + lanes, block + lanes < count, other=-1) - first_expert == expert
        tl.store(order_ptr + offsets, block + lanes, is_own)
        offsets += is_own.to(tl.int32)

    first_tile = start // BLOCK_TOKENS + expert
    last_tile = tl.where(expert == tl.num_programs(0) - 1, count, stop) // BLOCK_TOKENS + expert
    for block in range(first_tile, last_tile + 1, 128):
        tiles = block + tl.arange(0, 128)
        tl.store(tiles_ptr + 3 * tiles, expert, tiles <= last_tile)
        tl.store(tiles_ptr + 3 * tiles + 1, start + (tiles - first_tile) * BLOCK_TOKENS, tiles <= last_tile)
        tl.store(tiles_ptr + 3 * tiles + 2, stop, tiles <= last_tile)


@triton.jit(do_not_specialize=["first_expert"])
def sum_pairs(
    pairs_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    first_expert: tl.tensor,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SHARDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sum the outputs of each token's `TOP_K` token-expert pairs. If `SHARDED`, skip the experts of other ranks."""
    await_inputs(BRIEF=True)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(TOP_K):
        pair, written = token * TOP_K + choice, columns < WIDTH
        if SHARDED:
            expert = tl.load(experts_ptr + pair) - first_expert
            written &= (expert >= 0) & (expert < EXPERTS)
        total += tl.load(pairs_ptr + pair * WIDTH + columns, written, other=0.0)
    tl.store(out_ptr + token * WIDTH + columns, total, columns < WIDTH)
