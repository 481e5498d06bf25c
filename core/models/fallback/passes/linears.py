"""Finds the linear layers, the token embedding and the LM head."""

from dataclasses import replace

import torch
from msgspec import structs

from core.api.models import LM_HEAD, Matrix, Part
from core.models.fallback import ops
from core.models.fallback.graph import Length, Node, UnsupportedError, ancestors, before, descendants, users_of

aten = torch.ops.aten
PRODUCTS = (aten.linear.default, aten.addmm.default)


def find_linears(logits: Node) -> Node:
    """Turn products with a module's weight into linear sites, and return the node of the LM head."""
    _respell_products(ancestors(logits))
    nodes = ancestors(logits)
    users, from_tokens = users_of(nodes), descendants(nodes, ops.tokens)
    routers = {each for node in nodes if node.op is ops.experts for each in _nearest_products(node.args[1])}
    head = _find_head(logits)
    sites: dict[str, ops.Linear] = {}
    for node in nodes:
        if node in from_tokens and node not in routers and node is not head and (found := _as_linear(node)):
            x, site = found
            node.become(ops.linear, x, sites.setdefault(site.name, site))
            _keep_leading_axes(node, users[node])
        elif node.op is aten.embedding.default and before(node.args[1], ops.RELABELLING).op is ops.tokens:
            stored = node.args[0]
            if stored.op is ops.weight and set(users[stored]) <= {node, head}:
                node.become(
                    ops.embedding, before(node.args[1], ops.RELABELLING), stored.args[0], stored.shape, node.shape
                )
    return _as_head(head, users)


def _nearest_products(output: Node) -> list[Node]:
    return [each for each in ancestors(output, stop=lambda node: node.op in PRODUCTS) if each.op in PRODUCTS]


def _as_linear(node: Node) -> tuple[Node, ops.Linear] | None:
    """Return the input and the site of a product of one row for each token with a module's weight."""
    if node.op not in PRODUCTS or node.kwargs:
        return None
    transposed = node.op is aten.addmm.default  # GPT-2's `Conv1D`.
    x, stored, *biases = (*node.inputs[1:], node.inputs[0]) if transposed else node.inputs
    if stored.op is not ops.weight or len(stored.shape) != 2 or [n for n in x.shape[:-1] if n != 1] != [Length()]:
        return None
    module, _, suffix = stored.args[0].rpartition(".")
    if suffix != "weight" or any((each.op, each.args) != (ops.weight, (f"{module}.bias",)) for each in biases):
        return None
    matrix = Matrix(parts=(Part(module, node.shape[-1]),), columns=x.shape[-1], transposed=transposed)
    return x, ops.Linear(module, matrix, bool(biases))


def _respell_products(nodes: list[Node]) -> None:
    """Rewrite `x @ weight.T` as the linear layer that it is, and take in the module's bias if that is added next."""
    for node in nodes:
        if node.op is aten.matmul.default and node.args[1].op in (aten.numpy_T.default, aten.t.default):
            if len((stored := node.args[1].args[0]).shape) == 2:
                node.become(aten.linear.default, node.args[0], stored)
        elif node.op is aten.add.Tensor and not node.kwargs and len(node.inputs) == 2:
            product, bias = node.inputs
            is_unbiased = product.op is aten.linear.default and len(product.inputs) == 2
            if is_unbiased and bias.op is ops.weight and bias.scope == f"{product.scope}.bias":
                node.become(aten.linear.default, *product.inputs, bias)


def _keep_leading_axes(node: Node, users: list[Node]) -> None:
    """If a linear layer's result only has its leading axes reshaped, reshape its input instead."""
    if len(users) == 1 and (user := users[0]).op is ops.reshape and user.shape[-1:] == node.shape[-1:]:
        x, site = node.args
        shape = (*user.shape[:-1], x.shape[-1])
        user.become(ops.linear, x.then(ops.reshape, shape, shape=shape), site)


def _find_head(logits: Node) -> Node:
    products = _nearest_products(logits)
    rest = ancestors(logits, stop=lambda node: node in products)
    if len(products) != 1 or any(node.op in (ops.tokens, ops.attention) for node in rest):
        raise UnsupportedError("its logits do not come from one LM head")
    return products[0]


def _as_head(node: Node, users: dict[Node, list[Node]]) -> Node:
    """Make the LM head a site. A bias is added afterwards, as it does not belong to a tied weight's module."""
    bias = node.args[2] if node.op is aten.linear.default and len(node.args) > 2 else None
    found = _as_linear(replace(node, args=node.args[:2]) if bias else node)
    if not found:
        raise UnsupportedError(f"{node.where} is not a plain LM head")
    x, site = found
    # A tied table that the model also reads in other ways stays whole on every rank.
    if all(each is node or each.op is ops.embedding for each in users[node.args[1]]):
        site.matrix = structs.replace(site.matrix, parallel="column")
    head = replace(node) if bias else node
    head.become(ops.linear, x, ops.Linear(LM_HEAD, site.matrix, False))
    if bias:
        node.become(aten.add.Tensor, head, bias)
    return head
