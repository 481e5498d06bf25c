"""Piecewise CUDA graphs for steps with prefill, in which the GPU would otherwise wait for kernel launches.

Attention depends on how a step divides into sequences; everything else depends only on its number of tokens. So the
model is captured in pieces, from one attention call to the next, for each of a list of token counts. Attention runs
eagerly between the replays. Recurrent layers count as attention here.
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
from core.layers.batch import Attend, Batch
from core.layers.model import LanguageModel
from core.utils.garbage import paused_collection
from core.utils.progress import progress


@dataclass(frozen=True, slots=True)
class _EagerAttention:
    """An attention call that runs between two graphs, with its output and input tensors."""

    group: int
    """The cache group of the layer."""
    attend: Attend
    tensors: Sequence[Tensor]


@dataclass(frozen=True, slots=True)
class _Pieces:
    """The captured model for one token count."""

    graphs: list[torch.cuda.CUDAGraph]
    attentions: list[_EagerAttention]
    """The attention call that follows each graph but the last."""
    outputs: list[Tensor]


class PiecewiseGraphs:
    """Runs the model from piecewise CUDA graphs, padding each step to the next captured token count."""

    def __init__(
        self,
        sizes: tuple[int, ...],
        model: LanguageModel,
        aux_hidden_state_layers: tuple[int, ...],
        state: DeviceSequences,
        caches: Caches,
        has_token_types: bool = False,
    ) -> None:
        self.largest = max(sizes, default=0)
        self._sizes = sizes
        self._model = model
        self._aux_hidden_state_layers = aux_hidden_state_layers
        self._state = state
        self._caches = caches
        self._inputs = state.page_table.new_zeros((2 + len(state.page_tables), self.largest))
        """The graphs' inputs: tokens, positions, and each KV group's slots. Zeros pad them, and select the null page.
        """
        self._token_types = state.page_table.new_zeros(self.largest) if has_token_types else None
        self._pieces: dict[int, _Pieces] = {}
        if sizes:
            with _on_a_side_stream():
                pool = torch.cuda.graph_pool_handle()
                # Capture the largest first, so that the others fit in the memory that it leaves in the shared pool.
                for size in progress("Capturing prefill graphs", iterable=sizes[::-1]):
                    self._pieces[size] = self._capture(size, pool)

    def run(self, tokens: Tensor, slots: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the final and the auxiliary hidden states, as the model would. The next run overwrites them."""
        count, groups = tokens.shape[0], batch.groups
        pieces = self._pieces[self._sizes[bisect_left(self._sizes, count)]]
        self._inputs.zero_()[:, :count] = torch.cat([tokens[None], batch.positions[None], slots])
        if self._token_types is not None and batch.token_types is not None:
            self._token_types[:count] = batch.token_types
        for graph, attention in zip(pieces.graphs, pieces.attentions, strict=False):
            graph.replay()
            groups[attention.group].for_each_span(attention.attend, attention.tensors)
        pieces.graphs[-1].replay()
        hidden_states, aux_hidden_states = pieces.outputs
        return hidden_states[:count], aux_hidden_states[:count]

    def _capture(self, size: int, pool: Any) -> _Pieces:
        self._call_model(size, lambda *_: None)  # Kernels compile and load here, which a capture does not allow.
        graphs, attentions = [torch.cuda.CUDAGraph()], []

        def split_graph(group: int, attend: Attend, tensors: Sequence[Tensor]) -> None:
            graphs[-1].capture_end()
            attentions.append(_EagerAttention(group, attend, list(map(_borrowed, tensors))))
            graphs.append(torch.cuda.CUDAGraph())
            graphs[-1].capture_begin(pool)

        with paused_collection():
            graphs[-1].capture_begin(pool)
            try:
                outputs = self._call_model(size, split_graph)
            finally:
                graphs[-1].capture_end()
        return _Pieces(graphs, attentions, list(map(_borrowed, outputs)))

    def _call_model(self, size: int, split_graph: Callable[..., None]) -> tuple[Tensor, Tensor]:
        inputs = self._inputs[:, :size]
        batch = self._state.batch(inputs[1], inputs[2:], [], self._caches)
        first, *others = (replace(each, interrupt=partial(split_graph, i)) for i, each in enumerate(batch.groups))
        token_types = None if self._token_types is None else self._token_types[:size]
        batch = replace(first, others=others, token_types=token_types)
        return self._model(inputs[0], batch, self._aux_hidden_state_layers)


@contextmanager
def _on_a_side_stream() -> Iterator[None]:
    """Run the block on a new CUDA stream, because the default stream cannot be captured."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        yield
    torch.cuda.synchronize()


def _borrowed(tensor: Tensor) -> Tensor:
    """Return a view of a tensor's memory that does not own it, so that later layers and other sizes can reuse it.

    The graphs' memory pool keeps the memory mapped.
    """
    storage = tensor.untyped_storage()
    interface = {"shape": (storage.nbytes(),), "typestr": "|u1", "data": (storage.data_ptr(), False), "version": 2}
    whole = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=tensor.device)
    return whole.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
