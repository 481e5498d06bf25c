"""Turns the experts' calls into sites, and leaves the routing to the MoE kernel if it is one that kernels know."""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from core.api import Routing
from core.api.models import Router
from core.models.fallback import ops
from core.models.fallback.evaluation import Probe
from core.models.fallback.graph import Node, UnsupportedError, ancestors, before

aten = torch.ops.aten
_PROBED_TOKENS = 64


def read_routing(logits: Node) -> None:
    sites: dict[str, ops.Experts] = {}
    for node in ancestors(logits):
        if node.op is not ops.experts:
            continue
        x, ids, weights, count, hidden, width = node.args
        if node.scope in sites:
            raise UnsupportedError(f"{node.scope} run more than once in a forward pass")
        given = Router(weight=None, top_k=ids.shape[-1], routing="softmax_renormalized")
        site = sites[node.scope] = ops.Experts(node.scope, count, hidden, width, given)
        node.become(ops.experts, x, *((None, None) if _recognize(site, x, ids, weights) else (ids, weights)), site)


def _recognize(site: ops.Experts, x: Node, ids: Node, weights: Node) -> bool:
    """Give the site a router of its own, if one picks the same experts with the same weights on random logits."""

    def is_edge(node: Node) -> bool:
        return node.op is aten.linear.default or isinstance(node.op, ops.Placeholder)

    between = ancestors(ids, weights, stop=is_edge)
    scores = [node for node in between if is_edge(node) and node.op is not ops.weight]
    tensors = [node for node in between if node.op is ops.weight]
    probe = Probe(tokens=_PROBED_TOKENS)
    for node in (*scores, *tensors):
        probe.values[node] = probe.normal(*map(probe.target.resolve, node.shape)) * (0.2 if node in tensors else 2)
    if (probe(weights) < 0).any() or (probe(ids) >= site.count).any():
        raise UnsupportedError(f"{site.name} are routed in a way that core's kernels cannot follow")
    if len(scores) != 1 or (score := scores[0]).op is not aten.linear.default or len(score.inputs) != 2:
        return False
    source, stored = (before(each, ops.RELABELLING) for each in score.inputs)
    if (
        source is not before(x, ops.RELABELLING)
        or stored.op is not ops.weight
        or stored.shape != (site.count, site.hidden)
    ):
        return False
    if [each.shape for each in tensors] not in ([], [(site.count,)]):
        return False
    actual = torch.zeros(_PROBED_TOKENS, site.count).scatter_add(1, probe(ids).long(), probe(weights))
    for router in _candidates(site, between, stored, tensors):
        if probe.agree(actual, _routed(router, probe(score).view_as(actual), *map(probe, tensors))):
            site.router, site.router_tensors = router, {each.args[0]: each for each in (stored, *tensors)}
            return True
    return False


def _candidates(site: ops.Experts, between: list[Node], stored: Node, biases: list[Node]) -> Iterator[Router]:
    """Yield the routers that the numbers in the routing's operations allow, the simplest first."""
    scales = [
        each for node in between if node.op is aten.mul.Tensor for each in node.args if type(each) in (int, float)
    ]
    groupings = [
        (node.args[0].shape[-1], node.args[1])
        for node in between
        if node.op is aten.topk.default and site.count % node.args[0].shape[-1] == 0
        if 2 * node.args[0].shape[-1] <= site.count
    ]
    routings: list[Routing] = ["sigmoid_biased"] if biases else ["softmax", "softmax_renormalized"]
    for (groups, kept), scale in product([(1, 1), *sorted(groupings)], [1.0, *scales]):
        for routing in routings:
            yield Router(
                weight=stored.args[0],
                bias=biases[0].args[0] if biases else None,
                top_k=site.router.top_k,
                routing=routing,
                groups=groups,
                kept_groups=kept,
                routed_scale=float(scale),
            )


def _routed(router: Router, logits: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return each token's weight for every expert, as `Routing` defines it."""
    scores = logits.softmax(-1) if bias is None else logits.sigmoid()
    ranks = (scores if bias is None else scores + bias).unflatten(1, (router.groups, -1))
    by_group = ranks.topk(1 if bias is None else 2).values.sum(-1)
    is_dropped = by_group < by_group.topk(router.kept_groups).values[:, -1:]
    ranks = ranks.masked_fill(is_dropped[..., None], -torch.inf).flatten(1)
    chosen: Tensor = scores * (ranks >= ranks.topk(router.top_k).values[:, -1:])
    return router.routed_scale * (chosen if router.routing == "softmax" else chosen / chosen.sum(-1, keepdim=True))
