"""Turns the Plan's sites into layers. A site that was not described and negotiated cannot be built."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from msgspec import structs
from torch import Tensor

from core.api import (
    AttentionNeed,
    BuildContext,
    CompressedTransform,
    Dispatcher,
    ExpertWeights,
    KVScales,
    LatentTransform,
    LayerParameters,
    MoEKernel,
    Phase,
    QKTransform,
    RecurrentWeights,
    SparseTransform,
)
from core.api.models import LM_HEAD, ModelDescription, Rope, StartsWithLinear
from core.checkpoint.assembly import Shard
from core.checkpoint.updates.store import WeightStore
from core.layers.all_to_all import AllToAllExperts, Route
from core.layers.attention import Attention, KVWriter, LatentAttention, PlainAttention, UnfusedAttention
from core.layers.block_sparse import BlockSparseAttention
from core.layers.by_tokens import joined
from core.layers.compressed import CompressedAttention
from core.layers.experts import Experts, LatentExperts, RoutedExperts
from core.layers.feeding import FedLinear, FeedingAddNorm, InputFormats, activated
from core.layers.groups import Group, Ranks
from core.layers.linear import Linear
from core.layers.lora import LoRAPool
from core.layers.norm import AddNorm, Norm, QKNormAcrossHeads
from core.layers.recurrent import Recurrent
from core.layers.rope import cos_sin_table
from core.layers.sparse import Indexer, SparseAttention
from core.layers.vocabulary import AbsentEmbedding, Embedding, Head, absent_head
from core.ops import Ops
from core.plan import Binding


class Builder:
    """Makes one model's layers by site name. `core.api.models.Builder` documents each method."""

    def __init__(
        self,
        model: ModelDescription,
        context: BuildContext,
        ops: Ops,
        kernels: Mapping[Binding, Any],
        weights: WeightStore,
        ranks: Ranks,
        adapters: LoRAPool | None = None,
        layers: range | None = None,
    ) -> None:
        self.layers = layers or range(model.num_layers)
        self._has_head = self.layers.stop == model.num_layers
        self.context = context
        self.ops = ops
        self.group = ranks.attention
        self.recurrents: list[Recurrent] = []
        """The recurrent layers built so far, whose states the engine commits after verifying draft tokens."""
        self._ranks = ranks
        self._adapters = adapters
        self._shard = Shard(ranks.attention.rank)
        self._weights = weights
        self._tensors = model.tensors
        self._pools = model.pooling is not None
        self._linears = {site.name: site for site in model.linears}
        self._experts = {site.name: site for site in model.experts}
        self._attentions = {site.name: site for site in model.attentions}
        by_need: dict[tuple[tuple[str, ...], Phase | None], dict[Binding, Any]] = {}
        self._dispatchers: dict[str, Dispatcher[Any]] = {}
        for binding, kernel in kernels.items():
            if binding.kind == "dispatch":
                self._dispatchers |= dict.fromkeys(binding.sites, kernel)
            else:
                by_need.setdefault((binding.sites, binding.phase), {})[binding] = kernel
        self._kernels: dict[str, dict[Phase | None, Any]] = {}
        self._input_formats: dict[str, InputFormats] = {}
        for (sites, phase), ranges in by_need.items():
            kernel = joined(ranges)
            if any(each.takes != "plain" for each in ranges):
                self._input_formats |= dict.fromkeys(sites, InputFormats(ranges))
            for site in sites:
                self._kernels.setdefault(site, {})[phase] = kernel

    def has_site(self, name: str) -> bool:
        return name in self._kernels

    def has_tensor(self, name: str) -> bool:
        return name in self._tensors

    def tensor(self, name: str) -> Tensor:
        """Load a tensor that no backend holds, such as a norm's weight."""
        return self._weights.tensor(name, self._shard)

    def cos_sin(self, rope: Rope) -> Tensor:
        return cos_sin_table(rope.frequencies, rope.magnitude, self.context)

    def embedding(self, name: str) -> Embedding | AbsentEmbedding:
        described = self._tensors[name]
        if self.layers.start:
            return AbsentEmbedding(described, self.context)
        return Embedding(self.tensor(name), described.starts, self.group)

    def head(self, name: str) -> Callable[[Tensor], Tensor]:
        if not self._has_head or (self._pools and name == LM_HEAD):
            return absent_head
        return Head(self.linear(name), self._linears[name].matrix.parts[0].starts, self.group)

    def norm(self, name: str, eps: float, *, offset: float = 0.0) -> Norm:
        return Norm(self.ops, self._norm_weight(name, offset), eps)

    def add_norm(
        self,
        name: str,
        eps: float,
        scale: float = 1.0,
        *,
        offset: float = 0.0,
        all_reduce: bool = True,
        feeds: object = None,
    ) -> Callable[[Tensor, Tensor], Any]:
        norm = AddNorm(self.ops, self._norm_weight(name, offset), eps, scale, self.group if all_reduce else Group())
        reader = feeds.input_linear if isinstance(feeds, StartsWithLinear) else None
        return FeedingAddNorm(norm, reader.takes) if isinstance(reader, FedLinear) else norm

    def qk_norm_across_heads(self, name: str, eps: float) -> QKNormAcrossHeads:
        """Build the norms with the shards of their weights that match this rank's rows of the QKV projection."""
        q, k, _ = self._linears[f"{name}.qkv"].matrix.parts
        shards = [
            self.tensor(f"{name}.{norm}.weight").narrow(
                0, part.starts[self.group.rank] if part.starts else 0, part.rows
            )
            for norm, part in (("q_norm", q), ("k_norm", k))
        ]
        return QKNormAcrossHeads(self.ops, torch.cat(shards), q.rows, eps, self.group)

    def _norm_weight(self, name: str, offset: float) -> Tensor:
        stored = self.tensor(f"{name}.weight")
        return stored + offset if offset else stored

    def linear(self, name: str) -> Linear:
        site, kernel = self._linears[name], self._kernels[name][None]
        store = self._weights
        base = Linear(
            kernel, store.keep(lambda: kernel.prepare(store.matrix(name, site.matrix, self._shard, site.bias)))
        )
        if name in self._input_formats:
            base = FedLinear(kernel, base.weights, self._input_formats[name])
        return self._adapters.adapted(name, base) if self._adapters else base

    def activated_linear(self, name: str, activation: str, swiglu_limit: float = 0.0) -> Callable[[Tensor], Tensor]:
        return activated(self.ops, self.linear(name), activation, swiglu_limit)

    def expanded(self, name: str) -> Tensor:
        """Load a linear site's weight as a dequantized matrix, for a model that uses the matrix itself."""

        def load() -> Tensor:
            stored = self._weights.matrix(name, self._linears[name].matrix, self._shard)
            return stored.dequantize(stored.tensors).to(self.context.dtype)

        return self._weights.keep(load)

    def experts(self, name: str) -> Callable[..., Tensor]:
        """Build an MoE layer from its router and this rank's shard of the experts."""
        if name in self._dispatchers:
            return partial(self._all_to_all(name).by_router, self._route(name))
        return Experts(self._router(name), *self._prepared_experts(name), self._ranks.dp_group)

    def latent_experts(self, name: str) -> Callable[..., Tensor]:
        if name in self._dispatchers:
            return partial(self._all_to_all(name).on_latents, self._route(name))
        return LatentExperts(self._router(name), *self._prepared_experts(name), self._ranks.dp_group)

    def routed_experts(self, name: str) -> Callable[..., Tensor]:
        if name in self._dispatchers:
            return self._all_to_all(name).routed
        return RoutedExperts(*self._prepared_experts(name), self._ranks.dp_group)

    def _all_to_all(self, name: str) -> AllToAllExperts:
        return AllToAllExperts(self._dispatchers[name], *self._prepared_experts(name), self.group)

    def _route(self, name: str) -> Route:
        """Build the function that selects an MoE layer's experts, for a kernel that takes its tokens routed."""
        router, logits, route = self._experts[name].router, self._router(name), self.context.route
        method = {key: getattr(router, key) for key in ("routing", "groups", "kept_groups", "routed_scale")}
        need = structs.replace(self._kernels[name][None].need, routed=False, **method)
        bias = self.tensor(router.bias) if router.bias else None
        return lambda x: route(need, logits(x), bias)

    def _router(self, name: str) -> Callable[[Tensor], Tensor]:
        """Build the function that gives an MoE layer's router logits."""
        router, logits = self._experts[name].router, self.ops.router_logits
        weight, bias = self.tensor(str(router.weight)), self.tensor(router.logit_bias) if router.logit_bias else None
        return lambda x: logits(x, weight, bias)

    def _prepared_experts(self, name: str) -> tuple[MoEKernel[Any], Any]:
        site, kernel = self._experts[name], self._kernels[name][None]
        tp_group = self._ranks.tp_cpu_group
        group, tp_rank = divmod(tp_group.rank, tp_group.size // kernel.need.ep_size)
        shard = Shard(tp_rank, first_expert=group * site.down.experts)

        def load() -> ExpertWeights:
            return ExpertWeights(
                gate_up=self._weights.matrix(name, site.gate_up, shard, site.bias),
                down=self._weights.matrix(name, site.down, shard, site.bias),
                first_expert=shard.first_expert,
                routing_bias=self.tensor(site.router.bias) if site.router.bias and not kernel.need.routed else None,
            )

        return kernel, self._weights.keep(lambda: kernel.prepare(load()))

    def attention(self, name: str, transform: QKTransform) -> Callable[..., Tensor]:
        """Build a GQA layer. It uses the cache's fused write, unless the KV layout offers only `store` for its RoPE."""
        site, kernels = self._attentions[name], self._kernels[name]
        if site.rope == "none":
            raise ValueError(f"{name} is described with rope 'none', so it must be built with plain_attention")
        if (width := transform.cos_sin.shape[1]) != (described := site.rotary_dim or site.head_dim):
            raise ValueError(f"{name} is described with RoPE on {described} values, but its table has {width}")
        if self._attention_need(name).rope == "none":
            return UnfusedAttention(transform, self._plain_attention(name))
        transform = replace(transform, kv_scales=self._kv_scales(name))
        return Attention(site.kv_source or name, site.kv_source is None, transform, kernels, self._parameters(name))

    def kv_writer(self, name: str, transform: QKTransform) -> Callable[..., None]:
        return KVWriter(name, self._attention_need(name), replace(transform, kv_scales=self._kv_scales(name)))

    def _parameters(self, name: str) -> LayerParameters | None:
        """Load a GQA site's sinks and KV scales. None if it has neither, so that its kernel is called by `run`."""
        need = self._attention_need(name)
        sinks = self.tensor(f"{name}.sinks") if need.sinks else None
        return LayerParameters(sinks, self._kv_scales(name)) if need.sinks or need.kv_scaled else None

    def _kv_scales(self, name: str) -> KVScales:
        names = self._attentions[name].kv_scales if self._attention_need(name).kv_scaled else ()
        return KVScales(*map(self._weights.scale, names))

    def _attention_need(self, name: str) -> AttentionNeed:
        """Return the need of a site's first phase. All of its phases agree on the heads and the cache."""
        need: AttentionNeed = next(iter(self._kernels[name].values())).need
        return need

    def plain_attention(self, name: str) -> Callable[..., Tensor]:
        if (rope := self._attentions[name].rope) != "none":
            raise ValueError(f"{name} is described with rope {rope!r}, but plain_attention needs 'none'")
        return self._plain_attention(name)

    def _plain_attention(self, name: str) -> PlainAttention:
        source, kernels = self._attentions[name].kv_source, self._kernels[name]
        return PlainAttention(
            source or name,
            source is None,
            self._attention_need(name),
            self.context.dtype,
            kernels,
            self._parameters(name),
        )

    def block_sparse_attention(
        self, name: str, transform: QKTransform, index_transform: QKTransform
    ) -> Callable[..., Tensor]:
        transform = replace(transform, kv_scales=self._kv_scales(name))
        return BlockSparseAttention(name, transform, index_transform, self._kernels[name], self._parameters(name))

    def latent_attention(
        self, name: str, transform: LatentTransform, w_k: Tensor, w_v: Tensor
    ) -> Callable[..., Tensor]:
        return LatentAttention(name, transform, w_k, w_v, self._kernels[name])

    def sparse_attention(
        self, name: str, transform: SparseTransform, w_k: Tensor, w_v: Tensor
    ) -> Callable[..., Tensor]:
        indexer = None
        if not self._attentions[name].reuses_picks:
            indexer = Indexer(self.linear(f"{name}.indexer.queries"), self.linear(f"{name}.indexer.weights"), transform)
        return SparseAttention(name, transform, w_k, w_v, indexer, self._kernels[name])

    def compressed_attention(self, name: str, transform: CompressedTransform) -> Callable[..., Tensor]:
        return CompressedAttention(name, transform, self._kernels[name])

    def recurrent(self, name: str) -> Callable[..., Tensor]:
        def optional(suffix: str) -> Tensor | None:
            return self.tensor(f"{name}.{suffix}") if self.has_tensor(f"{name}.{suffix}") else None

        def prepare() -> dict[Phase | None, Any]:
            weights = RecurrentWeights(
                conv=self.tensor(f"{name}.conv1d.weight").squeeze(1),
                conv_bias=optional("conv1d.bias"),
                a_log=self.tensor(f"{name}.A_log"),
                dt_bias=self.tensor(f"{name}.dt_bias"),
                skip=optional("D"),
                norm=self.tensor(f"{name}.norm.weight"),
            )
            return {phase: kernel.prepare(weights) for phase, kernel in self._kernels[name].items()}

        layer = Recurrent(name, self._kernels[name], self._weights.keep(prepare))
        self.recurrents.append(layer)
        return layer
