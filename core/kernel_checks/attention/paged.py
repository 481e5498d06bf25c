"""The base class of all attention test cases, which owns the KV cache and runs the kernel eagerly or in a graph."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from core.api import ActivationQuant, AttentionBatch, AttentionNeed, BuildContext, HostBatch, KVScales, PlannedKernel
from core.kernel_checks.attention.pages import ShuffledPages
from core.kernel_checks.causes import blaming
from core.kernel_checks.compare import assert_close
from core.kernel_checks.graphs import capture
from core.kernel_checks.guards import Guards, StrayWrite, guarded
from core.kernel_checks.updates import STALE, update_in_place

MakeCache = Callable[[AttentionNeed, BuildContext, int], Any]

_LARGE_LOGIT = 128
"""The size of a large attention logit. In float32, `exp` of 7/8 of this overflows, and of its negative is zero."""
_FEWEST_WRITTEN_AT_ONCE = 2048


@dataclass(frozen=True, slots=True)
class Variation:
    """Options that change an attention test case without changing its shapes."""

    seed: int = 0
    """The seed of the tensor values. Cases that differ only in this use the same pages, as two layers of a step do."""
    far_slots: bool = False
    """Whether some pages lie past slot 32,767 and some past slot 65,535, to catch 16-bit overflow."""
    large_logits: bool = False
    """Whether attention logits exceed 100 in magnitude, with either sign."""
    shared_prefix: int = 0
    """For GQA, how many positions the sequences that are longer than this have in common, as after a prefix hit."""


USUAL = Variation()


def kv_scales_for(need: AttentionNeed) -> KVScales:
    """Return the KV scales of a need's test cases. They are powers of two, so that dividing by them is exact."""
    return KVScales(0.25, 2.0) if need.kv_scaled else KVScales()


