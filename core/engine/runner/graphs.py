"""CUDA graphs of the whole decode step, sampling included: one graph for each of a list of batch sizes."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from core.engine.step import NULL_REQUEST_INDEX, Ints
from core.engine.transfer import upload
from core.utils.garbage import paused_collection
from core.utils.progress import progress

Decode = Callable[[Tensor], Sequence[Tensor]]
"""A decode step: takes request indices, and returns tensors with one entry for each request."""
PlanAttention = Callable[[Ints, Ints, bool], None]
"""Does the attention backends' host work. Takes request indices, lengths, and whether a graph will run them."""


class DecodeGraphs:
    """Runs a decode step from the smallest CUDA graph that fits the batch, or eagerly if none does."""

    def __init__(
        self,
        sizes: tuple[int, ...],
        width: int,
        device: torch.device,
        decode: Decode,
        plan_attention: PlanAttention,
        pool: Any = None,
    ) -> None:
        """Capture a graph for each batch size. One step caches up to `width` positions for each request.

        `pool` is that of other decode graphs, whose memory these then reuse.
        """
        self.pool = pool
        self._sizes = sizes
        self._width = width
        self._decode = decode
        self._plan_attention = plan_attention
        self._device = device
        self._largest = max(sizes, default=0)
        self._host_rows = np.full(self._largest, NULL_REQUEST_INDEX, np.int32)
        self._rows = upload(self._host_rows, device)
        self._outputs: list[Tensor] = []
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        # Capture the largest first, so that the others fit in the memory that it leaves in the shared pool.
        for size in progress("Capturing CUDA graphs", iterable=sizes[::-1]) if sizes else ():
            self._graphs[size] = self._capture(size)

    def run(self, rows: Ints, lengths: Ints, least: int) -> Sequence[Tensor]:
        """Decode the requests, padding the batch to `least` or more. The next run may overwrite the results."""
        count, size = len(rows), max(len(rows), least)
        if has_graph := size <= self._largest:
            size = self._sizes[bisect_left(self._sizes, size)]
        padded_rows = np.full(max(size, self._largest), NULL_REQUEST_INDEX, np.int32)
        padded_lengths = np.full(size, self._width, np.int32)
        padded_rows[:count], padded_lengths[:count] = rows, lengths
        if not has_graph:
            self._plan_attention(padded_rows, padded_lengths, False)
            return [output[:count] for output in self._decode(upload(padded_rows, self._device))]
        if not np.array_equal(padded_rows, self._host_rows):
            self._rows.copy_(upload(padded_rows, self._device))
            self._host_rows = padded_rows
        self._plan_attention(padded_rows[:size], padded_lengths, True)
        self._graphs[size].replay()
        return [output[:count] for output in self._outputs]

    def _capture(self, size: int) -> torch.cuda.CUDAGraph:
        self._plan_attention(self._host_rows[:size], np.full(size, self._width, np.int32), True)
        results = self._decode(self._rows[:size])  # Kernels compile and load here, which a capture does not allow.
        self._outputs = self._outputs or [each.new_empty(each.shape) for each in results]
        graph = torch.cuda.CUDAGraph()
        with paused_collection(), torch.cuda.graph(graph, pool=self.pool):
            for output, result in zip(self._outputs, self._decode(self._rows[:size]), strict=True):
                output[:size] = result
        self.pool = graph.pool()
        return graph
