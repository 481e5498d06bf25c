"""Starts steps on the device without waiting for them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from torch import Tensor

from core.api import AttentionNeed, BuildContext, HostBatch, KVCache, Phase
from core.engine.forward import Forward, PrefillInputs
from core.engine.graphs import DecodeGraphs
from core.engine.logprobs import PendingLogprobs
from core.engine.prefix_cache import Ints
from core.engine.sampler import Sampler
from core.engine.step import NO_LOGPROBS, Step, StepResult
from core.engine.transfer import download, upload_ints
from core.layers.batch import LanguageModel
from core.ops import Ops
from core.plan import Binding, Plan

# A long prompt's logits would not fit at once.
_SCORED_AT_ONCE = 256


@dataclass(frozen=True, slots=True)
class Launched:
    tokens: Tensor
    scored_rows: list[int]
    logprobs: PendingLogprobs | None
    prompt_logprobs: dict[int, list[PendingLogprobs]]
    finished: torch.cuda.Event | None

    def wait(self) -> StepResult:
        if self.finished:
            self.finished.synchronize()
        entries = self.logprobs.read() if self.logprobs else []
        return StepResult(
            tokens=self.tokens.numpy()[:, None],
            counts=np.ones(len(self.tokens), np.int32),
            logprobs={row: [entry] for row, entry in zip(self.scored_rows, entries, strict=True)},
            prompt_logprobs={
                row: [entry for part in parts for entry in part.read()] for row, parts in self.prompt_logprobs.items()
            },
        )


class Runner:
    def __init__(
        self,
        plan: Plan,
        context: BuildContext,
        ops: Ops,
        model: LanguageModel,
        kernels: Mapping[Binding, Any],
        *,
        pages: int,
        graph_batch_sizes: tuple[int, ...],
    ) -> None:
        """`pages` does not count the null page."""
        self._device = context.device
        self._page_size = plan.kv.page_size
        self._model = model
        self._attention_kernels = [(each.phase, kernel) for each, kernel in kernels.items() if each.phase]
        self._sampler = Sampler(context, ops, plan.model.vocab_size)
        self._forward = Forward(plan, context, model, self._sampler, _allocate_caches(plan, context, pages + 1))
        self._page_table: Ints = np.zeros(self._forward.page_table.shape, np.int32)
        """The host's copy of the device's."""
        self._graphs = DecodeGraphs(
            graph_batch_sizes,
            plan,
            context,
            self._forward,
            lambda rows, lengths: self._plan_decode(rows, lengths, captured=True),
        )

    def launch(self, step: Step) -> Launched:
        self._sampler.admit(step.admissions)
        if len(step.new_entries):
            self._page_table.put(step.new_entries, step.new_pages)
            entries, pages = upload_ints([step.new_entries, step.new_pages], self._device)
            self._forward.page_table.view(-1)[entries] = pages

        prompt_logprobs = {}
        if not step.chunks and len(step.decode_rows) <= self._graphs.largest:
            logits, tokens = self._graphs.replay(step.decode_rows, step.decode_lengths)
        else:
            if len(step.decode_rows):
                self._plan_decode(step.decode_rows, step.decode_lengths, captured=False)
            (decode_rows,) = upload_ints([step.decode_rows], self._device)
            result = self._forward(decode_rows, self._prepare_prefill(step) if step.chunks else None)
            logits, tokens = result.logits, result.tokens
            prompt_logprobs = self._score_prompts(step, result.hidden_states)

        logprobs, scored = None, np.flatnonzero(step.alternatives != NO_LOGPROBS)
        if len(scored):
            (indices,) = upload_ints([scored], self._device)
            logprobs = PendingLogprobs.start(logits[indices], tokens[indices], step.alternatives[scored].tolist())
        tokens = download(tokens)
        finished = torch.cuda.current_stream().record_event() if self._device.type == "cuda" else None
        return Launched(tokens, step.sampled_rows[scored].tolist(), logprobs, prompt_logprobs, finished)

    def _plan(self, phase: Phase, batch: HostBatch) -> None:
        for kernel_phase, kernel in self._attention_kernels:
            if kernel_phase == phase:
                kernel.plan(batch)

    def _plan_decode(self, rows: Ints, lengths: Ints, captured: bool) -> None:
        query_starts = np.arange(len(rows) + 1, dtype=np.int32)
        self._plan("decode", HostBatch(self._page_table, rows, lengths, query_starts, captured))

    def _prepare_prefill(self, step: Step) -> PrefillInputs:
        rows, starts, lengths, is_last = np.array(
            [(chunk.row, chunk.start, chunk.stop, chunk.is_last) for chunk in step.chunks], np.int32
        ).T.copy()
        counts = lengths - starts
        query_starts = np.append(0, counts.cumsum()).astype(np.int32)
        self._plan("prefill", HostBatch(self._page_table, rows, lengths, query_starts, captured=False))

        positions = np.arange(query_starts[-1]) + (starts - query_starts[:-1]).repeat(counts)
        pages = self._page_table[rows.repeat(counts), positions // self._page_size]
        decoded, last = len(step.decode_rows), is_last.astype(bool)
        arrays = {
            "tokens": np.concatenate([chunk.tokens for chunk in step.chunks]),
            "positions": positions,
            "slots": pages * self._page_size + positions % self._page_size,
            "rows": rows,
            "lengths": lengths,
            "query_starts": query_starts,
            "sampled_indices": np.append(np.arange(decoded), decoded + query_starts[1:][last] - 1),
            "sampled_rows": step.sampled_rows,
            "sampled_lengths": lengths[last],
        }
        return PrefillInputs(**dict(zip(arrays, upload_ints(list(arrays.values()), self._device), strict=True)))

    def _score_prompts(self, step: Step, hidden_states: Tensor) -> dict[int, list[PendingLogprobs]]:
        pending, start = {}, len(step.decode_rows)
        for chunk in step.chunks:
            if scoring := chunk.scoring:
                (targets,) = upload_ints([scoring.tokens], self._device)
                states = hidden_states[start + scoring.offset :][: len(targets)]
                pending[chunk.row] = [
                    PendingLogprobs.start(self._model.logits(part), tokens, [scoring.alternatives] * len(tokens))
                    for part, tokens in zip(states.split(_SCORED_AT_ONCE), targets.split(_SCORED_AT_ONCE), strict=True)
                ]
            start += len(chunk.tokens)
        return pending


def _allocate_caches(plan: Plan, context: BuildContext, pages: int) -> dict[str, KVCache]:
    make_cache = resolve_name(plan.kv.factory)
    return {
        site: make_cache(binding.need, context, pages)
        for binding in plan.bindings
        if isinstance(binding.need, AttentionNeed) and binding.phase == "decode"
        for site in binding.sites
    }
