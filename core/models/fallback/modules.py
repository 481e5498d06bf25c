"""Builds a traced model in the engine: gives each node of its graph the layer that core has for it."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from core.api import QKTransform
from core.api.models import LM_HEAD, Batch, Builder, Capture, Config, Embedding
from core.models.fallback import ops
from core.models.fallback.analysis import Analysis, analyze
from core.models.fallback.evaluation import Evaluator
from core.models.fallback.graph import Node, Target, ancestors
from core.models.fallback.program import BATCH, Program

Step = Callable[..., Any]


def build(config: Config, builder: Builder) -> "TracedModel":
    return TracedModel(analyze(config), builder)


class TracedModel:
    """A `Model` whose one layer is the whole graph up to the LM head. Its decoder layers may share any tensors."""

    def __init__(self, analysis: Analysis, builder: Builder) -> None:
        layers, hidden = _Layers(builder), analysis.head.args[0]
        nodes = ancestors(hidden)
        # The head loads first, because a backend that repacks it holds it twice.
        self._head = Program(analysis.logits, hidden, layers.constants, layers.bind)
        tokens = next(node for node in nodes if node.op is ops.tokens)
        self._body = Program(hidden, tokens, layers.constants, layers.bind)
        self._embeddings = layers.embeddings
        self._hidden_shape = tuple(size if isinstance(size, int) else -1 for size in hidden.shape)
        self.layers = [self._run]

    @property
    def embedding(self) -> Embedding:
        return self._embeddings[0]

    def embed(self, tokens: Tensor, batch: Batch) -> tuple[Tensor, None]:
        return tokens, None

    def _run(self, tokens: Tensor, carried: None, batch: Batch, capture: Capture | None) -> Tensor:
        return _rows(self._body(tokens, len(tokens), batch))

    def finish(self, x: Tensor, carried: None) -> tuple[Tensor, Tensor]:
        return x, x

    def logits(self, hidden_states: Tensor) -> Tensor:
        return _rows(self._head(hidden_states.view(self._hidden_shape), len(hidden_states)))


class _Layers:
    """Builds core's layers for a graph's nodes. Kernels take contiguous `[tokens, features]`, so steps convert."""

    def __init__(self, builder: Builder) -> None:
        self._builder, self._group, context = builder, builder.group, builder.context
        self._dtype = context.dtype
        target = Target(0, self._group.size, context.dtype, context.device)
        self.constants = Evaluator(target, context.context_length, lambda node: builder.tensor(node.args[0]))
        self.embeddings: list[Embedding] = []
        # A module that runs several times is built once, and layers share a RoPE table.
        self._linear, self._cos_sin = cache(self._build_linear), cache(self._build_cos_sin)

    def bind(self, node: Node) -> Node:
        """Return the node with core's layer as its operation, or the node itself if it is plain PyTorch."""
        x, record = node.args[:1], node.args[-1] if node.args else None
        steps: dict[Any, Callable[[], tuple[Any, ...]]] = {
            ops.positions: lambda: (lambda batch: batch.positions, BATCH),
            ops.embedding: lambda: (self._embedding(node.args[1]), *x, record),
            ops.linear: lambda: (self._linear(record), *x),
            ops.rms_norm: lambda: (self._norm(node.args[2]), *x),
            ops.add_norm: lambda: (self._add_norm(node.args[2]), *node.args[:2]),
            ops.silu_and_mul: lambda: (_on_rows(self._builder.ops.silu_and_mul), *x),
            ops.gelu_and_mul: lambda: (_on_rows(self._builder.ops.gelu_and_mul), *x, None),
            ops.attention: lambda: (self._attention(node.args[3]), *node.args[:3], BATCH),
            ops.fused_attention: lambda: (self._fused_attention(node.args[1]), *x, BATCH),
            ops.local_heads: lambda: (_local_heads, *x, self._group.rank, self._group.size),
            ops.all_heads: lambda: (self._all_heads(), *x),
            ops.experts: lambda: (self._experts(node.args[3]), *node.args[:3], BATCH),
        }
        if node.op not in steps:
            return node
        op, *args = steps[node.op]()
        return replace(node, op=op, args=tuple(args))

    def _embedding(self, name: str) -> Step:
        self.embeddings.append(embedding := self._builder.embedding(name))
        return lambda tokens, shape: embedding(tokens).view(shape)

    def _build_linear(self, record: ops.Linear) -> Step:
        is_sharded_head = record.name == LM_HEAD and record.matrix.parallel
        layer = (self._builder.head if is_sharded_head else self._builder.linear)(record.name)
        dtype, all_reduce = self._dtype, self._group.all_reduce
        if record.matrix.parallel == "row":
            return _on_rows(lambda x: all_reduce(layer(x.to(dtype))))
        return _on_rows(lambda x: layer(x.to(dtype)))

    def _norm(self, norm: ops.Norm) -> Step:
        return _on_rows(self._builder.norm(norm.name, norm.eps, offset=norm.offset))

    def _add_norm(self, norm: ops.Norm) -> Step:
        layer = self._builder.add_norm(norm.name, norm.eps, offset=norm.offset, all_reduce=False)

        def add_norm(update: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
            total = _rows(residual)
            return total.view(residual.shape), layer(_rows(update), total).view(residual.shape)

        return add_norm

    def _attention(self, record: ops.Attention) -> Step:
        layer, dim = self._builder.plain_attention(record.site.name), record.site.head_dim

        def attention(q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
            return _as_heads(layer(q[0].transpose(0, 1), k[0].transpose(0, 1), v[0].transpose(0, 1), batch), dim)

        return attention

    def _fused_attention(self, record: ops.Attention) -> Step:
        stored = [(self._builder.tensor(f"{each.name}.weight"), each.offset) for each in record.norms]
        weights: Any = tuple(each + offset if offset else each for each, offset in stored) or None
        eps = record.norms[0].eps if record.norms else 0.0
        transform = QKTransform(self._cos_sin(record.cos_sin, record.rotated // 2), weights, eps)
        layer, dim = self._builder.attention(record.site.name, transform), record.site.head_dim
        return lambda qkv, batch: _as_heads(layer(_rows(qkv), batch), dim)

    def _build_cos_sin(self, cos_sin: tuple[Node, ...], pairs: int) -> Tensor:
        """Compute the RoPE table with the model's own operations, in float32."""
        length = self._builder.context.context_length
        target = replace(self.constants.target, tokens=length, dtype=torch.float32)
        evaluate = Evaluator(target, length, lambda node: self.constants(node).float())
        return torch.cat([evaluate(each).reshape(length, -1)[:, :pairs] for each in cos_sin], dim=1).float()

    def _all_heads(self) -> Step:
        group = self._group

        def all_heads(x: Tensor) -> Tensor:
            lower, higher = group.rank * x.shape[2], (group.size - 1 - group.rank) * x.shape[2]
            return group.all_reduce(pad(x, (0, 0, lower, higher))) if group.size > 1 else x

        return all_heads

    def _experts(self, record: ops.Experts) -> Step:
        dtype, all_reduce = self._dtype, self._group.all_reduce
        layer: Step = (self._builder.experts if record.router.weight else self._builder.routed_experts)(record.name)

        def experts(x: Tensor, ids: Tensor | None, weights: Tensor | None, batch: Batch) -> Tensor:
            routing = () if ids is None else (ids, weights)
            return all_reduce(layer(_rows(x.to(dtype)), *routing, batch.dp_max_tokens)).view(x.shape)

        return experts


def _local_heads(x: Tensor, rank: int, ways: int) -> Tensor:
    """Return a rank's heads. With fewer heads than ranks, neighbouring ranks have the same one."""
    return x.narrow(1, rank * x.shape[1] // ways, max(x.shape[1] // ways, 1))


def _as_heads(x: Tensor, dim: int) -> Tensor:
    return x.view(1, len(x), x.shape[1] // dim, dim)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1]).contiguous()


def _on_rows(layer: Step) -> Step:
    """Let a layer for `[rows, features]` take any leading axes."""
    return lambda x, *others: layer(_rows(x), *others).unflatten(0, x.shape[:-1])
