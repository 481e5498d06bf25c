"""A running softmax in base 2. Its state is each query's highest score, sum of weights and weighted values."""

import triton
import triton.language as tl

# Finite, so that a row with no visible key yet gives exp2(0) and not NaN.
NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def empty_state(ROWS: tl.constexpr, BLOCK_DIM: tl.constexpr) -> tl.tuple:
    peak = tl.full([ROWS], NO_SCORE, tl.float32)
    return peak, tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, BLOCK_DIM], tl.float32)


@triton.jit
def fold(state: tl.tuple, scores: tl.tensor, v: tl.tensor) -> tl.tuple:
    peak, total, weighted = state
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights = tl.exp2(scores - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    total = total * decay + tl.sum(weights, 1)
    return new_peak, total, tl.dot(weights.to(v.dtype), v, weighted * decay[:, None], input_precision="ieee")
