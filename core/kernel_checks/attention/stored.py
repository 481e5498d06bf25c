"""Attention cases that check what a KV layout stored, by reading it back with a kernel that is known to be correct."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from core.api import ActivationQuant, AttentionNeed, BuildContext, LatentTransform, SparseTransform
from core.kernel_checks.attention.dense import AttentionCase
from core.kernel_checks.attention.paged import MakeCache, PagedCase
from core.kernel_checks.attention.sparse import SparseCase
from core.kernel_checks.attention.transforms import Stage, Transforms, rms_normed

Shapes = Sequence[tuple[int, int]]


def transformed_case(transforms: Transforms, stage: Stage, make_cache: MakeCache, shapes: Shapes) -> PagedCase:
    """Return a case whose cache is written with real norms and RoPE. The ordinary cases use identity transforms."""
    kind = _NormedSparseCase if transforms.need.variant == "sparse_mla" else _TransformedCase
    return kind(transforms, stage, make_cache, shapes)


def read_back_precision(need: AttentionNeed, activation_quant: ActivationQuant) -> ActivationQuant:
    """Return the precision to check a `transformed_case` at. In a narrow dtype, a layout may round at any step."""
    is_narrow = {need.dtype, need.kv_dtype} != {"float32"}
    return "fp8" if is_narrow and activation_quant == "none" else activation_quant


def moved_case(make_case: Callable[[MakeCache], PagedCase], make_cache: MakeCache) -> PagedCase:
    """Return a case whose tokens are written to the wrong slots, and then put in the right ones by a single `move`."""
    case = make_case(lambda need, context, pages: _Misplacing(make_cache(need, context, pages), need, context, pages))
    case.cache = case.cache.put_right()
    if isinstance(case, SparseCase) and case.keyless_cache is not None:
        case.keyless_cache = case.keyless_cache.put_right()
    return case


class _TransformedCase(AttentionCase):
    def __init__(self, transforms: Transforms, stage: Stage, make_cache: MakeCache, shapes: Shapes) -> None:
        self._transforms, self._transform = transforms, transforms.at(stage)
        super().__init__(transforms.need, transforms.context, make_cache, shapes)

    def _write_heads(self, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = self._write(slots)
        return q, k.repeat_interleave(self._need.group_size, dim=1), v.repeat_interleave(self._need.group_size, dim=1)

    def _write_latents(self, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self._expanded(*self._write(slots))

    def _write(self, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Write one sequence through the transform. Its queries are random, so only the stored values are tested."""
        parts = []
        for step in self._steps(len(slots)):
            tokens = self._transforms.tokens(len(slots[step]))
            tokens.write(self.cache, slots[step], self._transform)
            parts.append(tokens.expected(self._transform)[1:])
        first, second = self._as_cached_kv(
            *(torch.cat(each).to(self._context.dtype) for each in zip(*parts, strict=True))
        )
        return self._noise(len(slots), self._need.heads, self._need.head_dim) / 2, first, second


class _NormedSparseCase(SparseCase):
    """A `SparseCase` that also normalizes the latents. The base class already tests RoPE and the index key's norm."""

    def __init__(self, transforms: Transforms, stage: Stage, make_cache: MakeCache, shapes: Shapes) -> None:
        self._norm = cast(LatentTransform, transforms.at(stage))
        super().__init__(transforms.need, transforms.context, make_cache, shapes)

    def _exact_transform(self) -> SparseTransform:
        exact = super()._exact_transform()
        return replace(exact, latent=replace(self._norm, cos_sin=exact.latent.cos_sin))

    def _attend(self, q: Tensor, cached: Tensor, picked: Tensor) -> tuple[Tensor, Tensor]:
        latents, rotary = cached.split([self._need.latent_dim, self._need.rope_dim], dim=1)
        normed = rms_normed(latents, self._norm.norm_weight, self._norm.norm_eps)
        return super()._attend(q, torch.cat([normed, rotary], dim=1), picked)


class _Misplacing:
    """Wraps a cache and redirects writes to permuted slots. The later move overlaps, as it does after a tree verify."""

    def __init__(self, cache: Any, need: AttentionNeed, context: BuildContext, pages: int) -> None:
        self._cache, self._written, self._first = cache, list[Tensor](), need.page_size
        order = torch.randperm((pages - 1) * need.page_size, generator=torch.Generator().manual_seed(0))
        self._wrong_slots = (order + self._first).to(context.device)

    def write(self, *arguments: Any) -> Any:
        return self._cache.write(*self._misplaced(*arguments))

    def write_index(self, *arguments: Any) -> Any:
        return self._cache.write_index(*self._misplaced(*arguments))

    def _misplaced(self, *arguments: Any) -> tuple[Any, ...]:
        *tokens, slots, transform = arguments
        # Do not compute the slots last: a fused write reads them without waiting for the kernel just before it.
        elsewhere = self._wrong_slots[slots - self._first].int()
        self._written.append(slots.long())
        return *tokens, elsewhere, transform

    def put_right(self) -> Any:
        """Move every token to its own slot, and return the real cache."""
        destinations = torch.cat(self._written).unique()
        self._cache.move(self._wrong_slots[destinations - self._first], destinations)
        return self._cache
