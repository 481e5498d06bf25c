"""Checks that, outside attention, each token is computed from that token and its position alone.

Only then can requests be packed into one row, cut into chunks and resumed from a cached prefix. Whatever depends on a
token's index but on no token's id, such as a slice of a position embedding, becomes a lookup by position.
"""

from dataclasses import replace

import torch

from core.models.fallback import ops
from core.models.fallback.evaluation import PROBED_TOKENS, Probe, acts_on_pieces, signature
from core.models.fallback.graph import Length, Node, Target, UnsupportedError, ancestors, descendants, token_axes

aten = torch.ops.aten
_PIECES = (1, 2, 5, PROBED_TOKENS - 8)


def require_tokenwise(logits: Node, context: int) -> None:
    """Make every operation independent of how tokens are batched, or raise `UnsupportedError`."""
    nodes = ancestors(logits)
    from_tokens, positions = descendants(nodes, ops.tokens), Node(ops.positions, (), (Length(),), torch.int32)
    verdicts: dict[str, bool] = {}
    of_sequence: set[Node] = set()  # These depend on the whole sequence, but on none of its ids.
    for node in nodes:
        causes = [each for each in node.inputs if each in of_sequence]
        if not causes and _is_tokenwise(node, verdicts):
            continue
        if node in from_tokens:
            fault = "depends on the sequence's length" if causes else "mixes tokens outside the attention hook"
            culprit = causes[0] if causes else node
            raise UnsupportedError(f"{culprit.where} {fault} ({getattr(culprit.op, '__name__', 'its mask')})")
        if not _look_up_by_position(node, positions, context):
            of_sequence.add(node)
    if not any(node.op is ops.attention for node in nodes):
        raise UnsupportedError("it never calls transformers' attention hook")


def _is_tokenwise(node: Node, verdicts: dict[str, bool]) -> bool:
    shapes = [node.shape, *(each.shape for each in node.inputs)]
    if not any(map(token_axes, shapes)) and not any(isinstance(each, Length) for each in node.leaves):
        return torch.Tag.nondeterministic_seeded not in getattr(node.op, "tags", ())
    sizes = [[shape[axis] for axis in token_axes(shape)] for shape in shapes]
    if not sizes[0] or any(len(each) > 1 or each[0].offset for each in sizes if each):
        return False
    if isinstance(node.op, ops.Placeholder) or (node.op is aten.embedding.default and not sizes[1]):
        return True
    if (key := signature(node)) not in verdicts:
        axes = {each: axis for each in node.inputs for axis in token_axes(each.shape)}
        (output_axis,) = token_axes(node.shape)
        verdicts[key] = acts_on_pieces(node, axes, output_axis, _PIECES, lambda n, given: Target(n).run(node, given))
    return verdicts[key]


def _look_up_by_position(node: Node, positions: Node, context: int) -> bool:
    """Make a node a lookup in a table, if a short sequence's values are the first of a long sequence's."""
    axes = token_axes(node.shape)
    if len(axes) != 1 or node.shape[axes[0]] != Length():
        return False
    if any(len(token_axes(each.shape)) > 1 for each in ancestors(node)):
        return False
    probe = Probe(context)
    short, long = (probe.for_sequence(length)(node) for length in (min(PROBED_TOKENS, context // 2), context))
    if not torch.allclose(short, long.narrow(axes[0], 0, short.shape[axes[0]])):
        return False
    if node.shape == (Length(),) and torch.equal(long, torch.arange(context).to(long.dtype)):
        node.become(ops.cast, positions, node.dtype)
    else:
        table = replace(node).then(ops.table, shape=long.shape)
        node.become(aten.index_select.default, table, axes[0], positions)
    return True
