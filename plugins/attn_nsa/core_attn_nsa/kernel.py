"""The base class of this plugin's kernels, which serves models with and without shared picks in one method."""

from abc import abstractmethod
from collections.abc import Callable

from torch import Tensor

from core.api import AttentionBatch, IndexQueries, SparseMLAKernel
from core_attn_nsa.cache import SparseCache


class Kernel(SparseMLAKernel[SparseCache]):
    """A sparse MLA kernel whose `run` is `run_sharing` with nowhere to keep the picks."""

    def run(
        self,
        queries: Tensor,
        index: Callable[[], IndexQueries],
        cache: SparseCache,
        w_k: Tensor,
        w_v: Tensor,
        batch: AttentionBatch,
        out: Tensor,
    ) -> None:
        self.run_sharing(queries, index, cache, w_k, w_v, batch, out, None)

    @abstractmethod
    def run_sharing(
        self,
        queries: Tensor,
        index: Callable[[], IndexQueries] | None,
        cache: SparseCache,
        w_k: Tensor,
        w_v: Tensor,
        batch: AttentionBatch,
        out: Tensor,
        picks: Tensor | None,
    ) -> None:
        """Attend as `SparseMLAKernel.run_sharing` says. `picks` is None if no later layer reuses them."""
