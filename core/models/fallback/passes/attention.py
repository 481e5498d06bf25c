"""Turns the attention hook's calls into sites, and leaves QK norm and RoPE to the KV cache's fused write if it can."""

from collections import Counter
from itertools import permutations, product

import torch
from msgspec import structs
from torch import Tensor

from core.api.models import AttentionSite
from core.models.fallback import ops
from core.models.fallback.evaluation import Probe
from core.models.fallback.graph import Length, Node, UnsupportedError, ancestors, before, descendants
from core.models.fallback.passes.projections import whole_of


def read_attention(logits: Node) -> None:
    """Give each attention call its site. A module that runs several times gets a KV cache for each."""
    calls: Counter[str] = Counter()
    for layer, node in enumerate(each for each in ancestors(logits) if each.op is ops.attention):
        q, k, v, mask, scale = node.args
        if any(len(x.shape) != 4 or (x.shape[0], x.shape[2]) != (1, Length()) for x in (q, k, v)):
            raise UnsupportedError(f"{node.where} does not attend from each token to the tokens of its sequence")
        if mask and mask.op is not ops.mask:
            raise UnsupportedError(f"{node.where} builds its own attention mask or bias")
        if (window := mask.args[0] if mask else 0) is None:
            raise UnsupportedError(f"{node.where} has a mask that is neither causal nor a causal sliding window")
        site = AttentionSite(
            name=f"{node.scope}.{calls[node.scope]}" if calls[node.scope] else node.scope,
            layer=layer,
            heads=q.shape[1],
            kv_heads=k.shape[1],
            head_dim=q.shape[3],
            scale=scale,
            window=window,
            rope="none",
        )
        calls[node.scope] += 1
        node.become(ops.attention, q, k, v, ops.Attention(site))


def fuse_rope(logits: Node, context: int) -> None:
    """Use `QKTransform` wherever it computes what a model does between its QKV projection and attention."""
    nodes = ancestors(logits)
    from_tokens, from_positions = descendants(nodes, ops.tokens), descendants(nodes, ops.positions)

    def is_edge(node: Node) -> bool:
        return node not in from_tokens or node.op is ops.section or isinstance(node.op, ops.Placeholder)

    for node in (each for each in nodes if each.op is ops.attention):
        paths = [ancestors(x, stop=is_edge) for x in node.inputs]
        sections = [each for path in paths for each in path if is_edge(each) and each in from_tokens]
        by_position = [each for path in paths for each in path if each in from_positions and each not in from_tokens]
        angles = list(dict.fromkeys(before(each, ops.RELABELLING) for each in by_position))
        norms = [each for path in paths for each in path if each.op is ops.rms_norm and each in from_tokens]
        weights = {each for path in paths for each in path if each.op is ops.weight}
        if len(sections) != 3 or len(angles) != 2 or weights != {each.args[1] for each in norms}:
            continue
        if (qkv := whole_of(sections)) and _recognize(node, sections, angles, norms, Probe(context)):
            node.become(ops.fused_attention, qkv, node.args[3])


def _recognize(node: Node, sections: list[Node], angles: list[Node], norms: list[Node], probe: Probe) -> bool:
    """Complete the node's record, if a transform from these angles and norms gives the same on random projections."""
    record, tokens = node.args[3], probe.target.tokens
    dim, kinds = record.site.head_dim, {(each.args[2].width, each.args[2].eps) for each in norms}
    if norms and (len(norms) != 2 or len(kinds) != 1 or norms[0].args[2].width != dim):
        return False
    if any(each.shape[-1] != x.shape[1] * dim for each, x in zip(sections, node.inputs, strict=True)):
        return False
    q, k, v = (probe.feed(each).view(tokens, -1, dim) for each in sections)
    if norms:
        q, k = (ops.rms_norm(x, probe(each.args[1]), each.args[2]) for x, each in zip((q, k), norms, strict=True))
    actual = [probe(x)[0].transpose(0, 1) for x in node.inputs]
    width = min(probe(each).numel() for each in angles) // tokens
    for cos_sin, pairs in product(permutations(angles), (width // 2, width)):
        cos, sin = (probe(each).reshape(tokens, 1, -1)[..., :pairs] for each in cos_sin)
        if 0 < 2 * pairs <= dim and all(map(probe.agree, actual, (_rotated(q, cos, sin), _rotated(k, cos, sin), v))):
            partial = 2 * pairs if 2 * pairs < dim else 0
            record.site = structs.replace(record.site, rope="partial" if partial else "full", rotary_dim=partial)
            record.cos_sin, record.norms = cos_sin, tuple(each.args[2] for each in norms)
            return True
    return False


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    pairs = cos.shape[-1]
    first, second, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)
