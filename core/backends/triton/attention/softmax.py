"""Online softmax in base 2. Its state is each query's maximum score, sum of weights, and weighted sum of values."""

import triton
import triton.language as tl

# The initial maximum score. It is finite so that a query with no visible key yet gives exp2(0), not NaN.
NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def empty_state(ROWS: tl.constexpr, BLOCK_DIM: tl.constexpr) -> tl.tuple:
    """Return the online softmax state for `ROWS` queries that have seen no keys."""
    row_max = tl.full([ROWS], NO_SCORE, tl.float32)
    return row_max, tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, BLOCK_DIM], tl.float32)


@triton.jit
def state_with_sinks(sinks: tl.tensor, counted: tl.tensor, BLOCK_DIM: tl.constexpr) -> tl.tuple:
    """Return the state of queries that have seen only their sinks, natural logits, or nothing where not `counted`."""
    row_max = tl.where(counted, sinks * 1.4426950408889634, NO_SCORE)
    return row_max, tl.where(counted, 1.0, tl.zeros_like(sinks)), tl.zeros([sinks.shape[0], BLOCK_DIM], tl.float32)


@triton.jit
def fold(state: tl.tuple, scores: tl.tensor, v: tl.tensor) -> tl.tuple:
    """Update the online softmax state with one block of scores and values."""
    row_max, total, weighted = state
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    weights = tl.exp2(scores - new_max[:, None])
    decay = tl.exp2(row_max - new_max)
    total = total * decay + tl.sum(weights, 1)
    return new_max, total, tl.dot(weights.to(v.dtype), v, weighted * decay[:, None], input_precision="ieee")
