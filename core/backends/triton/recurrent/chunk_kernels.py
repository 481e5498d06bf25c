"""The Triton prefill kernels that work on all chunks in parallel, and prepare them for `scan_kernel`.

Each sequence is cut into chunks from its first token in the step. Sequence `i` numbers its chunks from
`query_starts[i] // CHUNK + i`. That leaves a few numbers unused, but needs no table from the host.

A dot's `input_precision` affects only float32 operands. Three TF32 products are about as precise as one in float32,
which would spill kilobytes of registers.
"""

import triton
import triton.language as tl

from core.api.kernels.launch import await_inputs, prefetch
from core.backends.triton.recurrent.conv import convolve, load_taps, ring_of, store_window
from core.backends.triton.recurrent.gates import decay, gates, inverse_length, load_rates


@triton.jit
def _find_chunk(chunk: tl.tensor, starts_ptr: tl.tensor, sequences: tl.tensor, CHUNK: tl.constexpr) -> tl.tuple:
    """Return a chunk's sequence, that sequence's first token and token count, and how many tokens precede the chunk."""
    low, high = tl.zeros_like(sequences), sequences
    while high - low > 1:
        middle = (low + high) // 2
        is_reached = tl.load(starts_ptr + middle) // CHUNK + middle <= chunk
        low, high = tl.where(is_reached, middle, low), tl.where(is_reached, high, middle)
    start = tl.load(starts_ptr + low)
    return low, start.to(tl.int64), tl.load(starts_ptr + low + 1) - start, (chunk - start // CHUNK - low) * CHUNK


@triton.jit(do_not_specialize=["inputs_stride", "sources_ptr", "prefixes_ptr", "starts_ptr", "sequences"])
def convolve_chunks(
    inputs_ptr: tl.tensor,
    inputs_stride: tl.tensor,
    taps_ptr: tl.tensor,
    rings_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    prefixes_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    sequences: tl.tensor,
    mixed_ptr: tl.tensor,
    SHAPE: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    """Convolve `key_dim` channels of a chunk into `mixed`: one query head, one key head, or as many values."""
    PARTS: tl.constexpr = (SHAPE.channels + SHAPE.key_dim - 1) // SHAPE.key_dim
    part, chunk = tl.program_id(0) % PARTS, tl.program_id(0) // PARTS
    sequence, start, count, before = _find_chunk(chunk, starts_ptr, sequences, CHUNK)
    prefix, source = tl.load(prefixes_ptr + sequence), tl.load(sources_ptr + sequence)
    # Queries and keys are adjacent in either order, and come first in the numbering of parts.
    is_value, columns = part >= 2 * SHAPE.key_heads, tl.arange(0, SHAPE.key_block)[None, :]
    first_value = SHAPE.v_start + (part - 2 * SHAPE.key_heads) * SHAPE.key_dim
    first_key = (SHAPE.q_start if SHAPE.is_delta else SHAPE.k_start) + part * SHAPE.key_dim
    first_channel = tl.multiple_of(tl.where(is_value, first_value, first_key), tl.constexpr(SHAPE.vector))
    channels, live = first_channel + columns, columns < SHAPE.key_dim
    if SHAPE.channels % SHAPE.key_dim:
        live &= (channels < SHAPE.v_start + SHAPE.heads * SHAPE.value_dim) | ~is_value
    # Load the weights in the shape of a tile, so that each thread gets those of its own channels.
    taps = load_taps(taps_ptr, tl.broadcast_to(channels, [BLOCK_TOKENS, columns.shape[1]]), live, SHAPE)
    await_inputs()

    stride = inputs_stride * SHAPE.vector
    inputs_ptr += start * stride
    # The loop has few loads in flight, so ask for the whole chunk first.
    lines = tl.minimum(first_channel + tl.arange(0, (SHAPE.key_block + 63) // 64) * 64, SHAPE.channels - 1)
    rows = tl.minimum(before + tl.arange(0, CHUNK), count - 1).to(tl.int64)
    prefetch(inputs_ptr + rows[:, None] * stride + lines[None, :])
    for first in range(before, tl.minimum(before + CHUNK, count), BLOCK_TOKENS):
        indices = first + tl.arange(0, BLOCK_TOKENS)[:, None]
        inside = live & (indices < count)
        if first == 0:
            history = ring_of(rings_ptr, source, SHAPE), prefix, inputs_ptr, stride
            x = convolve(history, taps, prefix + indices, channels, inside, SHAPE)
        else:
            x = convolve((None, 0, inputs_ptr, stride), taps, indices, channels, inside, SHAPE)
        if SHAPE.is_delta:
            scale = inverse_length(tl.sum(x * x, 1, keep_dims=True))
            x *= tl.where(is_value, 1.0, scale * tl.where(part < SHAPE.key_heads, SHAPE.key_dim**-0.5, 1.0))
        tl.store(mixed_ptr + (start + indices) * SHAPE.channels + channels, x, inside)


@triton.jit
def _invert(lower: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """Return the inverse of `I - lower`, for a strictly lower triangular matrix of `2**LEVELS` rows.

    Each level doubles the size of the inverted diagonal blocks, by `X₂₁ = X₂₂ A₂₁ X₁₁`. With the delta rule, no entry
    of these products exceeds 1, so float16 holds them. A power series would cancel huge terms when keys are alike.
    """
    rows, columns = tl.arange(0, lower.shape[0])[:, None], tl.arange(0, lower.shape[0])[None, :]
    apart = rows ^ columns
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, lower, 0.0)).to(lower.dtype)
    for level in tl.static_range(1, LEVELS):
        is_corner = (rows >> level) ^ 1 == columns >> level
        corners = tl.where(is_corner, tl.dot(inverse, lower, input_precision="tf32x3"), 0.0)
        inverse += tl.dot(corners.to(lower.dtype), inverse, input_precision="tf32x3").to(lower.dtype)
    return inverse


@triton.jit
def _store_windows(
    history: tl.tuple, ring_ptr: tl.tensor, length: tl.tensor, key_head: tl.tensor, SHAPE: tl.constexpr
) -> None:
    """Store this key head's equal share of the channels of the convolution's window."""
    SHARE: tl.constexpr = SHAPE.channels // SHAPE.key_heads
    for first in range(0, SHARE, 1024):
        columns = first + tl.arange(0, 1024)
        store_window(history, ring_ptr, length, key_head * SHARE + columns, columns < SHARE, SHAPE)


@triton.jit(
    do_not_specialize=[
        *("inputs_stride", "dt_ptr", "dt_stride", "beta_ptr", "beta_stride", "slots_ptr", "sources_ptr"),
        *("prefixes_ptr", "starts_ptr", "sequences", "lengths_ptr", "targets_ptr", "snapshots"),
    ]
)
def solve_chunks(
    inputs_ptr: tl.tensor,
    inputs_stride: tl.tensor,
    dt_ptr: tl.tensor,
    dt_stride: tl.tensor,
    beta_ptr: tl.tensor,
    beta_stride: tl.tensor,
    rates_ptr: tl.tensor,
    rings_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    prefixes_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    sequences: tl.tensor,
    lengths_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    snapshots: tl.tensor,
    mixed_ptr: tl.tensor,
    matrices_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    SHAPE: tl.constexpr,
    CHUNK: tl.constexpr,
    LEVELS: tl.constexpr,
) -> None:
    """Compute all that a chunk needs and that does not depend on the state, for the heads of one key head.

    `matrices` is `[tokens, heads, 1 or 2, CHUNK]`, and gets each token's row of the `P` and `T` of `scan_kernel`.
    `decays` is `[chunks, heads, 2, CHUNK]`, and gets its `a` and `b`.

    This kernel also stores the convolution's new windows, since `convolve_chunks` has finished reading the old ones.
    """
    key_head, chunk = tl.program_id(0) % SHAPE.key_heads, tl.program_id(0) // SHAPE.key_heads
    sequence, start, count, before = _find_chunk(chunk, starts_ptr, sequences, CHUNK)
    await_inputs()
    if before >= count:
        return
    index, columns = tl.arange(0, CHUNK), tl.arange(0, SHAPE.key_block)[None, :]
    tokens, real = start + before + index, before + index < count
    heads_ptr = mixed_ptr + tokens[:, None] * SHAPE.channels + key_head * SHAPE.key_dim + columns
    q = tl.load(heads_ptr + SHAPE.q_start, real[:, None] & (columns < SHAPE.key_dim), other=0.0)
    k = tl.load(heads_ptr + SHAPE.k_start, real[:, None] & (columns < SHAPE.key_dim), other=0.0)
    scores = tl.where(index[:, None] >= index[None, :], tl.dot(q, tl.trans(k), input_precision="tf32x3"), 0.0)
    if SHAPE.is_delta:
        overlaps = tl.where(index[:, None] > index[None, :], tl.dot(k, tl.trans(k), input_precision="tf32x3"), 0.0)

    WIDTH: tl.constexpr = 2 * CHUNK if SHAPE.is_delta else CHUNK
    for member in range(SHAPE.group_size):
        head = key_head * SHAPE.group_size + member
        dt = tl.load(dt_ptr + tokens * dt_stride + head, real, other=0.0)
        beta = tl.load(beta_ptr + tokens * beta_stride + head, real, other=0.0)
        rates = load_rates(rates_ptr, head, SHAPE)
        log_decays, strengths = gates(dt, beta, rates, SHAPE)
        log_decays = tl.where(real, log_decays, 0.0)
        # Only differences that are at most 0 are exponentiated, so nothing overflows.
        totals = tl.cumsum(log_decays, 0)
        between = decay(tl.minimum(totals[:, None] - totals[None, :], 0.0))
        until_end = decay(tl.min(totals, 0) - totals)

        rows_ptr = matrices_ptr + (tokens[:, None] * SHAPE.heads + head) * WIDTH + index[None, :]
        if SHAPE.is_delta:
            tl.store(rows_ptr, scores * between, real[:, None])
            lower = -strengths[:, None] * overlaps * between
            inverse = _invert(lower if k.dtype == tl.float32 else lower.to(tl.float16), LEVELS)
            tl.store(rows_ptr + CHUNK, inverse.to(tl.float32) * strengths[None, :], real[:, None])
        else:
            skip = tl.where(index[:, None] == index[None, :], rates[2], 0.0)
            tl.store(rows_ptr, scores * between * strengths[None, :] + skip, real[:, None])
            until_end *= strengths
        own_ptr = decays_ptr + (chunk.to(tl.int64) * SHAPE.heads + head) * (2 * CHUNK) + index
        tl.store(own_ptr, decay(totals))
        tl.store(own_ptr + CHUNK, until_end)

    prefix, stride = tl.load(prefixes_ptr + sequence), inputs_stride * SHAPE.vector
    history = ring_of(rings_ptr, tl.load(sources_ptr + sequence), SHAPE), prefix, inputs_ptr + start * stride, stride
    length = prefix + tl.minimum(before + CHUNK, count)
    for snapshot in range(sequence * snapshots, (sequence + 1) * snapshots):
        if tl.load(lengths_ptr + snapshot) == length:
            _store_windows(history, ring_of(rings_ptr, tl.load(targets_ptr + snapshot), SHAPE), length, key_head, SHAPE)
    if before + CHUNK >= count:
        _store_windows(history, ring_of(rings_ptr, tl.load(slots_ptr + sequence), SHAPE), length, key_head, SHAPE)
