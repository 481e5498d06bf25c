"""The passes that check a traced graph, and replace parts of it by core's layers."""

from core.models.fallback.graph import Node
from core.models.fallback.passes.attention import fuse_rope, read_attention
from core.models.fallback.passes.blocks import shard_blocks
from core.models.fallback.passes.linears import find_linears
from core.models.fallback.passes.norms import find_norms, fuse_residuals
from core.models.fallback.passes.projections import merge_projections
from core.models.fallback.passes.routing import read_routing
from core.models.fallback.passes.tokenwise import require_tokenwise


def run_passes(logits: Node, context: int) -> Node:
    """Rewrite the graph of a model's logits, and return the node of its LM head. Raises `UnsupportedError`."""
    read_attention(logits)
    head = find_linears(logits)
    require_tokenwise(logits, context)
    find_norms(logits)
    read_routing(logits)
    blocks = shard_blocks(logits)
    merge_projections(blocks)
    fuse_rope(logits, context)
    fuse_residuals(logits)
    return head
