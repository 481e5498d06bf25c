"""Finds RMS norms by what they compute, and fuses each with the residual addition before it."""

from collections.abc import Iterator

import torch

from core.models.fallback import ops
from core.models.fallback.evaluation import Probe
from core.models.fallback.graph import (
    TRACED_DTYPE,
    Node,
    ancestors,
    before,
    descendants,
    token_axes,
    users_of,
)

aten = torch.ops.aten
_MOST_OPERATIONS = 8
"""How far after the mean of the squares a norm's result may come."""


def find_norms(logits: Node) -> None:
    """Replace each run of operations that computes a weighted RMS norm over the last axis by `ops.rms_norm`."""
    nodes = ancestors(logits)
    users, from_tokens = users_of(nodes), descendants(nodes, ops.tokens)
    for node in nodes:
        if node in from_tokens and node.op in (aten.mean.dim, aten.rms_norm.default):
            squared = node.args[0] if node.op is aten.mean.dim else node
            if squared.inputs and token_axes(squared.shape[:-1]):
                x = before(squared.inputs[0], [ops.cast])
                any(_replace_norm(x, result, from_tokens) for result in reversed(list(_sole_users(node, users))))


def _sole_users(node: Node, users: dict[Node, list[Node]]) -> Iterator[Node]:
    """Yield a node, its user if it has only one, that one's, and so on."""
    for _ in range(_MOST_OPERATIONS):
        yield node
        if len(users[node]) != 1 or isinstance((node := users[node][0]).op, ops.Placeholder):
            return


def _replace_norm(x: Node, result: Node, from_tokens: set[Node]) -> bool:
    if (result.shape, result.dtype, x.dtype) != (x.shape, TRACED_DTYPE, TRACED_DTYPE):
        return False
    between = ancestors(result, stop=lambda node: node is x or isinstance(node.op, ops.Placeholder))
    others = [node for node in between if node is not x and isinstance(node.op, ops.Placeholder)]
    if len(others) != 1 or (stored := others[0]).op is not ops.weight or stored.shape != x.shape[-1:]:
        return False
    name, _, suffix = stored.args[0].rpartition(".")
    inside = [node for node in between if node in from_tokens and node is not x]
    probe = Probe()
    given = probe.feed(x)
    for eps in [leaf for node in inside for leaf in node.leaves if isinstance(leaf, float) and 0 < leaf < 1]:
        for offset in (0.0, 1.0) if suffix == "weight" else ():
            norm = ops.Norm(name, x.shape[-1], eps, offset)
            if probe.agree(probe(result), ops.rms_norm(given, probe(stored), norm)):
                result.become(ops.rms_norm, x, stored, norm)
                return True
    return False


def fuse_residuals(logits: Node) -> None:
    """Fuse each norm of a sum with the addition, where one of the two terms can be overwritten."""
    nodes = ancestors(logits)
    users, from_tokens = users_of(nodes), descendants(nodes, ops.tokens)
    for node in nodes:
        if node.op is not ops.rms_norm or (total := node.args[0]).op is not aten.add.Tensor or total.kwargs:
            continue
        if not all(
            each in from_tokens and (each.shape, each.dtype) == (total.shape, TRACED_DTYPE) for each in total.args
        ):
            continue
        for residual, update in (total.args, total.args[::-1]):
            if _is_spent(residual, update, total, users):
                both = update.then(ops.add_norm, residual, node.args[2])
                total.become(ops.pick, both, 0)
                node.become(ops.pick, both, 1)
                users[total].remove(node)
                for term in (residual, update):
                    users[term][users[term].index(total)] = both
                break


def _is_spent(residual: Node, update: Node, total: Node, users: dict[Node, list[Node]]) -> bool:
    """Whether `residual` has memory of its own that nothing reads once `update` has been computed."""
    if residual is update or not (residual.op is ops.pick or _allocates(residual)):
        return False
    readers = set(users[residual]) - {total}
    if not all(map(_allocates, readers)):
        return False
    return not readers or readers <= set(ancestors(update, stop=lambda node: node is residual))


def _allocates(node: Node) -> bool:
    """Whether a node's tensor is known to share no memory with its inputs."""
    return node.op in (ops.embedding, ops.linear, ops.rms_norm, aten.add.Tensor, aten.mul.Tensor)
