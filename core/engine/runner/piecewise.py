"""CUDA graphs for steps that hold prompts, which would otherwise wait for the host to launch their kernels.

Attention depends on how a step divides into sequences; all else only on its number of tokens. So the model is captured
in pieces, from one attention to the next, for each of a ladder of token counts. Attention runs between the replays.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from core.engine.runner.sequences import Caches, DeviceSequences
from core.layers.batch import Attend, Batch, LanguageModel
from core.utils.progress import progress


@dataclass(frozen=True, slots=True)
class _Gap:
    is_sliding: bool
    attend: Attend
    tensors: Sequence[Tensor]


@dataclass(frozen=True, slots=True)
class _Pieces:
    graphs: list[torch.cuda.CUDAGraph]
    gaps: list[_Gap]
    """One follows each graph but the last."""
    outputs: list[Tensor]


class PiecewiseGraphs:
    def __init__(
        self,
        sizes: tuple[int, ...],
        model: LanguageModel,
        aux_hidden_state_layers: tuple[int, ...],
        state: DeviceSequences,
        caches: Caches,
    ) -> None:
        self.largest = max(sizes, default=0)
        self._sizes = sizes
        self._model, self._aux_hidden_state_layers, self._state, self._caches = (
            model,
            aux_hidden_state_layers,
            state,
            caches,
        )
        self._inputs = state.page_table.new_zeros((2 + len(caches), self.largest))
        """Tokens, positions, and each group's slots. Zeros pad them, and so write to the null page."""
        self._pieces: dict[int, _Pieces] = {}
        if sizes:
            with _on_a_side_stream():
                pool = torch.cuda.graph_pool_handle()
                # Largest first: the others then fit in the memory that it leaves in the shared pool.
                for size in progress("Capturing prefill graphs", iterable=sizes[::-1]):
                    self._pieces[size] = self._capture(size, pool)

    def run(self, tokens: Tensor, slots: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """As the model would. The next run overwrites the results."""
        count = tokens.shape[0]
        pieces = self._pieces[self._sizes[bisect_left(self._sizes, count)]]
        self._inputs.zero_()[:, :count] = torch.cat([tokens[None], batch.positions[None], slots])
        for graph, gap in zip(pieces.graphs, pieces.gaps, strict=False):
            graph.replay()
            (batch.sliding if gap.is_sliding and batch.sliding else batch).for_each_span(gap.attend, gap.tensors)
        pieces.graphs[-1].replay()
        hidden_states, aux_hidden_states = pieces.outputs
        return hidden_states[:count], aux_hidden_states[:count]

    def _capture(self, size: int, pool: Any) -> _Pieces:
        self._call_model(size, lambda *_: None)  # Kernels compile and load here, which a capture does not allow.
        graphs, gaps = [torch.cuda.CUDAGraph()], []

        def cut(is_sliding: bool, attend: Attend, tensors: Sequence[Tensor]) -> None:
            graphs[-1].capture_end()
            gaps.append(_Gap(is_sliding, attend, list(map(_borrowed, tensors))))
            graphs.append(torch.cuda.CUDAGraph())
            graphs[-1].capture_begin(pool)

        graphs[-1].capture_begin(pool)
        try:
            outputs = self._call_model(size, cut)
        finally:
            graphs[-1].capture_end()
        return _Pieces(graphs, gaps, list(map(_borrowed, outputs)))

    def _call_model(self, size: int, cut: Callable[..., None]) -> tuple[Tensor, Tensor]:
        inputs = self._inputs[:, :size]
        batch = self._state.batch(inputs[1], inputs[2:], [], self._caches)
        sliding = replace(batch.sliding, interrupt=partial(cut, True)) if batch.sliding else None
        return self._model(
            inputs[0], replace(batch, sliding=sliding, interrupt=partial(cut, False)), self._aux_hidden_state_layers
        )


@contextmanager
def _on_a_side_stream() -> Iterator[None]:
    """The default stream cannot be captured."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        yield
    torch.cuda.synchronize()


def _borrowed(tensor: Tensor) -> Tensor:
    """The same memory, without keeping it from later layers and other sizes. The graphs' pool keeps it mapped."""
    storage = tensor.untyped_storage()
    interface = {"shape": (storage.nbytes(),), "typestr": "|u1", "data": (storage.data_ptr(), False), "version": 2}
    whole = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=tensor.device)
    return whole.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
