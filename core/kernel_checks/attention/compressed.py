"""The numerical check of compressed attention: of a layout's write and compressors, and of the kernel reading them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, rms_norm

from core.api import (
    E4M3,
    ActivationQuant,
    AttentionNeed,
    BuildContext,
    CompressedBatch,
    CompressedQueries,
    CompressedTransform,
    Compressor,
    HostBatch,
    PlannedKernel,
    torch_dtype,
)
from core.kernel_checks.attention.paged import USUAL, MakeCache, PagedCase, Variation
from core.kernel_checks.attention.pages import ShuffledPages

_QUERIES_AT_ONCE = 256
_GATE_STEP = 256
"""Gates that differ by this much make a softmax exactly one-hot."""
_LARGE = 128


class CompressedCase(PagedCase):
    """A test case for a `CompressedKernel`: random sequences on shuffled pages, and their float32 reference output.

    Rounding must not decide which entries the indexer picks, so every index score is a small integer: RoPE makes only
    quarter turns, the index compressor's gates pick one token for each channel, and its values are 1 or -1.
    """

    _WEIGHTS = ("transform",)

    def __init__(
        self,
        need: AttentionNeed,
        context: BuildContext,
        make_cache: MakeCache,
        shapes: Sequence[tuple[int, int]],
        variation: Variation = USUAL,
    ) -> None:
        """Build the case and fill its caches. `shapes` has a `(query count, KV length)` pair for each sequence."""
        super().__init__(need, context, make_cache, shapes, variation)
        with self._cache_guards:
            self.entries = make_cache(need.of_entries(), context, self._pages.count) if need.compress_ratio else None
        self.transform = self._random_transform(max(length for _, length in shapes))
        self.batch = self._pages.batch(None)
        # The same pages with no stale entry. The entries' own pages are numbered backwards, to tell the tables apart.
        whole = ShuffledPages(shapes, need.page_size, 0, context.device, variation.far_slots).batch(None)
        self.entry_table = torch.where(whole.page_table > 0, self._pages.count - whole.page_table, 0)

        tokens = sum(count for count, _ in shapes)
        self.queries = (3 * self._noise(tokens, need.heads + 2, need.head_dim))[:, 2:]  # Strided, as if fused.
        self._index: tuple[Tensor, ...] = ()
        if need.index_topk:
            heads = self._integers(3, tokens, need.index_heads, need.index_dim)
            self._index = heads, self._integers(3, tokens, need.index_heads + 3)[:, 3:]
        answers, start = [], 0
        for number, (slots, (count, _)) in enumerate(zip(self._pages.slots, shapes, strict=True)):
            alone = replace(whole, rows=whole.rows[number : number + 1])
            cached = self._write(slots, count, CompressedBatch(alone, self.entry_table))
            for first in range(0, count, _QUERIES_AT_ONCE):
                own = slice(start + first, start + min(first + _QUERIES_AT_ONCE, count))
                answers.append(self._attend(own, len(slots) - count + first, *cached))
            start += count
        self.expected, self._usual = map(torch.cat, zip(*answers, strict=True))
        self._compress(tokens)

    def run(self, kernel: Any, out: Tensor) -> None:
        """Compress and attend, as the layer does. The entries are already there, so the cache must not change."""
        self._compress(len(out))
        queries = CompressedQueries(*(each[: len(out)] for each in (self.queries, *self._index)))
        batch = CompressedBatch(self.batch, self.entry_table)
        kernel.run(queries, self.cache, self.entries, self.transform, batch, out)

    def check_planned(self, kernel: PlannedKernel, activation_quant: ActivationQuant = "none") -> None:
        super().check_planned(kernel, self._precision(activation_quant))

    def check(
        self, kernel: PlannedKernel, activation_quant: ActivationQuant = "none", replay: bool = False, slack: int = 0
    ) -> None:
        super().check(kernel, self._precision(activation_quant), replay, slack)

    def move_pages(self) -> None:
        """Move every page of both caches to the next page number, and update the page tables to match."""
        pages, page_size = self._pages.count - 1, self._need.page_size
        slots = torch.arange(page_size, (pages + 1) * page_size, device=self._context.device)
        for cache in filter(None, [self.cache, self.entries]):
            cache.move(slots, slots.roll(-page_size))
        for table in (self.batch.page_table, self.entry_table):
            table.copy_(table % pages + 1)
        self.host.page_table[:] = self.host.page_table % pages + 1

    def _precision(self, activation_quant: ActivationQuant) -> ActivationQuant:
        """Widen the tolerance for a cache narrower than the activations, where a last bit decides how values round."""
        is_narrower = self._need.kv_dtype not in (self._need.dtype, "float32")
        return "fp8" if is_narrower and activation_quant == "none" else activation_quant

    @contextmanager
    def _as_padding(self) -> Iterator[HostBatch]:
        saved = self.entry_table.clone()
        self.entry_table.zero_()
        with super()._as_padding() as padding:
            yield padding
        self.entry_table.copy_(saved)

    def _compress(self, tokens: int) -> None:
        if self.entries is not None:
            self.entries.compress(self.cache, CompressedBatch(self.batch, self.entry_table), tokens, self.transform)

    def _integers(self, most: int, *shape: int) -> Tensor:
        drawn = torch.randint(-most, most + 1, shape, generator=self._generator, device=self._context.device)
        return drawn.to(self._context.dtype)

    def _random_transform(self, positions: int) -> CompressedTransform:
        need, ratio = self._need, self._need.compress_ratio
        angles = self._integers(2, positions, need.rope_dim // 2).float() * (torch.pi / 2)
        sinks = 2 + 2 * self._noise(need.heads).float()
        compressor = index_compressor = None
        if ratio:
            bias = self._noise(ratio, need.head_dim * (2 if need.index_topk else 1)).float()
            compressor = Compressor(bias + _LARGE * self._variation.large_logits, self._weight(), 0.05)
        if need.index_topk:
            bias = self._integers(1, ratio, 2 * need.index_dim).float() * (2 * ratio * _GATE_STEP)
            index_compressor = Compressor(bias, self._integers(2, need.index_dim).float(), 0.0)
        if self._variation.large_logits:
            sinks[1::3], sinks[2::3] = _LARGE, -_LARGE
        cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1).round()
        return CompressedTransform(cos_sin, self._weight(), 0.5, sinks, compressor, index_compressor)

    def _weight(self) -> Tensor:
        return 1 + 0.2 * self._noise(self._need.head_dim).float()

    def _write(self, slots: Tensor, count: int, alone: CompressedBatch) -> tuple[Tensor, ...]:
        """Cache one random sequence, and the entries of all but its last `count` tokens.

        Returns the reference's keys, entries and index keys, as far as the layer has them.
        """
        need, transform, length = self._need, self.transform, len(slots)
        positions = torch.arange(length, dtype=torch.int32, device=slots.device)
        fused = self._noise(length, need.head_dim + need.tail_dim)
        kv, tails, index_tails = fused.tensor_split([need.head_dim, fused.shape[1] - 4 * need.index_dim], dim=1)
        if need.index_topk:
            values, gates = index_tails.chunk(2, dim=1)
            values.copy_(torch.where(values > 0, 1, -1))
            turns = self._integers(need.compress_ratio, need.index_dim).int().repeat(2)
            # The tokens that compete in a channel all get different gates.
            gates.copy_((positions[:, None] + turns) % (2 * need.compress_ratio) * _GATE_STEP)
        for step in self._steps(length):
            inputs = fused[step, need.head_dim :] if need.compress_ratio else None
            self.cache.write(kv[step], inputs, positions[step], slots[step], transform)
        for step in self._steps(length - count) if self.entries is not None else ():
            stop = min(step.stop, length - count)
            lengths, starts = slots.new_tensor([stop]), slots.new_tensor([0, stop - step.start])
            prefix = replace(alone, sequences=replace(alone.sequences, lengths=lengths, query_starts=starts))
            self.entries.compress(self.cache, prefix, stop - step.start, transform)  # type: ignore[union-attr]
        keys = rms_norm(kv.float(), [need.head_dim], transform.norm_weight, transform.norm_eps)
        pooled = [
            _pool(inputs.float(), compressor, transform.cos_sin, overlaps=need.index_topk > 0)
            for inputs, compressor in ((tails, transform.compressor), (index_tails, transform.index_compressor))
            if compressor
        ]
        stored = [_rotate(keys, transform.cos_sin[:length]), *pooled]
        limit = torch.finfo(torch_dtype(E4M3)).max
        return tuple(each.clamp(-limit, limit).to(torch_dtype(need.kv_dtype)).float() for each in stored)

    def _attend(
        self, own: slice, first: int, keys: Tensor, entries: Tensor | None = None, index_keys: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the reference output of the queries `own`, the first at position `first`, and its typical norm."""
        need, transform, device = self._need, self.transform, keys.device
        stop, oldest = first + own.stop - own.start, max(first - need.window + 1, 0)
        positions, angles = torch.arange(first, stop, device=device)[:, None], transform.cos_sin[first:stop, None]
        distances = positions - torch.arange(oldest, stop, device=device)
        keys, seen = keys[oldest:stop], (distances >= 0) & (distances < need.window)
        if entries is not None:
            complete = (torch.arange(len(entries), device=device) + 1) * need.compress_ratio <= positions + 1
            if index_keys is not None:
                heads, weights = (each[own].float() for each in self._index)
                scores = ((_rotate(heads, angles) @ index_keys.T).relu() * weights[:, :, None]).sum(dim=1)
                order = scores.masked_fill(~complete, -torch.inf).argsort(dim=1, descending=True, stable=True)
                complete = complete.scatter(1, order[:, need.index_topk :], False)
            keys, seen = torch.cat([keys, entries]), torch.cat([seen, complete], dim=1)
        q = _rotate(rms_norm(self.queries[own].float(), [need.head_dim], eps=transform.norm_eps), angles)
        logits = (q @ keys.T * need.scale).masked_fill(~seen[:, None], -torch.inf)
        sinks = transform.sinks[:, None].expand(len(q), -1, 1)
        probs = torch.cat([logits, sinks], dim=2).softmax(dim=2)[..., :-1]
        return _rotate(probs @ keys, angles, sign=-1), probs.norm(dim=(1, 2)) * need.head_dim**0.5


