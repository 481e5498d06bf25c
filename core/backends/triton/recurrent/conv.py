"""Triton device functions for the causal convolution and its ring buffer.

A sequence's *history* is where its convolution inputs are: the tuple `(ring_ptr, first, inputs_ptr, stride)`. Positions
before `first` are in the ring of its slot, and the others are consecutive rows of this step's inputs. `ring_ptr`
may be None where no earlier position is read.
"""

import triton
import triton.language as tl

from core.backends.triton.recurrent.gates import sigmoid


@triton.jit
def ring_of(rings_ptr: tl.tensor, slot: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    return rings_ptr + slot.to(tl.int64) * (SHAPE.ring_size * SHAPE.channels)


@triton.jit
def ring_row(ring_ptr: tl.tensor, position: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    return ring_ptr + tl.maximum(position, 0) % SHAPE.ring_size * SHAPE.channels


@triton.jit
def load_input(
    history: tl.tuple, position: tl.tensor, channels: tl.tensor, live: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """Load the convolution's input at one position, or at a column of them. Negative positions give zeros."""
    ring_ptr, first, inputs_ptr, stride = history
    row_ptr = inputs_ptr + (position - first).to(tl.int64) * stride
    if ring_ptr is not None:
        row_ptr = tl.where(position < first, ring_row(ring_ptr, position, SHAPE), row_ptr)
        live &= position >= 0
    return tl.load(row_ptr + channels, live, other=0.0)


@triton.jit
def load_taps(taps_ptr: tl.tensor, channels: tl.tensor, live: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """Load the convolution's weights, the oldest position's first, followed by its bias if it has one."""
    taps: tl.tuple = ()
    for row in tl.static_range(tl.constexpr(SHAPE.conv_width + SHAPE.conv_bias)):
        taps += (tl.load(taps_ptr + row * SHAPE.channels + channels, live, other=0.0),)
    return taps


@triton.jit
def convolve(
    history: tl.tuple, taps: tl.tuple, position: tl.tensor, channels: tl.tensor, live: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """Return the convolution's float32 output, after its SiLU, at one position or at a column of them."""
    total = taps[SHAPE.conv_width] if SHAPE.conv_bias else 0.0
    for tap in tl.static_range(tl.constexpr(SHAPE.conv_width)):
        earlier = position - (SHAPE.conv_width - 1 - tap)
        total += load_input(history, earlier, channels, live, SHAPE).to(tl.float32) * taps[tap]
    return total * sigmoid(total)


@triton.jit
def store_window(
    history: tl.tuple, ring_ptr: tl.tensor, length: tl.tensor, channels: tl.tensor, live: tl.tensor, SHAPE: tl.constexpr
) -> None:
    """Store the inputs that a state of `length` holds. In the history's own ring, old inputs keep their rows."""
    for age in tl.static_range(1, tl.constexpr(SHAPE.conv_width)):
        x = load_input(history, length - age, channels, live, SHAPE)
        tl.store(ring_row(ring_ptr, length - age, SHAPE) + channels, x, live & (length >= age))
