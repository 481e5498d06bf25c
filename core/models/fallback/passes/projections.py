"""Merges the projections of one input into one GEMM: Q, K and V, or gate and up, whose activation it also fuses."""

from collections.abc import Sequence
from itertools import permutations, product

import torch
from msgspec import structs

from core.models.fallback import ops
from core.models.fallback.evaluation import Probe
from core.models.fallback.graph import Node, Sharded, ancestors, before
from core.models.fallback.passes.blocks import Block


def merge_projections(blocks: Sequence[Block]) -> None:
    for block in blocks:
        if block.attention:
            feeding = [_sources_of(each, block) for each in block.attention.inputs]
            if all(len(each) == 1 for each in feeding) and _can_merge(qkv := [each[0] for each in feeding]):
                _merge(qkv, "qkv")
        elif len(block.sources) == 2:
            _fuse_activation(block)


def _sources_of(node: Node, block: Block) -> list[Node]:
    return [each for each in ancestors(node, stop=block.sources.__contains__) if each in block.sources]


def _can_merge(linears: Sequence[Node]) -> bool:
    """Whether these are different linear layers of one kind that read the same tensor."""
    if len(set(linears)) < len(linears) or any(each.op is not ops.linear for each in linears):
        return False
    kinds = {(before(x, [ops.reshape]), x.shape, s.bias, s.matrix.transposed) for x, s in (n.args for n in linears)}
    return len(kinds) == 1


def _merge(linears: Sequence[Node], name: str) -> Node:
    """Make each linear layer a section of a new one, and return that."""
    x, first = linears[0].args
    parts = tuple(each.args[1].matrix.parts[0] for each in linears)
    site = ops.Linear(f"{first.name}.{name}", structs.replace(first.matrix, parts=parts), first.bias)
    merged: Node = x.then(ops.linear, site, shape=(*x.shape[:-1], site.matrix.rows))
    for index, each in enumerate(linears):
        each.become(ops.section, merged, tuple(Sharded(part.rows, part.heads) for part in parts), index)
    return merged


def _fuse_activation(block: Block) -> None:
    """Use one of core's gated activations, if that is all that the block computes between its linear layers."""
    result, probe = block.sink.args[0], Probe()
    between = ancestors(result, stop=block.sources.__contains__)
    if any(isinstance(each.op, ops.Placeholder) for each in between if each not in block.sources):
        return
    if any(each.shape != result.shape for each in block.sources):
        return
    given = {each: probe.feed(each) for each in block.sources}
    for pair, activation in product(permutations(block.sources), (ops.silu_and_mul, ops.gelu_and_mul)):
        if probe.agree(probe(result), activation(torch.cat([given[each] for each in pair], -1))):
            if merged := _merge(pair, "gate_up") if _can_merge(pair) else whole_of(pair):
                result.become(activation, merged)
            return


def whole_of(sections: Sequence[Node]) -> Node | None:
    """Return the linear layer whose output is exactly these sections in this order, if there is one."""
    for index, each in enumerate(sections):
        if each.op is not ops.section or (each.args[0], len(each.args[1]), each.args[2]) != (
            sections[0].args[0],
            len(sections),
            index,
        ):
            return None
    merged: Node = sections[0].args[0]
    return merged
