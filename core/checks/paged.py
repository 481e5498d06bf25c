"""What the cases of all kinds of attention share: a cache, and the ways to run a kernel on it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from core.api import ActivationQuant, AttentionBatch, AttentionNeed, BuildContext, HostBatch, PlannedKernel
from core.checks.compare import assert_close
from core.checks.graphs import capture
from core.checks.guards import Guards, StrayWrite, guarded
from core.checks.pages import ShuffledPages

MakeCache = Callable[[AttentionNeed, BuildContext, int], Any]


class PagedCase(ABC):
    queries: Tensor
    batch: AttentionBatch
    expected: Tensor
    _usual: Tensor

    def __init__(
        self, need: AttentionNeed, context: BuildContext, make_cache: MakeCache, shapes: Sequence[tuple[int, int]]
    ) -> None:
        self._need, self._context = need, context
        self._generator = torch.Generator(context.device).manual_seed(0)
        self._pages = ShuffledPages(shapes, need.page_size, need.window, context.device)
        self.host = self._pages.host
        with Guards() as self._cache_guards:
            self.cache = make_cache(need, context, self._pages.count)
        self.matrices: tuple[Tensor, ...] = ()
        if need.variant != "gqa":
            plain = need.head_dim - need.rope_dim
            joined = self._noise(need.heads, plain + need.value_dim, need.latent_dim) * need.latent_dim**-0.5
            self.matrices = joined[:, :plain], joined[:, plain:]

    @abstractmethod
    def run(self, kernel: Any, out: Tensor) -> None:
        """Without planning, on as many queries as `out` has room for."""

    def new_out(self) -> Tensor:
        return self.queries.new_full(self.expected.shape, torch.nan)

    def check(
        self, kernel: PlannedKernel, activation_quant: ActivationQuant = "none", replay: bool = False, slack: int = 0
    ) -> None:
        """With `replay`, the kernel is captured on padding, as the engine does it, and then replayed on this case.

        The host's lengths are up to `slack` too long, as they may be for a kernel that offers `device_lengths`.
        """
        self._cache_guards.check()
        room = self.host.page_table.shape[1] * self._need.page_size
        host = replace(self.host, lengths=np.minimum(self.host.lengths + slack, room), captured=replay)
        if replay:
            out = self.new_out()
            with self._as_padding() as padding:
                kernel.plan(padding)
                _, again = capture(lambda: self.run(kernel, out), out.device)
            kernel.plan(host)
            again()
        else:
            kernel.plan(host)
            with guarded(self._cache_guards.memory, "the cache"):
                self.run(kernel, out := self.new_out())
        assert_close(out, self.expected, activation_quant, self._usual)

    def check_without_tokens(self, kernel: PlannedKernel) -> None:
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
        """For a while, the same buffers hold sequences that have nothing cached and lie on the null page."""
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

    def _noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._context.device).to(self._context.dtype)
