"""The whole decode step, sampling included, as one CUDA graph for each of a ladder of batch sizes."""

from bisect import bisect_left
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from core.api import BuildContext
from core.engine.forward import Forward
from core.engine.prefix_cache import Ints
from core.engine.step import NULL_ROW
from core.engine.transfer import upload
from core.plan import Plan

PlanAttention = Callable[[Ints, Ints], None]
"""Does the backends' host work for padded rows and their lengths."""


class DecodeGraphs:
    def __init__(
        self, sizes: tuple[int, ...], plan: Plan, context: BuildContext, forward: Forward, plan_attention: PlanAttention
    ) -> None:
        self._sizes = sizes
        self._plan_attention = plan_attention
        self._device = context.device
        self.largest = max(sizes, default=0)
        self._host_rows = np.full(self.largest, NULL_ROW, np.int32)
        self._rows = upload(self._host_rows, context.device)
        self._tokens = torch.empty_like(self._rows)
        self._logits = self._rows.new_empty((self.largest, plan.model.vocab_size), dtype=context.dtype)
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        # Largest first: the others then fit in the memory that it leaves in the shared pool.
        for size in tqdm(sizes[::-1], desc="Capturing CUDA graphs", disable=not sizes):
            self._graphs[size] = self._capture(size, forward)

    def replay(self, rows: Ints, lengths: Ints) -> tuple[Tensor, Tensor]:
        """Returns the logits and the tokens, which the next replay overwrites."""
        count = len(rows)
        size = self._sizes[bisect_left(self._sizes, count)]
        padded_rows, padded_lengths = np.full(self.largest, NULL_ROW, np.int32), np.ones(size, np.int32)
        padded_rows[:count], padded_lengths[:count] = rows, lengths
        if not np.array_equal(padded_rows, self._host_rows):
            self._rows.copy_(upload(padded_rows, self._device))
            self._host_rows = padded_rows
        self._plan_attention(padded_rows[:size], padded_lengths)
        self._graphs[size].replay()
        return self._logits[:count], self._tokens[:count]

    def _capture(self, size: int, forward: Forward) -> torch.cuda.CUDAGraph:
        self._plan_attention(self._host_rows[:size], np.ones(size, np.int32))
        forward(self._rows[:size], None)  # Kernels compile and load here, which a capture does not allow.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._graphs[self.largest].pool() if self._graphs else None):
            result = forward(self._rows[:size], None)
            self._logits[:size] = result.logits
            self._tokens[:size] = result.tokens
        return graph
