from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from core.api import AttentionBatch, AttentionKernel, AttentionNeed, BuildContext, HostBatch, KVCache, QKTransform
from core.testing.compare import assert_close

MakeCache = Callable[[AttentionNeed, BuildContext, int], KVCache]


class AttentionCase:
    """Random sequences on shuffled pages and rows, with the answer that a plain formula gives for them."""

    def __init__(
        self, need: AttentionNeed, context: BuildContext, make_cache: MakeCache, shapes: Sequence[tuple[int, int]]
    ) -> None:
        """Each shape is a sequence's number of queries and its whole length."""
        queries, lengths = np.array(shapes, np.int32).T.copy()
        shuffle = np.random.default_rng(0).permutation
        page_counts = -(-lengths // need.page_size)
        pages = np.split(1 + shuffle(page_counts.sum()), page_counts.cumsum()[:-1])
        rows = shuffle(len(shapes)).astype(np.int32)
        table = np.zeros((len(shapes), page_counts.max()), np.int32)
        self.host = HostBatch(table, rows, lengths, np.append(0, queries.cumsum()).astype(np.int32), captured=False)
        self.cache = make_cache(need, context, 1 + int(page_counts.sum()))

        generator = torch.Generator(context.device).manual_seed(0)
        unrotated = torch.tensor([[1.0, 0.0]], device=context.device).repeat_interleave(need.head_dim // 2, 1)
        asked, answers = [], []
        for row, own_pages, (count, length) in zip(rows, pages, shapes, strict=True):
            table[row, : len(own_pages)] = own_pages
            shape = (length, need.heads + 2 * need.kv_heads, need.head_dim)
            qkv = torch.randn(shape, generator=generator, device=context.device).to(context.dtype)
            q, k, v = qkv.float().split([need.heads, need.kv_heads, need.kv_heads], dim=1)
            answers.append(_attend(need, q[-count:], k, v))
            slots = (own_pages[:, None] * need.page_size + np.arange(need.page_size)).flatten()[:length]
            placed = torch.tensor(slots, dtype=torch.int32, device=context.device)
            self.cache.write(qkv.flatten(1), torch.zeros_like(placed), placed, QKTransform(unrotated, None, 0.0))
            asked.append(qkv[-count:])
        self.queries = torch.cat(asked)[:, : need.heads]
        self.expected = torch.cat(answers)
        arrays = table, rows, lengths, self.host.query_starts
        self.batch = AttentionBatch(*(torch.from_numpy(array).to(context.device) for array in arrays))


def check_attention(kernel: AttentionKernel[Any], make_cache: MakeCache, shapes: Sequence[tuple[int, int]]) -> None:
    case = AttentionCase(kernel.need, kernel.context, make_cache, shapes)
    out = case.queries.new_full(case.queries.shape, torch.nan)
    kernel.plan(case.host)
    kernel.run(case.queries, case.cache, case.batch, out)
    assert_close(out, case.expected)


def _attend(need: AttentionNeed, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    k, v = (each.repeat_interleave(need.group_size, dim=1) for each in (k, v))
    positions = torch.arange(len(k), device=q.device)
    distances = positions[-len(q) :, None] - positions
    hidden = (distances < 0) | (distances >= (need.window or len(k)))
    scores = torch.einsum("qhd,khd->hqk", q, k) * need.scale
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(dim=-1), v)
