"""The numerical check of GQA, block-sparse GQA and dense MLA attention kernels."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from core.api import (
    ActivationQuant,
    AttentionBatch,
    AttentionKernel,
    AttentionNeed,
    BlockSparseKernel,
    BuildContext,
    HostBatch,
    LatentTransform,
    LayerParameters,
    MLAKernel,
    QKTransform,
    torch_dtype,
)
from core.kernel_checks.attention.block_index import BlockIndex
from core.kernel_checks.attention.paged import USUAL, MakeCache, PagedCase, Variation, kv_scales_for
from core.kernel_checks.causes import NotRun

Kernel = AttentionKernel[Any] | BlockSparseKernel[Any] | MLAKernel[Any]

_SCORES_AT_ONCE = 2**27


class AttentionCase(PagedCase):
    """A test case for a GQA or MLA kernel: random sequences on shuffled pages, and their float32 reference output."""

    _WEIGHTS = ("matrices", "layer")

    def __init__(
        self,
        need: AttentionNeed,
        context: BuildContext,
        make_cache: MakeCache,
        shapes: Sequence[tuple[int, int]],
        variation: Variation = USUAL,
    ) -> None:
        """Build the case and fill its KV cache. `shapes` has a `(query count, KV length)` pair for each sequence."""
        super().__init__(need, context, make_cache, shapes, variation)
        tree = (
            self._random_tree(len(shapes), shapes[0][0], int(self.host.lengths.min())) if need.mask == "tree" else None
        )
        ahead = [self._lookahead(count) for count, _ in shapes]
        indexer = BlockIndex(need, context, self._generator) if need.index_block else None
        # The sinks are about as large as the log-sum-exp of a short sequence's scores.
        sinks = 2 * self._noise(need.heads).float() + 3 if need.sinks else None
        self.layer = LayerParameters(sinks, kv_scales_for(need))
        self._prefix = self._noise(variation.shared_prefix, 2 * need.kv_heads, need.head_dim)
        asked, answers = [], []
        for index, (slots, (count, _)) in enumerate(zip(self._pages.slots, shapes, strict=True)):
            q, k, v = self._write_latents(slots) if self.matrices else self._write_heads(slots)
            unpicked = indexer.write(self.cache, slots, self._steps(len(slots)), count) if indexer else None
            masks = None if tree is None else tree[index], ahead[index], unpicked
            answers.append(_attend(need, q[-count:].float(), k, v, sinks, *masks))
            asked.append(q[-count:])
        self.queries = torch.cat(asked).repeat(1, 2, 1)[:, : need.heads]  # Strided, as in a fused projection.
        self._index_queries = [indexer.queries()] if indexer else []
        self.expected, self._usual = map(torch.cat, zip(*answers, strict=True))
        self.batch = self._pages.batch(tree)
        if need.bidirectional:
            self.batch = replace(self.batch, lookahead=(lookahead := torch.cat(ahead)))
            self.host = replace(self.host, lookahead=lookahead.cpu().numpy())

    def run(self, kernel: Any, out: Tensor) -> None:
        queries = (each[: len(out)] for each in (self.queries, *self._index_queries))
        if self._need.sinks or self._need.kv_scaled:
            kernel.run_with(*queries, self.cache, self.batch, out, self.layer)
        else:
            kernel.run(*queries, self.cache, *self.matrices, self.batch, out)

    def part(self, sequence: int, first: int, stop: int) -> Self:
        """Return the case that has only these of one sequence's queries, on the same cache. They must be causal."""
        if self.batch.tree is not None or self._need.mask == "block" or self._need.bidirectional:
            raise NotRun("core can check batch invariance only under a causal mask")
        start, end = self.host.query_starts[sequence : sequence + 2].tolist()
        length, tokens = int(self.host.lengths[sequence]) - (end - start - stop), slice(start + first, start + stop)
        arrays = [np.array(each, np.int32) for each in ([self.host.rows[sequence]], [length], [0, stop - first])]
        part = copy(self)
        rows, lengths, query_starts = arrays
        part.host = HostBatch(self.host.page_table, rows, lengths, query_starts, captured=False)
        on_device = [torch.tensor(each, device=self._context.device) for each in arrays]
        part.batch = AttentionBatch(self.batch.page_table, on_device[0], on_device[1], on_device[2])
        part.queries, part._index_queries = self.queries[tokens], [each[tokens] for each in self._index_queries]
        part.expected, part._usual = self.expected[tokens], self._usual[tokens]
        return part

    def _random_tree(self, sequences: int, count: int, shortest: int) -> Tensor:
        """Return a random tree mask whose span starts before the queries, as a draft model's does."""
        span = min(2 * count + 1, shortest)
        distances = _distances(count, span, self._context.device)
        return (distances == 0) | ((distances > 0) & (self._noise(sequences, count, span) > 0))

    def _lookahead(self, count: int) -> Tensor:
        """Return a sequence's lookahead: zeros, or if the need is bidirectional, that of a short and a long image."""
        lookahead = torch.zeros(count, dtype=torch.int32, device=self._context.device)
        for image in (lookahead[: count // 8], lookahead[count // 4 : count - count // 8]) * self._need.bidirectional:
            image.copy_(torch.arange(len(image)).flip(0))
        return lookahead

    def _as_cached(self, values: Tensor) -> Tensor:
        """Round `values` to the KV cache's dtype, and return them as float32."""
        return values.to(torch_dtype(self._need.kv_dtype)).float()

    def _as_cached_kv(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Round keys and values as the KV cache does, under the layer's scales."""
        scales = self.layer.kv_scales
        k, v = map(self._as_cached, scales.divide(k, v))
        return k * scales.keys, v * scales.values

    def _no_rotation(self, width: int) -> Tensor:
        return torch.eye(1, 2, device=self._context.device).repeat_interleave(width // 2, 1)

    def _write_heads(self, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Write one random GQA sequence to `slots`, and return its reference queries, keys and values."""
        need, scales = self._need, self.layer.kv_scales
        transform = QKTransform(self._no_rotation(need.rotary_dim or need.head_dim), None, 0.0, False, scales)
        positions = torch.zeros_like(slots)
        qkv = self._noise(len(slots), need.heads + 2 * need.kv_heads, need.head_dim)
        if 0 < len(self._prefix) < len(slots):
            qkv[: len(self._prefix), need.heads :] = self._prefix
        self._enlarge_logits(qkv[:, : need.heads], qkv[:, need.heads : -need.kv_heads])
        for step in self._steps(len(slots)):
            if need.rope == "none":
                self._store(*scales.divide(*qkv[step, need.heads :].chunk(2, dim=1)), slots[step])
            else:
                self.cache.write(qkv[step].flatten(1).clone(), positions[step], slots[step], transform)
        k, v = self._as_cached_kv(*qkv[:, need.heads :].repeat_interleave(need.group_size, dim=1).chunk(2, dim=1))
        return qkv[:, : need.heads], k, v

    def _store(self, k: Tensor, v: Tensor, slots: Tensor) -> None:
        """Store copies of keys and values with different strides: head by head, and inside a wider projection."""
        keys, values = k.transpose(0, 1).clone(memory_format=torch.contiguous_format).transpose(0, 1), v.repeat(1, 2, 1)
        values = values[:, v.shape[1] :]
        self.cache.store(keys, values, slots)
        if not (torch.equal(keys, k) and torch.equal(values, v)):
            raise AssertionError("the cache's store modified the keys or values that it was given")

    def _write_latents(self, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Write one random MLA sequence to `slots`, and return its reference queries, keys and values."""
        need, positions = self._need, torch.zeros_like(slots)
        q, raw = self._noise(len(slots), need.heads, need.head_dim), self._noise(len(slots), need.latent_dim)
        # Use latents that the cache stores exactly, and a norm that is the identity because its epsilon dominates.
        latents, rotary = self._as_cached(raw), self._as_cached(self._noise(len(slots), need.rope_dim))
        transform = LatentTransform(self._no_rotation(need.rope_dim), torch.full_like(raw[0], 2.0**15), 2.0**30)
        self._enlarge_logits(q, rotary)
        fused = torch.cat([latents, rotary], dim=1).to(q.dtype)
        for step in self._steps(len(slots)):
            self.cache.write(q[step].clone(), fused[step], positions[step], slots[step], transform)
        return self._expanded(q, latents, rotary)

    def _expanded(self, q: Tensor, latents: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        plain, v = (torch.einsum("kl,hdl->khd", latents, matrix.float()) for matrix in self.matrices)
        return q, torch.cat([plain, rotary[:, None].expand(-1, self._need.heads, -1)], dim=-1), v


def check_attention(
    kernel: Kernel,
    make_cache: MakeCache,
    shapes: Sequence[tuple[int, int]],
    activation_quant: ActivationQuant = "none",
    replay: bool = False,
) -> None:
    """Check a GQA or MLA kernel against the reference, and raise `AssertionError` if it differs.

    `shapes` has a `(query count, KV length)` pair for each sequence. With `replay`, the kernel is captured in a graph
    on padding, and then replayed on these sequences.
    """
    AttentionCase(kernel.need, kernel.context, make_cache, shapes).check(kernel, activation_quant, replay)


def _distances(queries: int, keys: int, device: torch.device) -> Tensor:
    """Return how many positions each key lies before each query, where the queries are the last positions."""
    positions = torch.arange(keys, dtype=torch.int32, device=device)
    return positions[-queries:, None] - positions


def _attend(
    need: AttentionNeed,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    tree: Tensor | None,
    lookahead: Tensor,
    unpicked: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return the reference output, and its typical norm for `assert_close`.

    Queries are processed in blocks, because a long prompt's scores would not fit in memory at once. `unpicked`
    masks further positions for each KV head.
    """
    distances = _distances(len(q), len(k), q.device)
    if need.mask == "block":
        distances = distances.abs()
    masked = (distances < -lookahead[:, None]) | (distances >= (need.window or len(k)))
    if tree is not None:
        masked[:, -tree.shape[1] :] |= ~tree
    masked = masked[:, None, None] if unpicked is None else (masked[:, None] | unpicked)[:, :, None]
    block = max(_SCORES_AT_ONCE // (need.heads * len(k)), 1)
    parts = [
        _attend_block(need, own, k, v, sinks, mask)
        for own, mask in zip(q.split(block), masked.split(block), strict=True)
    ]
    answer, usual = map(torch.cat, zip(*parts, strict=True))
    return answer, usual


def _attend_block(
    need: AttentionNeed, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, masked: Tensor
) -> tuple[Tensor, Tensor]:
    scores = torch.einsum("qhd,khd->hqk", q, k) * need.scale
    if need.soft_cap:
        scores = (scores / need.soft_cap).tanh() * need.soft_cap
    scores.unflatten(0, (need.kv_heads, -1)).masked_fill_(masked.movedim(0, 2), -torch.inf)
    probs = scores.softmax(dim=-1)
    answer = torch.einsum("hqk,khd->qhd", probs, v)
    if sinks is not None:
        answer *= (scores.logsumexp(dim=-1).T - sinks).sigmoid()[..., None]
    return answer, probs.norm(dim=(0, 2)) * v.shape[2] ** 0.5
