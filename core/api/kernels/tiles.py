"""Triton device functions for a GEMM kernel: finding a program's tile, split-K reduction, and the epilogue."""

import triton
import triton.language as tl


@triton.jit
def await_dot(total: tl.tensor) -> tl.tensor:
    """Wait for the `tl.dot` that produced the float32 `total`. Use it in a loop that computes the dot's left operand.

    On Hopper the dot runs asynchronously and reads such an operand from registers. Triton 3.6 leaves it in flight
    across loop iterations, and the assembler reuses those registers at once, which corrupts the product. Any use of the
    result makes Triton wait, and this use costs no instruction.
    """
    if tl.target_info.cuda_capability_geq(9):
        total = tl.inline_asm_elementwise("", "=f,0", [total], tl.float32, is_pure=False, pack=1)
    return total


@triton.jit
def add_splits(
    part: tl.tensor, live: tl.tensor, parts_ptr: tl.tensor, arrivals_ptr: tl.tensor, SPLITS: tl.constexpr
) -> tl.tuple:
    """Reduce a tile's split-K partial sums. The last program to arrive adds them in a fixed order.

    Returns the sum, and whether this program was the last. The sum is valid only in that program.
    """
    tile = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    SIZE: tl.constexpr = part.shape[0] * part.shape[1]
    parts_ptr += tile * SPLITS * SIZE
    offsets = tl.arange(0, part.shape[0])[:, None] * part.shape[1] + tl.arange(0, part.shape[1])[None, :]
    tl.store(parts_ptr + tl.program_id(2) * SIZE + offsets, part, live[:, None])
    tl.debug_barrier()  # All threads must finish their stores before one of them signals arrival.
    is_last = tl.atomic_add(arrivals_ptr + tile, 1, sem="acq_rel") == SPLITS - 1
    total = tl.zeros_like(part)
    for split in tl.static_range(SPLITS):
        total += tl.load(parts_ptr + split * SIZE + offsets, live[:, None] & is_last, other=0.0, cache_modifier=".cg")
    tl.store(arrivals_ptr + tile, 0, is_last)
    return total, is_last


@triton.jit
def find_tile(
    tile: tl.tensor,
    count: tl.tensor,
    tiles_ptr: tl.tensor,
    order_ptr: tl.tensor,
    first_expert: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> tl.tuple:
    """Return a tile's local expert, and the start and stop of its range of tokens or token-expert pairs."""
    if tiles_ptr is None:
        expert, start, stop = 0, tile * BLOCK_TOKENS, count
    elif order_ptr is None:
        expert, start = tl.load(tiles_ptr + tile) - first_expert, tile
        stop = tl.where((expert >= 0) & (expert < EXPERTS), start + 1, start)
    else:
        expert = tl.load(tiles_ptr + 3 * tile)
        start, stop = tl.load(tiles_ptr + 3 * tile + 1), tl.load(tiles_ptr + 3 * tile + 2)
    return expert, start, stop


@triton.jit
def tile_pairs(
    start: tl.tensor,
    stop: tl.tensor,
    order_ptr: tl.tensor,
    TOP_K: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> tl.tuple:
    """Return, for each row of a tile: whether it is in use, its token-expert pair, its input row and its output row.

    Set `GATED` for a MoE layer's first GEMM, whether or not its experts have a gate.
    """
    indices = start + tl.arange(0, BLOCK_TOKENS)
    live = indices < stop
    pairs = indices if order_ptr is None else tl.load(order_ptr + indices, live, other=0)
    sources = (pairs // TOP_K if GATED else indices).to(tl.int64)
    targets = (indices if GATED else pairs).to(tl.int64)
    return live, pairs, sources, targets


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(x)) / 2 is sigmoid(2 x), and the first factor is 2 sqrt(2 / pi).
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "swiglu_oai":
        x *= tl.sigmoid(1.702 * x)
    else:
        x *= tl.sigmoid(x)
    return x


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    """Combine float32 gate and up features, as a `MoENeed` with this `activation` and `swiglu_limit` does."""
    if LIMIT != 0:
        gate, up = tl.minimum(gate, LIMIT), tl.minimum(tl.maximum(up, -LIMIT), LIMIT)
    if ACTIVATION == "swiglu_oai":
        up += 1.0
    return _activate(gate, ACTIVATION) * up


@triton.jit
def write_tile(
    y: tl.tensor,
    out_ptr: tl.tensor,
    targets: tl.tensor,
    keep: tl.tensor,
    first_row: tl.tensor,
    bias_ptr: tl.tensor,
    shares: tl.tensor,
    ROWS: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr = tl.constexpr(""),  # noqa: B008  # Triton cannot pass a bare string default.
    LIMIT: tl.constexpr = tl.constexpr(0.0),  # noqa: B008
) -> None:
    """The GEMM epilogue: apply the bias, the top-k weights (`shares`) and the activation, and store the tile.

    `y` is `[tokens, output features]`, starting at output feature `first_row`. Each token for which `keep` is true is
    stored in row `targets` of the output. If `GATED`, gate and up features alternate, and are combined by SwiGLU.
    An `ACTIVATION` takes the place of SiLU there, and without `GATED` is applied to every feature. `LIMIT` is
    `Work.swiglu_limit`. For stacked experts, `bias_ptr` points at the bias of the tile's expert.
    """
    FOLD: tl.constexpr = 2 if GATED else 1
    if bias_ptr is not None:
        rows = first_row + tl.arange(0, y.shape[1])
        y += tl.load(bias_ptr + rows, rows < ROWS)[None, :]
    if shares is not None:
        y *= shares[:, None]
    if GATED:
        gate, up = tl.split(tl.reshape(y, [y.shape[0], y.shape[1] // 2, 2]))
        y = gated(gate, up, ACTIVATION, LIMIT)
    elif ACTIVATION != "":
        y = _activate(y, ACTIVATION)
    outputs = first_row // FOLD + tl.arange(0, y.shape[1])[None, :]
    tl.store(out_ptr + targets[:, None] * (ROWS // FOLD) + outputs, y, keep[:, None] & (outputs < ROWS // FOLD))
