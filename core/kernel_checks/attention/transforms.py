"""Float32 references for the norms and RoPE that a KV cache applies in `write`."""

from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from core.api import AttentionNeed, BuildContext, LatentTransform, QKTransform, SparseTransform
from core.api.needs import GQA_VARIANTS
from core.kernel_checks.attention.paged import kv_scales_for
from core.kernel_checks.attention.sparse import rope_interleaved, rope_neox

Stage = Literal["rotation", "QK norm", "value norm", "latent norm"]
"""How much of the transform a check applies. Each stage includes the earlier ones, so the first to fail is at fault."""

_EPSILON = 0.5
"""A norm epsilon far larger than any model's, so that a norm that ignores it fails."""


def stages_of(need: AttentionNeed) -> tuple[Stage, ...]:
    """Return the stages of the transform that the need's attention variant has, in order."""
    if need.rope == "none":
        return ()
    return ("rotation", "QK norm", "value norm") if need.variant in GQA_VARIANTS else ("rotation", "latent norm")


def rms_normed(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """Apply RMSNorm in float32, with an optional weight."""
    normed = x.float() * (x.float().square().mean(dim=-1, keepdim=True) + eps).rsqrt()
    return normed if weight is None else normed * weight.float()


class Transforms:
    """Generates the transforms for a layout's checks: random RoPE angles for every position, and random norm
    weights.
    """

    def __init__(self, need: AttentionNeed, context: BuildContext) -> None:
        self.need, self.context = need, context
        self._generator = torch.Generator(context.device).manual_seed(0)
        rotated = need.rope_dim or need.rotary_dim or need.head_dim
        angles = self._uniform(context.context_length, rotated // 2) * (2 * torch.pi)
        self._cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)
        self._weights = [0.25 + 1.5 * self._uniform(need.latent_dim or need.head_dim) for _ in range(2)]

    def tokens(self, count: int) -> "Tokens":
        """Generate tokens at random positions. Their RMS is not 1, so that a norm changes them."""
        need, dtype = self.need, self.context.dtype
        heads = need.heads + 2 * need.kv_heads * (need.variant in GQA_VARIANTS)
        projected, rest = (
            (6 * self._uniform(count, *shape) - 3).to(dtype)
            for shape in [(heads, need.head_dim), (need.latent_dim + need.rope_dim + need.index_dim + 16,)]
        )
        positions = (self._uniform(count) * (self.context.context_length - 1)).round().int()
        return Tokens(need, projected, rest, positions)

    def at(self, stage: Stage) -> QKTransform | LatentTransform:
        """Return the transform that applies everything up to and including `stage`."""
        first, second = (each.to(self.context.dtype) for each in self._weights)
        if self.need.variant not in GQA_VARIANTS:
            # MLA always has a norm. This one is the identity, because its epsilon dominates the mean square.
            idle = LatentTransform(self._cos_sin, torch.full_like(first, 2.0**15), 2.0**30)
            return idle if stage == "rotation" else LatentTransform(self._cos_sin, first, _EPSILON)
        scales = kv_scales_for(self.need)
        if stage == "value norm":  # The models that have it keep their norms' weights in float32.
            return QKTransform(self._cos_sin, (first.float(), second.float()), _EPSILON, True, scales)
        return QKTransform(self._cos_sin, None if stage == "rotation" else (first, second), _EPSILON, False, scales)

    def without(self, stage: Stage) -> QKTransform | LatentTransform:
        """Return the transform `at(stage)` without its last stage."""
        transform, stages = self.at(stage), stages_of(self.need)
        if stage == "rotation":
            cos, sin = self._cos_sin.chunk(2, dim=1)
            return replace(transform, cos_sin=torch.cat([torch.ones_like(cos), torch.zeros_like(sin)], dim=1))
        if isinstance(transform, QKTransform) and transform.norms_values:
            return replace(transform, norms_values=False)
        return self.at(stages[0])

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, device=self.context.device)


class Tokens:
    """The projection outputs of some random tokens, which can be written to a cache of any attention variant."""

    def __init__(self, need: AttentionNeed, heads: Tensor, rest: Tensor, positions: Tensor) -> None:
        self._need, self._heads, self._positions = need, heads, positions
        # Strided by token, as parts of a fused projection are.
        self._latents = rest[:, : need.latent_dim + need.rope_dim]
        self._index_keys = rest[:, need.latent_dim + need.rope_dim :][:, : need.index_dim]

    def write(self, cache: Any, slots: Tensor, transform: QKTransform | LatentTransform) -> Tensor:
        """Write the tokens to these slots, and return the queries as the cache has transformed them."""
        queries: Tensor = self._heads.clone()
        if isinstance(transform, QKTransform):
            queries = cache.write(queries.flatten(1), self._positions, slots, transform)
        elif self._need.variant == "mla":
            cache.write(queries, _copy(self._latents), self._positions, slots, transform)
        else:
            ones = torch.ones(self._need.index_dim, device=slots.device)
            sparse = SparseTransform(transform, ones, torch.zeros_like(ones), _EPSILON)
            cache.write(queries, _copy(self._latents), _copy(self._index_keys), self._positions, slots, sparse)
        return queries

    def store(self, cache: Any, slots: Tensor) -> None:
        """Store the tokens' keys and values in these slots, with no transform."""
        cache.store(*self._heads[:, self._need.heads :].chunk(2, dim=1), slots)

    def transform_queries(self, cache: Any, transform: QKTransform | LatentTransform) -> Tensor:
        own = self._heads[:, : self._need.heads].flatten(1).clone(memory_format=torch.contiguous_format)
        queries: Tensor = cache.transform_queries(own, self._positions, transform)
        return queries

    def expected(self, transform: QKTransform | LatentTransform) -> tuple[Tensor, Tensor, Tensor]:
        """Return the reference queries, keys and values, or for MLA the queries, latents and rotary keys."""
        need, (cos, sin) = self._need, transform.cos_sin[self._positions].chunk(2, dim=1)
        if isinstance(transform, LatentTransform):
            latents, rotary = self._latents.float().split([need.latent_dim, need.rope_dim], dim=1)
            normed = rms_normed(latents, transform.norm_weight, transform.norm_eps)
            return (
                rope_interleaved(self._heads.float(), cos[:, None], sin[:, None]),
                normed,
                rope_interleaved(rotary, cos, sin),
            )
        q, k, v = self._heads.float().split([need.heads, need.kv_heads, need.kv_heads], dim=1)
        if weights := transform.norm_weights:
            q, k = rms_normed(q, weights[0], transform.norm_eps), rms_normed(k, weights[1], transform.norm_eps)
        if transform.norms_values:
            v = rms_normed(v, None, transform.norm_eps)
        return rope_neox(q, cos[:, None], sin[:, None]), rope_neox(k, cos[:, None], sin[:, None]), v


def _copy(tensor: Tensor) -> Tensor:
    """Copy a tensor, keeping its strides."""
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
