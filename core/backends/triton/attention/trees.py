"""The tree attention mask of speculative decoding, as the Triton kernels read it."""

import triton
import triton.language as tl


@triton.jit
def tree_allows(rows_ptr: tl.tensor, nodes: tl.tensor, span: tl.tensor) -> tl.tensor:
    """Return whether the tree mask lets each query see each key. The two tensor arguments are broadcast.

    `rows_ptr` points to rows of `AttentionBatch.tree`, and `nodes` are key positions relative to the start of its span.
    Keys outside the span are allowed.
    """
    rows_ptr, nodes = tl.broadcast(rows_ptr, nodes)
    return tl.load(rows_ptr + nodes, (nodes >= 0) & (nodes < span), other=1) != 0
