"""The Triton prefill kernel that carries a state through a sequence's chunks, and computes their outputs.

With a chunk's queries `Q`, keys `K` and values `V` as rows, and the state `S` before it:

    U = T (V - diag(a) K Sᵀ)        each token's update; for Mamba-2, U = V
    Y = diag(a) Q Sᵀ + P U
    S = a[-1] S + Uᵀ diag(b) K

`a` is the decay from the chunk's start to each token, and `b` that from each token to its end. `P` is the causal part
of `Q Kᵀ` times the decay between the tokens. `T` solves for the delta rule's dependence of each update on the earlier
ones. For Mamba-2, `P` and `b` include the steps, and `P` the skip connection.

The kernel computes the transposes of `U` and `Y`. Whatever depends on the state is then a dot's left operand, which
stays in registers, and every right operand is a load that can be issued chunks ahead.
"""

import triton
import triton.language as tl

from core.api.kernels.launch import await_inputs
from core.api.kernels.tiles import await_dot


@triton.jit
def _scan_chunk(
    state: tl.tensor,
    pointers: tl.tuple,
    before: tl.tensor,
    count: tl.tensor,
    first_row: tl.tensor,
    SHAPE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """Store the outputs of the chunk that follows `before` of a sequence's tokens, and return the state after it."""
    q_ptr, k_ptr, v_ptr, matrices_ptr, decays_ptr, out_ptr = pointers
    WIDTH: tl.constexpr = 2 * CHUNK if SHAPE.is_delta else CHUNK
    index, columns = tl.arange(0, CHUNK), tl.arange(0, SHAPE.key_block)[None, :]
    rows, skipped = tl.arange(0, state.shape[0])[None, :], before.to(tl.int64)
    real = index[:, None] < count - before
    has_key, has_value = real & (columns < SHAPE.key_dim), real & (first_row + rows < SHAPE.value_dim)

    tokens = skipped + index[:, None].to(tl.int64)
    q = tl.load(q_ptr + tokens * SHAPE.channels + columns, has_key, other=0.0)
    k = tl.load(k_ptr + tokens * SHAPE.channels + columns, has_key, other=0.0)
    updates = tl.trans(tl.load(v_ptr + tokens * SHAPE.channels + rows, has_value, other=0.0))
    matrices_ptr += tokens * (SHAPE.heads * WIDTH) + index[None, :]
    decays_ptr += skipped * (2 * SHAPE.heads)
    since_start, until_end = tl.load(decays_ptr + index), tl.load(decays_ptr + CHUNK + index)

    rounded = state.to(k.dtype)
    if SHAPE.is_delta:
        recalled = (tl.dot(rounded, tl.trans(k), input_precision="tf32x3") * -since_start[None, :]).to(k.dtype)
    y = tl.dot(rounded, tl.trans(q), input_precision="tf32x3") * since_start[None, :]
    if SHAPE.is_delta:
        # `V` gets a dot of its own, because Triton copies only a dot's operands straight to shared memory.
        solver = tl.trans(tl.load(matrices_ptr + CHUNK, real, other=0.0))
        updates = tl.dot(recalled, solver, tl.dot(updates, solver, input_precision="tf32x3"), input_precision="tf32x3")
    decayed = (updates * until_end[None, :]).to(k.dtype)
    y = tl.dot(updates.to(k.dtype), tl.trans(tl.load(matrices_ptr, real, other=0.0)), y, input_precision="tf32x3")
    tl.store(out_ptr + tokens * (SHAPE.heads * SHAPE.value_dim) + rows, tl.trans(y.to(k.dtype)), has_value)
    state = tl.dot(decayed, k, state * tl.load(decays_ptr + CHUNK - 1), input_precision="tf32x3")
    return await_dot(state)


@triton.jit(
    do_not_specialize=[
        *("slots_ptr", "sources_ptr", "prefixes_ptr", "starts_ptr"),
        *("lengths_ptr", "targets_ptr", "snapshots"),
    ]
)
def scan(
    mixed_ptr: tl.tensor,
    matrices_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    states_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    prefixes_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    snapshots: tl.tensor,
    out_ptr: tl.tensor,
    SHAPE: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Run one sequence through `ROWS` rows of one head's state. `lengths` and `targets` describe the snapshots."""
    PARTS: tl.constexpr = (SHAPE.value_dim + ROWS - 1) // ROWS
    SLOT_SIZE: tl.constexpr = SHAPE.heads * SHAPE.value_dim * SHAPE.key_dim
    head, first_row, sequence = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * ROWS, tl.program_id(1)
    start, prefix = tl.load(starts_ptr + sequence), tl.load(prefixes_ptr + sequence)
    count, source = tl.load(starts_ptr + sequence + 1) - start, tl.load(sources_ptr + sequence).to(tl.int64)
    first_token, first_chunk = start.to(tl.int64), (start // CHUNK + sequence).to(tl.int64)
    mixed_ptr += first_token * SHAPE.channels
    first_key, first_value = head // SHAPE.group_size * SHAPE.key_dim, head * SHAPE.value_dim + first_row
    pointers = (
        mixed_ptr + SHAPE.q_start + first_key,
        mixed_ptr + SHAPE.k_start + first_key,
        mixed_ptr + SHAPE.v_start + first_value,
        matrices_ptr + (first_token * SHAPE.heads + head) * (2 * CHUNK if SHAPE.is_delta else CHUNK),
        decays_ptr + (first_chunk * SHAPE.heads + head) * (2 * CHUNK),
        out_ptr + first_token * (SHAPE.heads * SHAPE.value_dim) + first_value,
    )
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, SHAPE.key_block)[None, :]
    offsets, inside = rows * SHAPE.key_dim + columns, (first_row + rows < SHAPE.value_dim) & (columns < SHAPE.key_dim)
    states_ptr += first_value * SHAPE.key_dim
    await_inputs()

    state = tl.load(states_ptr + source * SLOT_SIZE + offsets, inside & (prefix > 0), other=0.0).to(tl.float32)
    # The inner loop runs from one snapshot to the next, so that it has no branch and can be pipelined.
    done = tl.zeros_like(count)
    while done < count:
        stop = count
        for snapshot in range(sequence * snapshots, (sequence + 1) * snapshots):
            after = tl.load(lengths_ptr + snapshot) - prefix
            stop = tl.where((after > done) & (after % CHUNK == 0), tl.minimum(stop, after), stop)
        for chunk in tl.range(done // CHUNK, tl.cdiv(stop, CHUNK), num_stages=STAGES):
            state = _scan_chunk(state, pointers, tl.cast(chunk * CHUNK, tl.int32), count, first_row, SHAPE, CHUNK)
        for snapshot in range(sequence * snapshots, (sequence + 1) * snapshots):
            if tl.load(lengths_ptr + snapshot) == prefix + stop:
                target = tl.load(targets_ptr + snapshot).to(tl.int64)
                tl.store(states_ptr + target * SLOT_SIZE + offsets, state, inside)
        done = stop
    tl.store(states_ptr + tl.load(slots_ptr + sequence).to(tl.int64) * SLOT_SIZE + offsets, state, inside)
