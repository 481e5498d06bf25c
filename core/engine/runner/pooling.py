"""The runner of an embedding model or a cross-encoder: a prefill of packed texts, with pooling in place of sampling."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from core.api import AttentionBatch, BuildContext
from core.api.models import Pooling
from core.engine.runner.attention_planner import AttentionPlanner
from core.engine.runner.piecewise import PiecewiseGraphs
from core.engine.runner.runner import allocate_caches, zero_pages
from core.engine.runner.sequences import DeviceSequences
from core.engine.step import Ints, PackedStep
from core.engine.transfer import download, upload_ints
from core.layers.batch import Batch, Span
from core.layers.model import LanguageModel
from core.layers.pooler import Pooler
from core.ops import Ops
from core.plan import Binding, Plan


@dataclass(frozen=True, slots=True)
class PendingVectors:
    """A step's embeddings or scores, while they are being copied to the host."""

    vectors: Tensor
    finished: torch.cuda.Event | None

    def wait(self) -> NDArray[np.float32]:
        if self.finished:
            self.finished.synchronize()
        return self.vectors.numpy()


class PoolingRunner:
    """Owns the model, its KV caches and its prefill graphs, and launches steps without waiting for them.

    A step's texts take consecutive pages from the start of the pool, so its attention kernels are the usual ones.
    """

    def __init__(
        self,
        plan: Plan,
        pooling: Pooling,
        context: BuildContext,
        ops: Ops,
        model: LanguageModel,
        kernels: Mapping[Binding, Any],
    ) -> None:
        self._plan, self._device, self._model = plan, context.device, model
        self._pages = plan.kv.tokens // plan.kv.page_size
        self._is_encoder, self._scores = plan.model.is_encoder, pooling.scores
        self._planner = AttentionPlanner(plan, kernels)
        self._sequences = DeviceSequences(plan, context, ops)
        self._caches = allocate_caches(plan, "target", context, self._pages)
        self._pooler = Pooler(pooling, model.logits)
        self._graphs = PiecewiseGraphs(plan.graph_token_counts, model, (), self._sequences, self._caches, self._scores)

    @torch.inference_mode()
    def launch(self, step: PackedStep) -> PendingVectors:
        """Queue a step's work on the device, and the copy of a vector for each text that ends in it."""
        if step.zeroes_pages:
            pool, caches = range(1, self._pages + 1), self._caches[0].values()
            zero_pages(pool, caches, self._pages + 1, self._plan.kv.page_size, self._device)
        tokens, batch = self._prepare(step)
        if len(tokens) <= self._graphs.largest:
            hidden_states, _ = self._graphs.run(tokens, batch.slots[None], batch)
        else:
            hidden_states, _ = self._model(tokens, batch, ())
        vectors = self._pooler(hidden_states, batch.positions, batch.spans[0].sequences, continues=step.start > 0)
        pending = download(vectors if step.is_last else vectors[:0])
        return PendingVectors(pending, torch.cuda.current_stream().record_event() if vectors.is_cuda else None)

    def _prepare(self, step: PackedStep) -> tuple[Tensor, Batch]:
        """Lay the texts out in the pool, have the attention backends prepare, and upload the step in one copy."""
        page_size, counts, lengths = self._plan.kv.page_size, step.counts, step.counts + step.start
        rows, page_counts = np.arange(1, len(counts) + 1, dtype=np.int32), -(-lengths // page_size)
        query_starts, offsets = _starts_and_offsets(counts)
        page_starts, columns = _starts_and_offsets(page_counts)
        positions = offsets + step.start
        arrays = {
            "tokens": step.tokens,
            "positions": positions,
            "slots": ((page_starts[:-1] + 1) * page_size).repeat(counts) + positions,  # Page 0 is the null page.
            "rows": rows,
            "lengths": lengths,
            "query_starts": query_starts,
            "entries": (rows * self._plan.pages_per_sequence).repeat(page_counts) + columns,
            "pages": np.arange(1, len(columns) + 1, dtype=np.int32),
        }
        if self._is_encoder:
            arrays["lookahead"] = (lengths - 1).repeat(counts) - positions
        if self._scores:
            seconds = np.where(step.second_segments, step.second_segments, lengths)
            arrays["token_types"] = (positions >= seconds.repeat(counts)).astype(np.int32)
        self._planner.page_tables.put(arrays["entries"], arrays["pages"])
        self._planner.prefill(rows, lengths, query_starts, arrays.get("lookahead"))

        on = dict(zip(arrays, upload_ints(list(arrays.values()), self._device), strict=True))
        page_table = self._sequences.page_table
        page_table.view(-1)[on["entries"]] = on["pages"]
        texts = AttentionBatch(page_table, on["rows"], on["lengths"], on["query_starts"], None, on.get("lookahead"))
        spans = [Span("prefill", slice(0, len(positions)), texts)]
        batch = self._sequences.batch(on["positions"], on["slots"][None], spans, self._caches)
        return on["tokens"], replace(batch, token_types=on.get("token_types"))


def _starts_and_offsets(counts: Ints) -> tuple[Ints, Ints]:
    """For runs of these lengths laid end to end, return their bounds, and each element's offset within its run."""
    starts = np.append(0, counts.cumsum()).astype(np.int32)
    return starts, np.arange(starts[-1], dtype=np.int32) - starts[:-1].repeat(counts)
