"""The whole decode step, sampling included, as one CUDA graph for each of a ladder of batch sizes."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from core.engine.prefix_cache import Ints
from core.engine.step import NULL_ROW
from core.engine.transfer import upload

Decode = Callable[[Tensor], Sequence[Tensor]]
"""From rows to tensors that have an entry for each."""
PlanAttention = Callable[[Ints, Ints, bool], None]
"""Does the backends' host work for rows and their lengths, and is told whether a graph will run them."""


class DecodeGraphs:
    def __init__(
        self, sizes: tuple[int, ...], width: int, device: torch.device, decode: Decode, plan_attention: PlanAttention
    ) -> None:
        """A step caches up to `width` positions for each row."""
        self._sizes = sizes
        self._width = width
        self._decode = decode
        self._plan_attention = plan_attention
        self._device = device
        self._largest = max(sizes, default=0)
        self._host_rows = np.full(self._largest, NULL_ROW, np.int32)
        self._rows = upload(self._host_rows, device)
        self._outputs: list[Tensor] = []
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        # Largest first: the others then fit in the memory that it leaves in the shared pool.
        for size in tqdm(sizes[::-1], desc="Capturing CUDA graphs", disable=not sizes):
            self._graphs[size] = self._capture(size)

    def run(self, rows: Ints, lengths: Ints) -> Sequence[Tensor]:
        """The next run may overwrite the results. A batch that no graph holds is run directly."""
        if (count := len(rows)) > self._largest:
            self._plan_attention(rows, lengths, False)
            return self._decode(upload(rows, self._device))
        size = self._sizes[bisect_left(self._sizes, count)]
        padded_rows, padded_lengths = np.full(self._largest, NULL_ROW, np.int32), np.full(size, self._width, np.int32)
        padded_rows[:count], padded_lengths[:count] = rows, lengths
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
        with torch.cuda.graph(graph, pool=self._graphs[self._largest].pool() if self._graphs else None):
            for output, result in zip(self._outputs, self._decode(self._rows[:size]), strict=True):
                output[:size] = result
        return graph
