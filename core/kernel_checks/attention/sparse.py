"""The numerical check of sparse MLA kernels.

Rounding could change the indexer's top-k, and with it the output. To prevent that, the indexer's inputs are exact even
in e4m3, RoPE angles are multiples of 90 degrees, and a query with a near tie at the top-k boundary gets new
head weights.

If the need shares picks, a case has two layers: one with an indexer, and one without it, which has other latents. The
even features of the result are the first layer's, and the odd features are the second's.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from core.api import (
    ActivationQuant,
    AttentionNeed,
    BuildContext,
    IndexQueries,
    LatentTransform,
    SparseMLAKernel,
    SparseTransform,
    picks_width,
    torch_dtype,
)
from core.kernel_checks.attention.paged import USUAL, MakeCache, PagedCase, Variation

_ANGLES = 61
_QUERIES_AT_ONCE = 64
_NEAR_TIE = 2e-5
"""The gap at the top-k boundary that counts as a near tie, as a fraction of the largest score."""
_MOST_DRAWS = 64


class SparseCase(PagedCase):
    """A test case for a `SparseMLAKernel`: random sequences on shuffled pages, and their float32 reference output."""

    def __init__(
        self,
        need: AttentionNeed,
        context: BuildContext,
        make_cache: MakeCache,
        shapes: Sequence[tuple[int, int]],
        tree_span: int = 0,
        variation: Variation = USUAL,
    ) -> None:
        """Build the case and fill its KV cache. `shapes` has a `(query count, KV length)` pair for each sequence.

        A nonzero `tree_span` adds a random tree mask over that many positions.
        """
        super().__init__(need, context, make_cache, shapes, variation)
        self._transform = self._exact_transform()
        self.keyless_cache: Any = None
        """The cache of the layer that reuses the picks, if the need shares them."""
        if need.shares_picks:
            with self._cache_guards:
                self.keyless_cache = make_cache(need.without_indexer(), context, self._pages.count)
        tree = self._tree(len(shapes), shapes[0][0], tree_span) if tree_span else None

        sequences = []
        for index, (slots, (count, length)) in enumerate(zip(self._pages.slots, shapes, strict=True)):
            visible = torch.ones(count, length, dtype=torch.bool, device=context.device).tril(length - count)
            if tree is not None:
                visible[:, -tree_span:] &= tree[index]
            sequences.append(self._sequence(slots, visible))
        joined = map(torch.cat, zip(*sequences, strict=True))
        queries, index_queries, weights, positions, self.expected, self._usual = joined
        self.queries = queries.repeat(1, 2, 1)[:, : need.heads]  # Strided, as in a fused projection.
        self.index = IndexQueries(index_queries, weights, positions, self._transform.latent.cos_sin)
        self.batch = self._pages.batch(tree)

    def run(self, kernel: SparseMLAKernel[Any], out: Tensor) -> None:
        (w_k, w_v), index = self.matrices, self.index[: len(out)]
        queries = self.queries[: len(out)]
        if self.keyless_cache is None:
            kernel.run(queries, lambda: index, self.cache, w_k, w_v, self.batch, out)
            return
        picks = out.new_zeros((len(out), picks_width(self._need.index_topk)), dtype=torch.int32)
        second = torch.full_like(out, torch.nan)
        kernel.run_sharing(queries, lambda: index, self.cache, w_k, w_v, self.batch, out, picks)
        kernel.run_sharing(queries, None, self.keyless_cache, w_k, w_v, self.batch, second, picks)
        out[..., 1::2] = second[..., 1::2]

    def _randint(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self._generator, device=self._context.device)

    def _exact_transform(self) -> SparseTransform:
        need = self._need
        angles = self._randint(4, _ANGLES, need.rope_dim // 2) * (torch.pi / 2)
        cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1).round()
        # This norm is the identity, because its epsilon dominates the latents' mean square.
        latent = LatentTransform(cos_sin, torch.full_like(self._noise(need.latent_dim), 2.0**15), 2.0**30)
        return SparseTransform(
            latent, 1.0 + self._randint(2, need.index_dim), self._randint(2, need.index_dim) - 0.5, 0.0
        )

    def _tree(self, sequences: int, queries: int, span: int) -> Tensor:
        tree = (self._randint(2, sequences, queries, span) > 0).tril(span - queries)
        tree.diagonal(span - queries, 1, 2).fill_(True)
        return tree

    def _sequence(self, slots: Tensor, visible: Tensor) -> tuple[Tensor, ...]:
        """Write one random sequence to the cache.

        Returns its queries, the indexer's queries, weights and positions, the reference output, and its typical norm.
        """
        need, transform, (count, length) = self._need, self._transform, visible.shape
        positions = self._randint(_ANGLES, length).int()
        cos, sin = transform.latent.cos_sin[positions].chunk(2, dim=1)
        q = self._noise(length, need.heads, need.head_dim)
        cached = self._noise(length, need.latent_dim + need.rope_dim).to(torch_dtype(need.kv_dtype)).to(q.dtype)
        # Each index key is half 1 and half -1, which LayerNorm recovers exactly from `4 * signs + 1`.
        signs = (self._randint(2**30, length, need.index_dim).argsort(dim=1) % 2 * 2 - 1).to(q.dtype)
        self._enlarge_logits(q, cached)
        rotated = q.clone()
        for step in self._steps(length):
            self.cache.write(rotated[step], cached[step], 4 * signs[step] + 1, positions[step], slots[step], transform)
        if self.keyless_cache is not None:
            self._write_keyless(q.clone(), self._negated(cached), positions, slots)

        index_queries = self._noise(count, need.index_heads, need.index_dim).to(torch.float8_e4m3fn).to(q.dtype)
        keys = self._rope_index(signs * transform.key_weight + transform.key_bias, cos, sin)
        cached, last = rope_interleaved(cached.float(), cos, sin), (cos[-count:, None], sin[-count:, None])
        asking = rope_interleaved(q[-count:].float(), *last), self._rope_index(index_queries.float(), *last), visible
        weights, answers = [], []
        for own, index, seen in zip(*(each.split(_QUERIES_AT_ONCE) for each in asking), strict=True):
            drawn, picked = self._pick(torch.einsum("qhd,kd->qhk", index, keys).relu(), seen)
            weights.append(drawn)
            answers.append(self._answer(own, cached, picked))
        answer, usual = map(torch.cat, zip(*answers, strict=True))
        return rotated[-count:], index_queries, torch.cat(weights), positions[-count:], answer, usual

    def _write_keyless(self, queries: Tensor, cached: Tensor, positions: Tensor, slots: Tensor) -> None:
        empty = self._transform.key_weight[:0]
        transform = replace(self._transform, key_weight=empty, key_bias=empty)
        for step in self._steps(len(slots)):
            self.keyless_cache.write(
                queries[step], cached[step], cached[step, :0], positions[step], slots[step], transform
            )

    def _negated(self, cached: Tensor) -> Tensor:
        """Return the second layer's latents and rotary keys, given the first's."""
        return torch.cat([-cached[:, : self._need.latent_dim], cached[:, self._need.latent_dim :]], dim=1)

    def _rope_index(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if self._need.index_rope == "neox":
            return rope_neox(x, cos, sin)
        rotary = self._need.rope_dim
        return torch.cat([rope_interleaved(x[..., :rotary], cos, sin), x[..., rotary:]], dim=-1)

    def _answer(self, q: Tensor, cached: Tensor, picked: Tensor) -> tuple[Tensor, Tensor]:
        """Return what `run` should write for these queries, and its typical norm."""
        answer, usual = self._attend(q, cached, picked)
        if self.keyless_cache is None:
            return answer, usual
        second, second_usual = self._attend(q, self._negated(cached), picked)
        answer[..., 1::2] = second[..., 1::2]
        return answer, (usual + second_usual) / 2

    def _pick(self, by_head: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
        """Generate indexer head weights that give no near tie. Return them, and the mask of the selected positions."""
        topk, weights = self._need.index_topk, self._noise(*by_head.shape[:2])
        if visible.shape[1] <= topk:
            return weights, visible
        for _ in range(_MOST_DRAWS):
            scores = (weights.float()[:, :, None] * by_head).sum(dim=1)
            last, runner_up = scores.masked_fill(~visible, -torch.inf).topk(topk + 1).values[:, -2:].T
            close = last - runner_up <= _NEAR_TIE * scores.abs().amax(dim=1)
            if not close.any():
                return weights, visible & (scores >= last[:, None])
            weights = torch.where(close[:, None], self._noise(*weights.shape), weights)
        raise ValueError("the indexer is too small to tell this many positions apart")

    def _attend(self, q: Tensor, cached: Tensor, picked: Tensor) -> tuple[Tensor, Tensor]:
        need, (w_k, w_v) = self._need, self.matrices
        absorbed = torch.einsum("qhd,hdl->qhl", q[..., : -need.rope_dim], w_k.float())
        scores = torch.cat([absorbed, q[..., -need.rope_dim :]], dim=-1) @ cached.T * need.scale
        probs = scores.masked_fill(~picked[:, None], -torch.inf).softmax(dim=-1)
        answer = torch.einsum("qhl,hdl->qhd", probs @ cached[:, : need.latent_dim], w_v.float())
        return answer, probs.norm(dim=(1, 2)) * need.value_dim**0.5


def check_sparse_attention(
    kernel: SparseMLAKernel[Any],
    make_cache: MakeCache,
    shapes: Sequence[tuple[int, int]],
    activation_quant: ActivationQuant = "none",
    replay: bool = False,
    tree_span: int = 0,
) -> None:
    """Check a sparse MLA kernel against the reference, and raise `AssertionError` if it differs.

    `shapes` and `tree_span` are as in `SparseCase`. With `replay`, the kernel is captured on sequences with no cached
    prefix, and then replayed on these.
    """
    SparseCase(kernel.need, kernel.context, make_cache, shapes, tree_span).check(kernel, activation_quant, replay)


def probe_sparse_attention(
    kernel: SparseMLAKernel[Any], make_cache: MakeCache, activation_quant: ActivationQuant = "none"
) -> None:
    """Check a sparse MLA kernel on one sequence longer than `index_topk` and one shorter.

    With only short sequences, a kernel that ignored the indexer would pass.
    """
    need, context = kernel.need, kernel.context
    long, short = min(need.index_topk * 3 // 2 + 38, context.context_length), min(5, context.context_length)
    # A backend may use different kernels for many queries and for a few.
    for wanted in {"prefill": (3, 512), "decode": (1,), "verify": (2,)}[need.phase]:
        count = min(wanted, long, max(context.max_tokens // 2, 1))
        shapes = [(count, long), (min(count, short), short)][: context.max_sequences]
        for span in {0, count if need.mask == "tree" and need.phase == "verify" else 0}:
            check_sparse_attention(kernel, make_cache, shapes, activation_quant, tree_span=span)


def rope_neox(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply NeoX-style RoPE to the leading elements of `x`, as GQA and DeepSeek's indexer do."""
    half = cos.shape[-1]
    rotated = torch.complex(x[..., :half], x[..., half : 2 * half]) * torch.complex(cos, sin)
    return torch.cat([rotated.real, rotated.imag, x[..., 2 * half :]], dim=-1)


def rope_interleaved(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply interleaved RoPE to the trailing elements of `x`, as MLA does."""
    start = x.shape[-1] - 2 * cos.shape[-1]
    rotated = torch.complex(x[..., start::2], x[..., start + 1 :: 2]) * torch.complex(cos, sin)
    return torch.cat([x[..., :start], torch.view_as_real(rotated).flatten(-2)], dim=-1)
