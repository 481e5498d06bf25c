"""Checks of a KV layout that need no attention kernel.

A cache's bytes are opaque outside its layout, so these checks look only at the queries that it returns, how much memory
it holds, and whether that memory changes. `stored.py` reads the contents back through a kernel.
"""

import gc
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from core.api import AttentionNeed, BuildContext
from core.api.needs import GQA_VARIANTS
from core.kernel_checks.attention.paged import MakeCache
from core.kernel_checks.attention.transforms import Stage, Transforms
from core.kernel_checks.causes import NotRun, blaming
from core.kernel_checks.compare import assert_close

_TOKENS = 17
_MEASURED_SLOTS = 1024
_SIZE_TOLERANCE = 0.01
"""The fraction by which a cache may exceed `bytes_per_token`, to allow for a few bytes of overhead per page."""


def layout_name(need: AttentionNeed) -> str:
    """Name a need's KV layout for a message, with the need's RoPE if that is partial."""
    return f"the KV layout {need.kv_layout}" + (" with partial RoPE" if need.rope == "partial" else "")


def check_size(make_cache: MakeCache, need: AttentionNeed, context: BuildContext, declared: int) -> None:
    """Check that a cache grows by at most the declared `bytes_per_token`, by which the planner sizes the pool."""
    name = layout_name(need)
    if (taken := _bytes_per_page(make_cache, need, context) / need.page_size) > declared * (1 + _SIZE_TOLERANCE):
        raise AssertionError(
            f"bytes_per_token of {name} is too small: it says {declared:,}, but a token takes {taken:,g}"
        )


def check_buffers(make_cache: MakeCache, need: AttentionNeed, context: BuildContext) -> None:
    """Check that a cache's `buffers` have a row for each page, and that a row is all that `move` copies of a page."""
    pages, size, name = 3, need.page_size, f"buffers of {layout_name(need)}"
    cache = make_cache(need, context, pages)
    buffers = [each for each in cache.buffers() if each.tensor.numel()]
    if len({each.name for each in buffers}) < len(buffers):
        raise AssertionError(f"{name} repeats a name")
    for each in buffers:
        if len(each.tensor) != pages or not each.tensor.is_contiguous():
            raise AssertionError(f"{name} must give {each.name} as a contiguous tensor with a row for each page")
        if each.head_axis is not None and each.tensor.shape[each.head_axis] != need.kv_heads:
            raise AssertionError(f"{name} gives {each.name} a head_axis that does not have the need's kv_heads")
    rows = [each.tensor.view(pages, -1).view(torch.uint8) for each in buffers]
    for each in rows:
        each[1].random_(1, 64)  # These bytes are finite in every dtype.
    slots = torch.arange(size, 2 * size, device=context.device)
    cache.move(slots, slots + size)
    if not all(torch.equal(each[2], each[1]) for each in rows):
        raise AssertionError(f"{name} must give views of the cache's own memory, in which row p is page p")
    if sum(each[0].nbytes for each in rows) < _bytes_per_page(make_cache, need, context):
        raise AssertionError(f"{name} leaves out some of what a page holds")


def _bytes_per_page(make_cache: MakeCache, need: AttentionNeed, context: BuildContext) -> float:
    pages = 1 << (_MEASURED_SLOTS // need.page_size).bit_length()
    small, large = (sum(each.nbytes for each in _memory(make_cache(need, context, n))) for n in (pages, 2 * pages))
    return (large - small) / pages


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
