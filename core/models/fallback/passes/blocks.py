"""Finds where tensor parallelism can shard a model: between column-parallel and row-parallel linear layers.

A block is sharded if every operation in it treats each head, or each feature, on its own. Otherwise all ranks compute
its linear layers whole. Attention itself is always sharded, and so is the KV cache.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from msgspec import structs
from torch import Tensor

from core.api.models import LM_HEAD
from core.models.fallback import ops
from core.models.fallback.evaluation import PROBED_TOKENS, acts_on_pieces, signature
from core.models.fallback.graph import Node, Sharded, Target, ancestors, descendants, users_of

aten = torch.ops.aten
_RESIZING = (ops.reshape, ops.expand)


@dataclass(frozen=True, slots=True)
class Block:
    """The operations from some column-parallel layers to one row-parallel layer."""

    sources: list[Node]
    """The column-parallel layers, or the sections of one that holds several projections."""
    attention: Node | None
    sink: Node


@dataclass(frozen=True, slots=True)
class _Split:
    """How a tensor is sharded: along `axis`, which has `count` heads or halves."""

    axis: int
    count: int


def shard_blocks(logits: Node) -> list[Block]:
    """Mark linear layers as column-parallel or row-parallel, and rewrite the sizes between them."""
    nodes = ancestors(logits)
    finder = _Finder(nodes)
    sinks = [node for node in nodes if finder.is_free(node)]
    blocks = [block for sink in sinks if (block := finder.shard(sink, finder.is_projection))]
    unsharded = [node for node in nodes if node.op is ops.attention and node not in finder.sharded]
    for node in unsharded:
        node.args = (*(each.then(ops.local_heads) for each in node.args[:3]), node.args[3])
    for sink in sinks if unsharded else ():
        finder.shard(sink, lambda node: node.op is ops.attention and node not in finder.sharded)
    for node in unsharded:
        if node not in finder.sharded:
            node.become(ops.all_heads, replace(node))
    return blocks


class _Finder:
    def __init__(self, nodes: list[Node]) -> None:
        self.sharded: set[Node] = set()
        self._users, self._from_tokens = users_of(nodes), descendants(nodes, ops.tokens)
        self._order = {node: index for index, node in enumerate(nodes)}
        self._last_use = {each: index for index, node in enumerate(nodes) for each in node.inputs}
        self._uses = Counter(node.args[1].name for node in nodes if node.op is ops.linear)
        self._uses.update(node.args[0].rpartition(".")[0] for node in nodes if node.op is ops.weight)
        self._output_axes: dict[tuple[object, ...], int | None] = {}

    def is_free(self, node: Node) -> bool:
        """Whether a node is a linear layer that is not yet sharded, and whose weight nothing else uses."""
        site = node.args[1] if node.op is ops.linear else None
        return bool(site and site.name != LM_HEAD and not site.matrix.parallel and self._uses[site.name] == 1)

    def is_projection(self, node: Node) -> bool:
        return self.is_free(node) or (node.op is aten.slice.Tensor and node in self._sections(node.args[0]))

    def shard(self, sink: Node, is_source: Callable[[Node], bool]) -> Block | None:
        """Shard the block that ends at `sink`, if there is one that can be sharded."""

        def is_edge(node: Node) -> bool:
            # A tensor that is still needed after the sink, as the residual stream is, cannot be inside the block.
            is_outside = node not in self._from_tokens or self._last_use[node] > self._order[sink]
            return is_outside or is_source(node) or node.op in (ops.linear, ops.experts)

        if not self.is_free(sink):
            return None
        nodes = [each for each in ancestors(sink.args[0], stop=is_edge) if each in self._from_tokens]
        sources, inside = [each for each in nodes if is_edge(each)], {*nodes, sink}
        attentions = [each for each in nodes if each.op is ops.attention]
        whole = [
            each for source in sources if source.op is aten.slice.Tensor for each in self._sections(source.args[0])
        ]
        if not sources or not all(map(is_source, sources)) or len(attentions) > 1 or not inside.issuperset(whole):
            return None
        if not all(inside.issuperset(self._users[each]) for each in nodes):
            return None
        block = Block(sources, attentions[0] if attentions else None, sink)
        splits = _source_splits(block, is_edge)
        if splits is None or not self._propagate(nodes, splits, block):
            return None
        self._rewrite(nodes, splits, block)
        return block

    def _sections(self, node: Node) -> list[Node]:
        """Return the equal slices into which a linear layer's output is cut, in order, if it has no other use."""
        users = self._users[node]
        if not self.is_free(node) or not all(each.op is aten.slice.Tensor and len(each.args) == 4 for each in users):
            return []
        size, axis = node.shape[-1] // len(users), len(node.shape) - 1
        users = sorted(users, key=lambda each: each.args[2] if isinstance(each.args[2], int) else 0)
        cuts = [(each.args[1] % len(node.shape), each.args[2], each.shape[-1]) for each in users]
        return users if cuts == [(axis, start, size) for start in range(0, node.shape[-1], size)] else []

    def _propagate(self, nodes: list[Node], splits: dict[Node, _Split], block: Block) -> bool:
        """Follow the sharded axis from the sources, and return whether it reaches the sink as its input features."""
        for node in nodes:
            given = {each: splits[each] for each in node.inputs if each in splits}
            if node in block.sources or not (given or node is block.attention):
                continue
            if node is block.attention:
                if any(given.get(x) != (_Split(1, x.shape[1]) if x.shape[1] > 1 else None) for x in node.inputs):
                    return False
                splits[node] = _Split(2, node.shape[2])
                continue
            count, *others = {each.count for each in given.values()}
            axis = None if others else self._output_axis(node, {x: each.axis for x, each in given.items()}, count)
            if axis is None or not (block.attention or axis == len(node.shape) - 1):
                return False
            splits[node] = _Split(axis, count)
        last = block.sink.args[0]
        return last in splits and splits[last].axis == len(last.shape) - 1

    def _output_axis(self, node: Node, axes: Mapping[Node, int], count: int) -> int | None:
        """Return the axis along which an operation's result is split when its inputs are, if there is one."""

        def splits_along(axis: int) -> bool:
            def run(units: int, given: Mapping[Node, Tensor]) -> Tensor:
                resized = _resized(node, axis, node.shape[axis] // count * units)
                result: Tensor = Target(PROBED_TOKENS).run(resized, given)
                return result

            return acts_on_pieces(node, axes, axis, (1, count - 1), run)

        if (key := (signature(node), count, *map(axes.get, node.inputs))) not in self._output_axes:
            candidates = [axis for axis, size in enumerate(node.shape) if isinstance(size, int) and size % count == 0]
            self._output_axes[key] = next(filter(splits_along, candidates), None)
        return self._output_axes[key]

    def _rewrite(self, nodes: list[Node], splits: Mapping[Node, _Split], block: Block) -> None:
        def heads(node: Node) -> int:
            """The node's `Part.heads`, which only keys and values of fewer heads than the queries need."""
            count = splits[node].count if node in splits else 1
            return count if block.attention and count < block.attention.shape[2] else 0

        self.sharded.update(nodes)
        for node in nodes:
            if node.op in _RESIZING and node in splits:
                axis = splits[node].axis
                node.args = _resized(node, axis, Sharded(node.shape[axis], heads(node))).args
        sections = {node: self._sections(node.args[0]) for node in block.sources if node.op is aten.slice.Tensor}
        for node in (each for each in block.sources if each.op is not ops.attention):
            site, folds = (node.args[0] if node in sections else node).args[1], len(sections.get(node, [node]))
            part = structs.replace(site.matrix.parts[0], heads=heads(node), folds=folds)
            site.matrix = structs.replace(site.matrix, parts=(part,), parallel="column")
            if node in sections:
                sizes = (Sharded(node.shape[-1], heads(node)),) * folds
                node.become(ops.section, node.args[0], sizes, sections[node].index(node))
        block.sink.args[1].matrix = structs.replace(block.sink.args[1].matrix, parallel="row")


def _source_splits(block: Block, is_edge: Callable[[Node], bool]) -> dict[Node, _Split] | None:
    """Return how each source is split: by the heads that it feeds or, without attention, in halves.

    A source of one KV head is left out, since every rank holds it whole.
    """
    if block.attention is None:
        counts = dict.fromkeys(block.sources, 2)
    elif block.attention in block.sources:
        return {block.attention: _Split(2, block.attention.shape[2])}
    else:
        counts = {}
        for x in block.attention.inputs:
            for each in ancestors(x, stop=is_edge):
                if each in block.sources and counts.setdefault(each, x.shape[1]) != x.shape[1]:
                    return None
        counts = dict.fromkeys(block.sources, block.attention.shape[2]) | counts
    of_sections = {(each.args[0], count) for each, count in counts.items() if each.op is aten.slice.Tensor}
    if len(of_sections) != len(dict(of_sections)) or any(each.shape[-1] % count for each, count in counts.items()):
        return None
    return {each: _Split(len(each.shape) - 1, count) for each, count in counts.items() if count > 1}


def _resized(node: Node, axis: int, size: int | Sharded) -> Node:
    """Return a node like this one, with another size along `axis` if its operation spells out its shape."""
    if node.op not in _RESIZING:
        return node
    return replace(node, args=(node.args[0], (*node.shape[:axis], size, *node.shape[axis + 1 :])))
