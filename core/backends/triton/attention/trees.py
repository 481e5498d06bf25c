import triton
import triton.language as tl


@triton.jit
def tree_allows(rows_ptr: tl.tensor, nodes: tl.tensor, span: tl.tensor) -> tl.tensor:
    """Rows of `AttentionBatch.tree` against keys, which are counted from the start of its span. They broadcast."""
    rows_ptr, nodes = tl.broadcast(rows_ptr, nodes)
    return tl.load(rows_ptr + nodes, (nodes >= 0) & (nodes < span), other=1) != 0
