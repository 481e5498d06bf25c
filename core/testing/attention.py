from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from core.api import (
    ActivationQuant,
    AttentionKernel,
    AttentionNeed,
    BuildContext,
    LatentTransform,
    MLAKernel,
    QKTransform,
    torch_dtype,
)
from core.api.attention import PlannedKernel
from core.testing.compare import assert_close
from core.testing.pages import ShuffledPages

MakeCache = Callable[[AttentionNeed, BuildContext, int], Any]
Kernel = AttentionKernel[Any] | MLAKernel[Any]


class AttentionCase:
    """Random sequences on shuffled pages and rows, with the answer that a plain formula gives for them."""

    def __init__(
        self, need: AttentionNeed, context: BuildContext, make_cache: MakeCache, shapes: Sequence[tuple[int, int]]
    ) -> None:
        """Each shape is a sequence's number of queries and its whole length."""
        self._need, self._context = need, context
        self._generator = torch.Generator(context.device).manual_seed(0)
        pages = ShuffledPages(shapes, need.page_size, context.device)
        self.host, self.cache = pages.host, make_cache(need, context, pages.count)
        self.matrices: tuple[Tensor, ...] = ()
        if need.variant != "gqa":
            plain = need.head_dim - need.rope_dim
            joined = self._noise(need.heads, plain + need.value_dim, need.latent_dim) * need.latent_dim**-0.5
            self.matrices = joined[:, :plain], joined[:, plain:]

        tree = (
            self._random_tree(len(shapes), shapes[0][0], int(self.host.lengths.min())) if need.mask == "tree" else None
        )
        asked, answers = [], []
        for index, (slots, (count, _)) in enumerate(zip(pages.slots, shapes, strict=True)):
            q, k, v = self._write_latents(slots) if self.matrices else self._write_heads(slots)
            answers.append(_attend(need, q[-count:].float(), k, v, None if tree is None else tree[index]))
            asked.append(q[-count:])
        self.queries = torch.cat(asked).repeat(1, 2, 1)[:, : need.heads]  # Strided, as in a joined projection.
        self.expected = torch.cat(answers)
        self.batch = pages.batch(tree)

    def run(self, kernel: Any, out: Tensor) -> None:
        """Without planning."""
        kernel.run(self.queries, self.cache, *self.matrices, self.batch, out)

    def new_out(self) -> Tensor:
        return self.queries.new_full(self.expected.shape, torch.nan)

    def _noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._context.device).to(self._context.dtype)

    def _random_tree(self, sequences: int, count: int, shortest: int) -> Tensor:
        """Its span reaches back past the queries, as a draft's does."""
        span = min(2 * count + 1, shortest)
        distances = _distances(count, span, self._context.device)
        return (distances == 0) | ((distances > 0) & (self._noise(sequences, count, span) > 0))

    def _as_cached(self, values: Tensor) -> Tensor:
        return values.to(torch_dtype(self._need.kv_dtype)).float()

    def _no_rotation(self, width: int) -> Tensor:
        return torch.tensor([[1.0, 0.0]], device=self._context.device).repeat_interleave(width // 2, 1)

    def _write_heads(self, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        need = self._need
        qkv = self._noise(len(slots), need.heads + 2 * need.kv_heads, need.head_dim)
        transform = QKTransform(self._no_rotation(need.head_dim), None, 0.0)
        self.cache.write(qkv.flatten(1).clone(), torch.zeros_like(slots), slots, transform)
        k, v = self._as_cached(qkv[:, need.heads :]).repeat_interleave(need.group_size, dim=1).chunk(2, dim=1)
        return qkv[:, : need.heads], k, v

    def _write_latents(self, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        need = self._need
        q, raw = self._noise(len(slots), need.heads, need.head_dim), self._noise(len(slots), need.latent_dim)
        # Latents that the cache holds exactly, under a norm that leaves them so: its epsilon dwarfs their mean.
        latents, rotary = self._as_cached(raw), self._as_cached(self._noise(len(slots), need.rope_dim))
        transform = LatentTransform(self._no_rotation(need.rope_dim), torch.full_like(raw[0], 2.0**15), 2.0**30)
        self.cache.write(q.clone(), torch.cat([latents, rotary], dim=1).to(q.dtype), slots * 0, slots, transform)
        plain, v = (torch.einsum("kl,hdl->khd", latents, matrix.float()) for matrix in self.matrices)
        return q, torch.cat([plain, rotary[:, None].expand(-1, need.heads, -1)], dim=-1), v


def check_attention(
    kernel: Kernel,
    make_cache: MakeCache,
    shapes: Sequence[tuple[int, int]],
    activation_quant: ActivationQuant = "none",
    replay: bool = False,
) -> None:
    check_case(kernel, AttentionCase(kernel.need, kernel.context, make_cache, shapes), activation_quant, replay)


def check_case(kernel: PlannedKernel, case: Any, activation_quant: ActivationQuant, replay: bool) -> None:
    """With `replay`, the kernel is captured on sequences with nothing cached, then replayed on the case's."""
    out = case.new_out()
    if replay:
        shortest, graph = np.diff(case.host.query_starts), torch.cuda.CUDAGraph()
        if case.batch.tree is not None:
            shortest[:] = case.batch.tree.shape[2]
        case.batch.lengths.copy_(torch.from_numpy(shortest))
        kernel.plan(replace(case.host, lengths=shortest, captured=True))
        case.run(kernel, case.new_out())
        with torch.cuda.graph(graph):
            case.run(kernel, out)
        case.batch.lengths.copy_(torch.from_numpy(case.host.lengths))
        kernel.plan(replace(case.host, captured=True))
        graph.replay()
    else:
        kernel.plan(case.host)
        case.run(kernel, out)
    assert_close(out, case.expected, activation_quant)


def _distances(queries: int, keys: int, device: torch.device) -> Tensor:
    positions = torch.arange(keys, device=device)
    return positions[-queries:, None] - positions


def _attend(need: AttentionNeed, q: Tensor, k: Tensor, v: Tensor, tree: Tensor | None) -> Tensor:
    distances = _distances(len(q), len(k), q.device)
    hidden = (distances < 0) | (distances >= (need.window or len(k)))
    if tree is not None:
        hidden[:, -tree.shape[1] :] |= ~tree
    scores = torch.einsum("qhd,khd->hqk", q, k) * need.scale
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(dim=-1), v)
