"""Checks of a KV layout that need no attention kernel.

A cache's bytes are opaque outside its layout, so these checks look only at the queries that it returns, how much memory
it holds, and whether that memory changes. `core.kernel_checks.stored` reads the contents back through a kernel.
"""

import gc
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from core.api import AttentionNeed, BuildContext
from core.api.needs import GQA_VARIANTS
from core.kernel_checks.causes import NotRun, blaming
from core.kernel_checks.compare import assert_close
from core.kernel_checks.paged import MakeCache
from core.kernel_checks.transforms import Stage, Transforms

_TOKENS = 17
_MEASURED_SLOTS = 1024
_SIZE_TOLERANCE = 0.01
"""The fraction by which a cache may exceed `bytes_per_token`, to allow for a few bytes of overhead per page."""


def layout_name(need: AttentionNeed) -> str:
    """Name a need's KV layout for a message, with the need's RoPE if that is partial."""
    return f"the KV layout {need.kv_layout}" + (" with partial RoPE" if need.rope == "partial" else "")


def check_size(make_cache: MakeCache, need: AttentionNeed, context: BuildContext, declared: int) -> None:
    """Check that a cache grows by at most the declared `bytes_per_token`, by which the planner sizes the pool."""
    pages, name = 1 << (_MEASURED_SLOTS // need.page_size).bit_length(), layout_name(need)
    small, large = (sum(each.nbytes for each in _memory(make_cache(need, context, n))) for n in (pages, 2 * pages))
    if (taken := (large - small) / (pages * need.page_size)) > declared * (1 + _SIZE_TOLERANCE):
        raise AssertionError(
            f"bytes_per_token of {name} is too small: it says {declared:,}, but a token takes {taken:,g}"
        )


class LayoutCase:
    """The checks of one KV layout for one attention need."""

    def __init__(self, make_cache: MakeCache, transforms: Transforms) -> None:
        self._make_cache, self._transforms, self._need = make_cache, transforms, transforms.need
        self._name = layout_name(self._need)

    def check_size(self, declared: int) -> None:
        check_size(self._make_cache, self._need, self._transforms.context, declared)

    def check_queries(self, stage: Stage, count: int = _TOKENS) -> None:
        """Check that the queries from `write` and `transform_queries` match the reference."""
        cache, slots = self._cache_for(count)
        tokens, transform = self._transforms.tokens(count), self._transforms.at(stage)
        expected = tokens.expected(transform)[0]
        with blaming(f"write of {self._name} gets the {stage} of the queries wrong"):
            assert_close(tokens.write(cache, slots, transform), expected)
        if self._need.variant in GQA_VARIANTS:
            with blaming(f"transform_queries of {self._name} gets the {stage} wrong"):
                assert_close(tokens.transform_queries(cache, transform), expected)

    def check_applies(self, stage: Stage) -> None:
        """Check that this stage of the transform changes what `write` stores."""
        (cache, slots), tokens = self._cache_for(_TOKENS), self._transforms.tokens(_TOKENS)
        tokens.write(cache, slots, self._transforms.without(stage))
        before = _contents(cache)
        tokens.write(cache, slots, self._transforms.at(stage))
        if torch.equal(before, _contents(cache)):
            raise AssertionError(f"write of {self._name} omits the {stage}: it stores the same with it as without")

    def check_stores(self) -> None:
        """Check that `store` changes the cache's contents."""
        cache, slots = self._cache_for(_TOKENS)
        before = _contents(cache)
        self._transforms.tokens(_TOKENS).store(cache, slots)
        if torch.equal(before, _contents(cache)):
            raise AssertionError(f"store of {self._name} does nothing")

    def check_moves(self) -> None:
        """Check that `move` changes the cache's contents."""
        cache, slots = self._cache_for(_TOKENS)
        self._transforms.tokens(_TOKENS).write(cache, slots, self._transforms.at("rotation"))
        before = _contents(cache)
        cache.move(slots.long(), slots.long().roll(1))
        if torch.equal(before, _contents(cache)):
            raise AssertionError(f"move of {self._name} does nothing")

    def _cache(self, pages: int) -> Any:
        return self._make_cache(self._need, self._transforms.context, pages)

    def _cache_for(self, tokens: int) -> tuple[Any, Tensor]:
        """Return a new cache, and its first `tokens` slots after the null page."""
        page_size, device = self._need.page_size, self._transforms.context.device
        slots = torch.arange(page_size, page_size + tokens, dtype=torch.int32, device=device)
        return self._cache(1 + -(-tokens // page_size)), slots


def _memory(cache: object) -> list[Tensor]:
    """Return the bytes of every tensor that a cache holds, at any depth. Views of one storage count once."""
    storages = {each.untyped_storage().data_ptr(): each for each in _tensors(cache, set())}
    if not storages:
        raise NotRun("the cache holds no tensors")
    return [each.new_empty(0, dtype=torch.uint8).set_(each.untyped_storage()) for each in storages.values()]


def _contents(cache: object) -> Tensor:
    return torch.cat([each.cpu() for each in _memory(cache)])


def _tensors(holder: object, seen: set[int]) -> Iterator[Tensor]:
    if isinstance(holder, Tensor):
        yield holder
    elif id(holder) not in seen and not isinstance(holder, type | ModuleType | FunctionType):
        seen.add(id(holder))
        for each in gc.get_referents(holder):
            yield from _tensors(each, seen)