def _rotate(x: Tensor, cos_sin: Tensor, sign: int = 1) -> Tensor:
    """Apply RoPE to the last values of `x`, by multiplying its pairs as complex numbers."""
    cos, sin = cos_sin.chunk(2, dim=-1)
    plain, turned = x.tensor_split([-cos_sin.shape[-1]], dim=-1)
    product = torch.complex(turned[..., 0::2], turned[..., 1::2]) * torch.complex(cos, sign * sin)
    return torch.cat([plain, torch.view_as_real(product).flatten(-2)], dim=-1)


def _pool(tails: Tensor, compressor: Compressor, cos_sin: Tensor, overlaps: bool) -> Tensor:
    """Return what a compressor makes of each complete group of a sequence."""
    ratio = len(compressor.bias)
    groups = len(tails) // ratio
    if not groups:
        return tails.new_zeros((0, len(compressor.norm_weight)))
    values, gates = tails[: groups * ratio].unflatten(0, (groups, ratio)).chunk(2, dim=2)
    gates = gates + compressor.bias
    if overlaps:
        values, gates = _with_previous(values, 0.0), _with_previous(gates, -torch.inf)
    pooled = (gates.softmax(dim=1) * values).sum(dim=1)
    normed = rms_norm(pooled, pooled.shape[1:], compressor.norm_weight, compressor.norm_eps)
    return _rotate(normed, cos_sin[: groups * ratio : ratio])


def _with_previous(groups: Tensor, missing: float) -> Tensor:
    """Give each group the first halves of the previous group's tokens, and then the second halves of its own."""
    first, second = groups.chunk(2, dim=2)
    return torch.cat([pad(first, (0, 0, 0, 0, 1, 0), value=missing)[:-1], second], dim=1)
