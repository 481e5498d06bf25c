"""Triton code for a recurrent layer's gates: each head's decay and update strength, and the gated output norm."""

import math

import triton
import triton.language as tl

from core.api.kernels.launch import await_inputs

_LOG2_E = tl.constexpr(math.log2(math.e))
_LOWEST_LOG_DECAY = tl.constexpr(-30.0)
"""Such a decay already erases the state. A lower one would only cost precision in the sums of a chunk's logarithms."""


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """Return the sigmoid in half the instructions of `tl.sigmoid`, whose division also handles subnormal numbers."""
    root = tl.rsqrt(1 + tl.exp2(x * -_LOG2_E))
    return root * root


@triton.jit
def load_rates(rates_ptr: tl.tensor, head: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """Load a head's decay rate, step bias and skip weight."""
    rates_ptr += head
    return tl.load(rates_ptr), tl.load(rates_ptr + SHAPE.heads), tl.load(rates_ptr + 2 * SHAPE.heads)


@triton.jit
def gates(dt: tl.tensor, beta: tl.tensor, rates: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """Return the logarithm of the state's decay, and the strength of its update."""
    x = dt.to(tl.float32) + rates[1]
    small = tl.exp(-tl.abs(x))
    # This is a softplus. Adding 1 would round a very small term away, so there a series takes the logarithm's place.
    step = tl.maximum(x, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    strength = sigmoid(beta.to(tl.float32)) if SHAPE.is_delta else step
    return tl.maximum(-step * rates[0], _LOWEST_LOG_DECAY), strength


@triton.jit
def decay(log_decay: tl.tensor) -> tl.tensor:
    """Return `exp(log_decay)`, with subnormal results flushed to zero, which saves instructions."""
    return tl.exp2(log_decay * _LOG2_E)


@triton.jit
def inverse_length(squares: tl.tensor) -> tl.tensor:
    """Return the factor that normalizes a query or key of Gated DeltaNet, given the sum of its squares."""
    return tl.rsqrt(squares + 1e-6)


@triton.jit
def gated_norm(y: tl.tensor, z: tl.tensor, weight: tl.tensor, WIDTH: tl.constexpr, SHAPE: tl.constexpr) -> tl.tensor:
    """Gate and normalize the float32 `y` along its last axis, which holds zeros past `WIDTH`."""
    z = z.to(tl.float32)
    gated = y * sigmoid(z)
    if SHAPE.silu_gate:
        gated *= z
    measured = y if SHAPE.is_delta else gated
    squares = tl.sum(measured * measured, len(y.shape) - 1, keep_dims=True)
    return gated * tl.rsqrt(squares / WIDTH + SHAPE.norm_eps) * weight


@triton.jit(do_not_specialize=["z_stride"])
def normalize(
    out_ptr: tl.tensor,
    z_ptr: tl.tensor,
    z_stride: tl.tensor,
    norm_ptr: tl.tensor,
    SHAPE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
) -> None:
    """Apply the gated norm in place to some of one token's groups of `WIDTH` outputs."""
    FEATURES: tl.constexpr = SHAPE.heads * SHAPE.value_dim
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_WIDTH)[None, :]
    groups = tl.program_id(1) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)[:, None]
    features, live = groups * WIDTH + columns, (groups < FEATURES // WIDTH) & (columns < WIDTH)
    if SHAPE.is_delta:
        weight = tl.load(norm_ptr + columns, columns < WIDTH, other=0.0)
    else:
        weight = tl.load(norm_ptr + features, live, other=0.0)
    await_inputs(BRIEF=True)
    out_ptr += token * FEATURES
    y = tl.load(out_ptr + features, live, other=0.0).to(tl.float32)
    z = tl.load(z_ptr + token * z_stride * SHAPE.vector + features, live, other=0.0)
    tl.store(out_ptr + features, gated_norm(y, z, weight, WIDTH, SHAPE), live)
