"""Triton kernels that advance a state one token at a time: decode, verify and commit.

A program keeps `ROWS` rows of one head's state in registers. Its tile is `[ROWS, pieces, 32]`, with each row cut into
pieces of one cache line, so that a sum along a row needs 3 warp shuffles for every 16 values instead of 5 for every 4.
"""

import triton
import triton.language as tl

from core.api.kernels.launch import await_inputs, prefetch
from core.backends.triton.recurrent.conv import convolve, load_input, load_taps, ring_of, ring_row, store_window
from core.backends.triton.recurrent.gates import gated_norm, gates, inverse_length, load_rates


@triton.jit
def _own_rows(SHAPE: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    """Return this program's head, and the first of its rows."""
    PARTS: tl.constexpr = (SHAPE.value_dim + ROWS - 1) // ROWS
    return tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * ROWS


@triton.jit
def _state_tile(head: tl.tensor, first_row: tl.tensor, SHAPE: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    """Return the offsets in a slot of this program's part of the state, and which of them exist."""
    PIECE: tl.constexpr = 32 if SHAPE.key_block > 32 else SHAPE.key_block
    columns = tl.arange(0, SHAPE.key_block // PIECE)[None, :, None] * PIECE + tl.arange(0, PIECE)[None, None, :]
    rows = first_row + tl.arange(0, ROWS)[:, None, None]
    offsets = (head * SHAPE.value_dim + rows) * SHAPE.key_dim + columns
    return offsets, (rows < SHAPE.value_dim) & (columns < SHAPE.key_dim)


@triton.jit
def _own_channels(head: tl.tensor, first_row: tl.tensor, SHAPE: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    """Return the channels of this program's query, key and values, as one vector so that threads share the work.

    Also returns which of them exist, and which of them this program alone may store.
    """
    KEYS: tl.constexpr = SHAPE.key_block
    index = tl.arange(0, 4 * KEYS if ROWS <= 2 * KEYS else 2 * ROWS)
    is_value, column, row = index >= 2 * KEYS, index % KEYS, first_row + index - 2 * KEYS
    shared = tl.where(index < KEYS, SHAPE.q_start, SHAPE.k_start) + head // SHAPE.group_size * SHAPE.key_dim + column
    channels = tl.where(is_value, SHAPE.v_start + head * SHAPE.value_dim + row, shared)
    live = tl.where(is_value, (index < 2 * KEYS + ROWS) & (row < SHAPE.value_dim), column < SHAPE.key_dim)
    return channels, live, live & (is_value | ((head % SHAPE.group_size == 0) & (first_row == 0)))


@triton.jit
def _mix(
    history: tl.tuple, taps: tl.tuple, position: tl.tensor, channels: tl.tensor, live: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """Convolve `_own_channels` at one position, and normalize the query and the key if the variant does."""
    mixed = convolve(history, taps, position, channels, live, SHAPE)
    if SHAPE.is_delta:
        parts = tl.reshape(mixed, [mixed.shape[0] // SHAPE.key_block, SHAPE.key_block])
        scales = tl.where(tl.arange(0, parts.shape[0]) < 2, inverse_length(tl.sum(parts * parts, 1)), 1.0)
        mixed = tl.reshape(parts * scales[:, None], mixed.shape)
    return mixed


@triton.jit
def _key_vector(mixed: tl.tensor, START: tl.constexpr, state: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Take the query or the key from `mixed`, in a shape that broadcasts over the state's rows."""
    x = tl.gather(mixed, START + tl.arange(0, SHAPE.key_block), 0)
    return tl.reshape(x, [state.shape[1], state.shape[2]])[None, :, :]


@triton.jit
def _sum_rows(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(tile, 1), 1)


@triton.jit
def _advance(
    state: tl.tensor, mixed: tl.tensor, log_decay: tl.tensor, strength: tl.tensor, SHAPE: tl.constexpr
) -> tl.tuple:
    """Return the state after one token, and that token's values."""
    k = _key_vector(mixed, SHAPE.key_block, state, SHAPE)
    v = tl.gather(mixed, 2 * SHAPE.key_block + tl.arange(0, state.shape[0]), 0)
    state *= tl.exp(log_decay)
    update = v - _sum_rows(state * k) if SHAPE.is_delta else v
    return state + (strength * update)[:, None, None] * k, v


@triton.jit(
    do_not_specialize=[
        *("inputs_stride", "z_stride", "dt_ptr", "dt_stride", "beta_ptr", "beta_stride"),
        *("drafts_ptr", "slots_ptr", "prefixes_ptr", "count"),
    ]
)
def step(
    inputs_ptr: tl.tensor,
    inputs_stride: tl.tensor,
    z_ptr: tl.tensor,
    z_stride: tl.tensor,
    dt_ptr: tl.tensor,
    dt_stride: tl.tensor,
    beta_ptr: tl.tensor,
    beta_stride: tl.tensor,
    taps_ptr: tl.tensor,
    rates_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    rings_ptr: tl.tensor,
    states_ptr: tl.tensor,
    drafts_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    prefixes_ptr: tl.tensor,
    out_ptr: tl.tensor,
    count: tl.tensor,
    SHAPE: tl.constexpr,
    ROWS: tl.constexpr,
    VERIFY: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> None:
    """Decode one token of a sequence, or with `VERIFY` run `count` of them and keep their inputs instead of the state.

    `NORMALIZE` also applies the gated norm, which must then span this program's rows alone. Padding rows start from
    zeros and store nothing in their slot, so they cost no bandwidth and cannot race.
    """
    head, first_row = _own_rows(SHAPE, ROWS)
    sequence = tl.program_id(1)
    slot = tl.load(slots_ptr + sequence).to(tl.int64)
    prefix = tl.where(slot > 0, tl.load(prefixes_ptr + sequence), 0)
    offsets, inside = _state_tile(head, first_row, SHAPE, ROWS)
    channels, live, owned = _own_channels(head, first_row, SHAPE, ROWS)
    rows = first_row + tl.arange(0, ROWS)
    features, has_row = head * SHAPE.value_dim + rows, rows < SHAPE.value_dim
    states_ptr += slot * (SHAPE.heads * SHAPE.value_dim * SHAPE.key_dim)
    ring_ptr = ring_of(rings_ptr, slot, SHAPE)

    # While the input projection still runs, fetch the weights, and bring the state and the ring into L2.
    lines = first_row * SHAPE.key_dim + tl.arange(0, ROWS * SHAPE.key_block // 32) * 32
    HEAD_SIZE: tl.constexpr = SHAPE.value_dim * SHAPE.key_dim
    prefetch(states_ptr + head * HEAD_SIZE + tl.minimum(lines, HEAD_SIZE - 1))
    for age in tl.static_range(1, tl.constexpr(SHAPE.conv_width)):
        prefetch(ring_row(ring_ptr, prefix - age, SHAPE) + tl.where(live, channels, 0))
    taps, rates = load_taps(taps_ptr, channels, live, SHAPE), load_rates(rates_ptr, head, SHAPE)
    if NORMALIZE:
        weight = tl.load(norm_ptr + rows, has_row, other=0.0)
    await_inputs(BRIEF=True)

    state = tl.load(states_ptr + offsets, inside & (prefix > 0), other=0.0).to(tl.float32)
    tokens = count if VERIFY else 1
    first = sequence.to(tl.int64) * tokens
    stride = inputs_stride * SHAPE.vector
    history = ring_ptr, prefix, inputs_ptr + first * stride, stride
    for index in range(tokens):
        token, position = first + index, prefix + index
        dt, beta = tl.load(dt_ptr + token * dt_stride + head), tl.load(beta_ptr + token * beta_stride + head)
        if NORMALIZE:
            z = tl.load(z_ptr + token * z_stride * SHAPE.vector + features, has_row, other=0.0)
        newest = load_input(history, position, channels, live, SHAPE)
        mixed = _mix(history, taps, position, channels, live, SHAPE)
        tl.store(ring_row(ring_ptr, position, SHAPE) + channels, newest, owned & (slot > 0))

        log_decay, strength = gates(dt, beta, rates, SHAPE)
        state, v = _advance(state, mixed, log_decay, strength, SHAPE)
        if VERIFY:
            kept_ptr = drafts_ptr + (slot * SHAPE.draft_tokens + index) * (2 * SHAPE.heads) + head
            tl.store(kept_ptr, log_decay, (slot > 0) & (first_row == 0))
            tl.store(kept_ptr + SHAPE.heads, strength, (slot > 0) & (first_row == 0))
        else:
            tl.store(states_ptr + offsets, state, inside & (slot > 0))

        y = _sum_rows(state * _key_vector(mixed, 0, state, SHAPE))
        y = y * SHAPE.key_dim**-0.5 if SHAPE.is_delta else y + rates[2] * v
        if NORMALIZE:
            y = gated_norm(y, z, weight, SHAPE.value_dim, SHAPE)
        tl.store(out_ptr + token * (SHAPE.heads * SHAPE.value_dim) + features, y, has_row)


@triton.jit
def _pointer(address_ptr: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(address_ptr).to(tl.pointer_type(DTYPE)), 16)


@triton.jit(
    do_not_specialize=["slots_ptr", "prefixes_ptr", "accepted_ptr", "lengths_ptr", "targets_ptr", "snapshots"],
)
def commit(
    layers_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    prefixes_ptr: tl.tensor,
    accepted_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    snapshots: tl.tensor,
    SHAPE: tl.constexpr,
    ROWS: tl.constexpr,
    DTYPE: tl.constexpr,
    STATE_DTYPE: tl.constexpr,
) -> None:
    """Replay a sequence's accepted tokens in one layer, from the inputs that verify kept in its slot.

    Each row of `layers` has the addresses of a layer's taps, rings, states and draft gates. `lengths` and `targets` are
    the snapshots' lengths and slots.
    """
    await_inputs()
    head, first_row = _own_rows(SHAPE, ROWS)
    sequence = tl.program_id(1)
    slot, accepted = tl.load(slots_ptr + sequence).to(tl.int64), tl.load(accepted_ptr + sequence)
    prefix = tl.load(prefixes_ptr + sequence)
    layers_ptr += 4 * tl.program_id(2)
    taps_ptr, rings_ptr = _pointer(layers_ptr, tl.float32), _pointer(layers_ptr + 1, DTYPE)
    states_ptr, drafts_ptr = _pointer(layers_ptr + 2, STATE_DTYPE), tl.load(layers_ptr + 3)
    if (slot == 0) | (accepted == 0):
        return
    SLOT_SIZE: tl.constexpr = SHAPE.heads * SHAPE.value_dim * SHAPE.key_dim
    offsets, inside = _state_tile(head, first_row, SHAPE, ROWS)
    state = tl.load(states_ptr + slot * SLOT_SIZE + offsets, inside & (prefix > 0), other=0.0).to(tl.float32)
    channels, live, owned = _own_channels(head, first_row, SHAPE, ROWS)
    taps, ring_ptr = load_taps(taps_ptr, channels, live, SHAPE), ring_of(rings_ptr, slot, SHAPE)
    history = ring_ptr, prefix + accepted, ring_ptr, 0
    for index in range(accepted):
        kept_ptr = drafts_ptr.to(tl.pointer_type(tl.float32)) + (slot * SHAPE.draft_tokens + index) * (2 * SHAPE.heads)
        log_decay, strength = tl.load(kept_ptr + head), tl.load(kept_ptr + SHAPE.heads + head)
        mixed = _mix(history, taps, prefix + index, channels, live, SHAPE)
        state, _ = _advance(state, mixed, log_decay, strength, SHAPE)
        for snapshot in range(sequence * snapshots, (sequence + 1) * snapshots):
            if tl.load(lengths_ptr + snapshot) == prefix + index + 1:
                target = tl.load(targets_ptr + snapshot).to(tl.int64)
                tl.store(states_ptr + target * SLOT_SIZE + offsets, state, inside)
                store_window(history, ring_of(rings_ptr, target, SHAPE), prefix + index + 1, channels, owned, SHAPE)
    tl.store(states_ptr + slot * SLOT_SIZE + offsets, state, inside)