class PagedCase(ABC):
    """The base of every variant's case: a filled KV cache, a batch of queries, and the expected output."""

    queries: Tensor
    batch: AttentionBatch
    expected: Tensor
    _usual: Tensor
    _WEIGHTS: tuple[str, ...] = ("matrices",)
    """The attributes that hold the model's weights, which the kernel gets with each call."""

    def __init__(
        self,
        need: AttentionNeed,
        context: BuildContext,
        make_cache: MakeCache,
        shapes: Sequence[tuple[int, int]],
        variation: Variation = USUAL,
    ) -> None:
        self._need, self._context, self._variation = need, context, variation
        self._generator = torch.Generator(context.device).manual_seed(variation.seed)
        self._pages = ShuffledPages(
            shapes, need.page_size, need.retention, context.device, variation.far_slots, variation.shared_prefix
        )
        self.host = self._pages.host
        with Guards() as self._cache_guards:
            self.cache = make_cache(need, context, self._pages.count)
        self.matrices: tuple[Tensor, ...] = ()
        if need.latent_dim:
            plain = need.head_dim - need.rope_dim
            fused = self._noise(need.heads, plain + need.value_dim, need.latent_dim) * need.latent_dim**-0.5
            self.matrices = fused[:, :plain], fused[:, plain:]

    @abstractmethod
    def run(self, kernel: Any, out: Tensor) -> None:
        """Call the kernel's `run`, but not its `plan`, on the first `len(out)` queries."""

    def new_out(self) -> Tensor:
        """Return an output tensor filled with NaN, so that unwritten elements fail the check."""
        return self.queries.new_full(self.expected.shape, torch.nan)

    def check(
        self, kernel: PlannedKernel, activation_quant: ActivationQuant = "none", replay: bool = False, slack: int = 0
    ) -> None:
        """Plan and run the kernel on this case, and raise `AssertionError` if it differs from the reference.

        With `replay`, the kernel is captured on padding, as the engine does, and then replayed on this case. The host's
        lengths are up to `slack` too long, as they may be for a kernel that offers `device_lengths`.
        """
        room = self.host.page_table.shape[1] * self._need.page_size
        host = replace(self.host, lengths=np.minimum(self.host.lengths + slack, room), captured=replay)
        if not replay:
            kernel.plan(host)
            self.check_planned(kernel, activation_quant)
            return
        self._cache_guards.check()
        out = self.new_out()
        with self._as_padding() as padding:
            kernel.plan(padding)
            _, again = capture(lambda: self.run(kernel, out), out.device)
        kernel.plan(host)
        again()
        assert_close(out, self.expected, activation_quant, self._usual)

    def check_planned(self, kernel: PlannedKernel, activation_quant: ActivationQuant = "none") -> None:
        """Run a kernel that has already planned this case's batch, and compare its result with the formula's."""
        self._cache_guards.check()
        with guarded(self._cache_guards.memory, "the cache"):
            self.run(kernel, out := self.new_out())
        assert_close(out, self.expected, activation_quant, self._usual)

    def check_update(self, fresh: Self, kernel: PlannedKernel, activation_quant: ActivationQuant = "none") -> None:
        """Run this case, and then `fresh` with its weights copied over this one's. This case is spent."""
        self.check(kernel, activation_quant)
        for name in self._WEIGHTS:
            update_in_place(getattr(self, name), getattr(fresh, name))
            setattr(fresh, name, getattr(self, name))
        with blaming(STALE):
            fresh.check(kernel, activation_quant)

    def check_without_tokens(self, kernel: PlannedKernel) -> None:
        """Check that the kernel accepts an empty batch, and writes nothing."""
        host, batch, out = self.host, self.batch, self.new_out()
        kernel.plan(replace(host, rows=host.rows[:0], lengths=host.lengths[:0], query_starts=host.query_starts[:1]))
        self.batch = AttentionBatch(batch.page_table, batch.rows[:0], batch.lengths[:0], batch.query_starts[:1])
        try:
            with guarded(self._cache_guards.memory, "the cache"):
                self.run(kernel, out[:0])
        finally:
            self.batch = batch
        if not out.isnan().all():
            raise StrayWrite("it wrote a result though it had no tokens")

    @contextmanager
    def _as_padding(self) -> Iterator[HostBatch]:
        """Temporarily fill the batch's buffers with padding: sequences on the null page, with no cached prefix."""
        host, batch = self.host, self.batch
        buffers = [self.queries, batch.page_table, batch.rows, batch.lengths]
        saved, shortest = [each.clone() for each in buffers], np.diff(host.query_starts)
        for each in buffers:
            each.zero_()
        if (tree := batch.tree) is not None:
            buffers.append(tree)
            saved.append(tree.clone())
            tree.copy_(torch.ones_like(tree).tril(tree.shape[2] - tree.shape[1]))
            shortest[:] = tree.shape[2]
        batch.lengths.copy_(torch.from_numpy(shortest))
        yield HostBatch(host.page_table * 0, host.rows * 0, shortest, host.query_starts, captured=True)
        for buffer, values in zip(buffers, saved, strict=True):
            buffer.copy_(values)

    def _steps(self, tokens: int) -> list[slice]:
        """Split a long sequence into slices to write separately, because a cache may rely on `max_tokens`."""
        most = max(self._context.max_tokens, _FEWEST_WRITTEN_AT_ONCE)
        return [slice(start, start + most) for start in range(0, tokens, most)]

    def _enlarge_logits(self, queries: Tensor, keys: Tensor) -> None:
        """If the variation asks for large logits, change the queries and keys in place to produce them.

        With random values that were simply scaled up, rounding would decide which key wins. Instead, each query has one
        nonzero element and each key has one of two values there, so any two logits are either equal or far apart.
        """
        if not self._variation.large_logits:
            return
        size = 2.0 ** math.ceil(math.log2(_LARGE_LOGIT / self._need.scale)) / 32
        queries.zero_()
        queries[..., -1] = torch.where(self._noise(*queries.shape[:-1]) > 0, size, -size)
        keys[..., -2] = 0  # MLA's RoPE would mix this element into the last one.
        keys[..., -1] = torch.where(self._noise(*keys.shape[:-1]) > 0, 32, 28)

    def _noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._context.device).to(self._context.dtype)
