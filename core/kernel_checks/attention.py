from collections.abc import Sequence
from typing import Any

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
from core.kernel_checks.paged import USUAL, MakeCache, PagedCase, Variation

Kernel = AttentionKernel[Any] | MLAKernel[Any]

_SCORES_AT_ONCE = 2**27


class AttentionCase(PagedCase):
    """Random sequences on shuffled pages and rows, with the answer that a plain formula gives for them."""

    def __init__(
        self,
        need: AttentionNeed,
        context: BuildContext,
        make_cache: MakeCache,
        shapes: Sequence[tuple[int, int]],
        variation: Variation = USUAL,
    ) -> None:
        """Each shape is a sequence's number of queries and its whole length."""
        super().__init__(need, context, make_cache, shapes, variation)
        tree = (
            self._random_tree(len(shapes), shapes[0][0], int(self.host.lengths.min())) if need.mask == "tree" else None
        )
        asked, answers = [], []
        for index, (slots, (count, _)) in enumerate(zip(self._pages.slots, shapes, strict=True)):
            q, k, v = self._write_latents(slots) if self.matrices else self._write_heads(slots)
            answers.append(_attend(need, q[-count:].float(), k, v, None if tree is None else tree[index]))
            asked.append(q[-count:])
        self.queries = torch.cat(asked).repeat(1, 2, 1)[:, : need.heads]  # Strided, as in a joined projection.
        self.expected, self._usual = map(torch.cat, zip(*answers, strict=True))
        self.batch = self._pages.batch(tree)

    def run(self, kernel: Any, out: Tensor) -> None:
        kernel.run(self.queries[: len(out)], self.cache, *self.matrices, self.batch, out)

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
        transform, positions = QKTransform(self._no_rotation(need.head_dim), None, 0.0), torch.zeros_like(slots)
        qkv = self._noise(len(slots), need.heads + 2 * need.kv_heads, need.head_dim)
        self._enlarge_logits(qkv[:, : need.heads], qkv[:, need.heads : -need.kv_heads])
        for step in self._steps(len(slots)):
            self.cache.write(qkv[step].flatten(1).clone(), positions[step], slots[step], transform)
        k, v = self._as_cached(qkv[:, need.heads :]).repeat_interleave(need.group_size, dim=1).chunk(2, dim=1)
        return qkv[:, : need.heads], k, v

    def _write_latents(self, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        need, positions = self._need, torch.zeros_like(slots)
        q, raw = self._noise(len(slots), need.heads, need.head_dim), self._noise(len(slots), need.latent_dim)
        # Latents that the cache holds exactly, under a norm that leaves them so: its epsilon dwarfs their mean.
        latents, rotary = self._as_cached(raw), self._as_cached(self._noise(len(slots), need.rope_dim))
        transform = LatentTransform(self._no_rotation(need.rope_dim), torch.full_like(raw[0], 2.0**15), 2.0**30)
        self._enlarge_logits(q, rotary)
        joined = torch.cat([latents, rotary], dim=1).to(q.dtype)
        for step in self._steps(len(slots)):
            self.cache.write(q[step].clone(), joined[step], positions[step], slots[step], transform)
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
    AttentionCase(kernel.need, kernel.context, make_cache, shapes).check(kernel, activation_quant, replay)


def _distances(queries: int, keys: int, device: torch.device) -> Tensor:
    positions = torch.arange(keys, dtype=torch.int32, device=device)
    return positions[-queries:, None] - positions


def _attend(need: AttentionNeed, q: Tensor, k: Tensor, v: Tensor, tree: Tensor | None) -> tuple[Tensor, Tensor]:
    """The answer, and its usual norm. Queries go in blocks, since a long prompt's scores would not fit at once."""
    distances = _distances(len(q), len(k), q.device)
    hidden = (distances < 0) | (distances >= (need.window or len(k)))
    if tree is not None:
        hidden[:, -tree.shape[1] :] |= ~tree
    block = max(_SCORES_AT_ONCE // (need.heads * len(k)), 1)
    parts = [
        _attend_block(need, own, k, v, mask) for own, mask in zip(q.split(block), hidden.split(block), strict=True)
    ]
    answer, usual = map(torch.cat, zip(*parts, strict=True))
    return answer, usual


def _attend_block(need: AttentionNeed, q: Tensor, k: Tensor, v: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
    scores = torch.einsum("qhd,khd->hqk", q, k) * need.scale
    if need.soft_cap:
        scores = (scores / need.soft_cap).tanh() * need.soft_cap
    shares = scores.masked_fill(hidden, -torch.inf).softmax(dim=-1)
    return torch.einsum("hqk,khd->qhd", shares, v), shares.norm(dim=(0, 2)) * v.shape[2] ** 0.5
