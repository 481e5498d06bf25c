"""The model runner, which launches steps on the device without waiting for them."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from torch import Tensor

from core.api import AttentionNeed, BuildContext, KVCache, Phase, Role
from core.engine.memory.saver import MemoryPool
from core.engine.runner.adapters import AdapterRouter
from core.engine.runner.attention_planner import AttentionPlanner
from core.engine.runner.buffers import CacheBuffers
from core.engine.runner.forward import Forward, PrefillInputs
from core.engine.runner.graphs import DecodeGraphs
from core.engine.runner.host_copier import HostCopier
from core.engine.runner.launched import Launched, PendingCost, Sampled, Started
from core.engine.runner.media import MediaEmbedder, Towers, image_lookahead
from core.engine.runner.mrope import MRopeTables
from core.engine.runner.piecewise import PiecewiseGraphs
from core.engine.runner.sequences import Caches, DeviceSequences
from core.engine.runner.speculative import MakeSpeculativeDecode
from core.engine.runner.states import RecurrentStates
from core.engine.runner.timer import DeviceTimer
from core.engine.sampling.logprobs import PendingLogprobs
from core.engine.sampling.sampler import Sampler
from core.engine.step import SCORED_AT_ONCE, Ints, StateChanges, Step
from core.engine.transfer import upload, upload_ints
from core.layers.lora import LoRAPool
from core.layers.model import LanguageModel
from core.layers.recurrent import Recurrent
from core.ops import Ops
from core.plan import Binding, Plan

_ZEROED_AT_ONCE = 4096
_NO_CHANGES = StateChanges()


class Runner:
    """Owns the model, the KV caches, the sampler and the CUDA graphs, and runs the scheduler's steps with them."""

    def __init__(
        self,
        plan: Plan,
        context: BuildContext,
        ops: Ops,
        model: LanguageModel,
        recurrents: Sequence[Recurrent],
        make_speculative: MakeSpeculativeDecode | None,
        towers: Towers,
        kernels: Mapping[Binding, Any],
        *,
        pages: int,
        captures: bool,
        adapters: LoRAPool | None = None,
        kv_memory: MemoryPool | None = None,
    ) -> None:
        """Allocate `pages` KV pages, not counting the null page, and capture CUDA graphs if `captures` is set.

        A trial runner, with no pages, also gets no slots of recurrent state but the scratch slot, and no host tier.
        `kv_memory` holds the caches and the states, if they are to be releasable.
        """
        self._device = context.device
        self._page_size = plan.kv.page_size
        self._model = model
        self.samples = model.has_head
        """Whether this runner's tokens are real. They are not in a pipeline stage before the last."""
        self.adapters = adapters
        self._router = AdapterRouter(adapters, plan) if adapters else None
        self._deterministic = plan.deterministic
        # A draft reads every token's hidden states. LoRA and DP attention fix the tokens of a whole pass beforehand.
        self._needs_every_token = bool(make_speculative or adapters or plan.layout.attention_dp > 1)
        self._planner = AttentionPlanner(plan, kernels)
        self.sampler = Sampler(context, ops, plan.model.vocab_size if self.samples else 0)
        releasable = kv_memory.taking_zeros if kv_memory else nullcontext
        with releasable():
            caches = allocate_caches(plan, "target", context, pages)
        aux_hidden_state_layers = plan.draft.model.aux_hidden_state_layers if plan.draft else ()
        self.sequences = DeviceSequences(plan, context, ops)
        offsets = self.sequences.rope_offsets
        self._mrope = MRopeTables(plan.mrope, offsets) if plan.mrope and offsets is not None else None
        self._bidirectional_images = plan.bidirectional_images
        self.embed_media = MediaEmbedder(towers, self._mrope, context.device)
        self._caches = [list(group.values()) for group in caches]
        by_role: dict[Role, Caches] = {"target": caches}
        self._states = None
        if state := plan.kv.state:
            with releasable():
                self._states = RecurrentStates(plan, recurrents, kernels, self.sequences, state.slots if pages else 0)
            caches = [*caches, self._states.by_site]
        batch_sizes, token_counts = (plan.graph_batch_sizes, plan.graph_token_counts) if captures else ((), ())
        piecewise = PiecewiseGraphs(token_counts, model, aux_hidden_state_layers, self.sequences, caches)
        phase: Phase = "verify" if make_speculative else "decode"
        self._forward = Forward(model, caches, aux_hidden_state_layers, self.sequences, self.sampler, piecewise, phase)
        self._speculative = None
        self._blank_pages = [size + 1 for size in plan.kv.group_pages(pages)]
        if make_speculative:
            with releasable():
                caches = by_role["draft"] = allocate_caches(plan, "draft", context, pages)
            for held, added in zip(self._caches, caches, strict=True):
                held += added.values()
            self._speculative = make_speculative(self._forward, self._planner, caches)
        self.buffers = CacheBuffers(by_role, self._states)
        self._graphs = self._capture_decode(plan, batch_sizes)
        host = plan.kv.host if pages else None
        self.host_copier = HostCopier(host, self.buffers, self._device, plan.fused_ops) if host else None

    def launch(self, step: Step) -> Launched:
        """Start a step, and start copying its results to the host."""
        return self.start(step).download()

    def prepare(self, step: Step) -> None:
        """Queue what a step changes before its forward passes: the state of new requests, pages and page tables."""
        if self.samples:
            self.sampler.admit(step.admissions)
        if self._router:
            self._router.admit(step.admissions)
        if self._states:
            self._states.apply(step.state or _NO_CHANGES)
        if any(step.pages_to_zero):
            self._zero_pages(step.pages_to_zero)
        if len(step.new_entries):
            self._planner.page_tables.put(step.new_entries, step.new_pages)
            entries, pages = upload_ints([step.new_entries, step.new_pages], self._device)
            self._forward.state.page_tables.view(-1)[entries] = pages
        if self._speculative:
            self._speculative.admit(step.admissions)

    def start(self, step: Step) -> Started:
        """Queue a step's work on the device. Its tokens stay there, so that a grammar can still resample them."""
        self.prepare(step)
        if not self.samples:
            step = step.without_logprobs()
        parts, cost = [], None
        prompt_logprobs: dict[int, list[PendingLogprobs]] = {}
        if self._speculative:
            self._speculative.correct(step.decode_rows, step.decode_lengths)
            width = step.verify_tokens or max(self._graphs)
            # A step that drafts runs apart from the prompt chunks, so that it can use its CUDA graph.
            if step.decode_batch_size and not (width == 1 and step.can_share_pass):
                cost = PendingCost(step, width, DeviceTimer(self._device))
                tokens, states, counts = self._run_decode(step, width)
                cost.timer.stop()
                parts.append(Sampled(step, tokens, lambda i: self._model.logits(states[i].flatten(0, 1)), counts))
                if self._states:
                    self._states.note_verified(step.decode_rows, counts, step.state or _NO_CHANGES)
                step = step.without_decoding()
        elif not step.chunks:
            logits, tokens = self._run_decode(step, 1)
            parts.append(Sampled(step, tokens[:, None], lambda indices: logits[indices]))
        if step.chunks:
            part, prompt_logprobs = self._run_with_chunks(step)
            parts.append(part)
        return Started(parts, prompt_logprobs, self._deterministic, cost)

    def note_resampled(self, rows: Ints, counts: Tensor) -> None:
        """Pass what `resample` returned for these requests on to speculative decoding, if that is on."""
        if self._speculative:
            self._speculative.note_resampled(rows, counts)

    def _capture_decode(self, plan: Plan, batch_sizes: tuple[int, ...]) -> dict[int, DecodeGraphs]:
        """Capture the decode step for each number of tokens that it may run for a request, all in one memory pool."""
        graphs, pool, speculative = {}, None, self._speculative
        for width, limit in plan.verify_limits.items():
            sizes = tuple(sorted({min(size, limit) for size in batch_sizes}))
            decode, plan_decode = (
                (partial(speculative, width=width), speculative.plan)
                if speculative
                else (self._decode, self._plan_decode)
            )
            graphs[width] = DecodeGraphs(sizes, plan.step_width, self._device, decode, plan_decode, pool)
            pool = graphs[width].pool
        return graphs

    def _run_decode(self, step: Step, width: int) -> Sequence[Tensor]:
        if self._router:
            self._router.route(step.decode_rows, width=width)
        return self._graphs[width].run(step.decode_rows, step.decode_lengths, step.dp_max_batch_size)

    def _run_with_chunks(self, step: Step) -> tuple[Sampled, dict[int, list[PendingLogprobs]]]:
        """Run one token of each decoding request and the prompt chunks, in one pass. Also returns prompt logprobs."""
        rows, speculative, requests = step.decode_rows, self._speculative, None
        (on_device,) = upload_ints([rows], self._device)
        if len(rows) and speculative:
            requests = speculative.before_shared_pass(rows, step.decode_lengths, on_device)
        elif len(rows):
            self._plan_decode(rows, step.decode_lengths, captured=False)
        inputs = self._prepare_prefill(step)
        if self._router:
            self._router.route(rows, step.chunks)
        result = self._forward(on_device, inputs)
        prompt_logprobs = self._score_prompts(step, result.hidden_states)
        if speculative:
            speculative.after_prefill(step.chunks, inputs, result)
        if speculative and requests:
            speculative.after_shared_pass(requests, result)
            if self._states:
                self._states.note_verified(rows, torch.ones_like(on_device), step.state or _NO_CHANGES)
        return Sampled(step, result.tokens[:, None], lambda indices: result.logits[indices]), prompt_logprobs

    def _zero_pages(self, pages_to_zero: tuple[list[int], ...]) -> None:
        for pages, caches, blank in zip(pages_to_zero, self._caches, self._blank_pages, strict=True):
            zero_pages(pages, caches, blank, self._page_size, self._device)

    def _decode(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        result = self._forward(rows, None)
        return result.logits, result.tokens

    def _plan_decode(self, rows: Ints, lengths: Ints, captured: bool) -> None:
        self._planner.uniform("decode", rows, lengths, 1, captured)

    def _prepare_prefill(self, step: Step) -> PrefillInputs:
        """Have the attention backends prepare for the step's chunks, and upload the chunks' inputs."""
        rows, starts, lengths, is_last = np.array(
            [(chunk.request_index, chunk.start, chunk.stop, chunk.is_last) for chunk in step.chunks], np.int32
        ).T.copy()
        counts = lengths - starts
        query_starts = np.append(0, counts.cumsum()).astype(np.int32)
        lookahead = image_lookahead(step.chunks) if self._bidirectional_images else None
        self._planner.prefill(rows, lengths, query_starts, lookahead)

        positions = np.arange(query_starts[-1]) + (starts - query_starts[:-1]).repeat(counts)
        pages = self._planner.page_tables[:, rows.repeat(counts), positions // self._page_size]
        recurrent = None
        if self._states:
            recurrent = self._states.prefill(rows, starts, query_starts, step.state or _NO_CHANGES)
            # Other requests may be reading the shared pages, which already hold these positions' KV.
            pages *= positions >= np.repeat([chunk.shared for chunk in step.chunks], counts)
        decoded, last = len(step.decode_rows), is_last.astype(bool)
        arrays = {
            "tokens": np.concatenate([chunk.tokens for chunk in step.chunks]),
            "positions": positions,
            "slots": (pages * self._page_size + positions % self._page_size).flatten(),
            "rows": rows,
            "lengths": lengths,
            "query_starts": query_starts,
            "sampled_indices": np.append(np.arange(decoded), decoded + query_starts[1:][last] - 1),
            "sampled_rows": step.sampled_rows,
            "sampled_lengths": lengths[last],
        }
        if self._mrope:
            arrays["rope_positions"] = self._mrope.prefill(step.chunks)
        if lookahead is not None:
            arrays["lookahead"] = lookahead
        uploaded = dict(zip(arrays, upload_ints(list(arrays.values()), self._device), strict=True))
        uploaded["slots"] = uploaded["slots"].view(pages.shape)
        uploaded.setdefault("rope_positions", uploaded["positions"])
        media = self.embed_media(step.chunks, decoded)
        return PrefillInputs(
            needs_every_token=self._needs_every_token or any(chunk.scoring for chunk in step.chunks),
            dp_max_tokens=step.dp_max_tokens,
            media=media,
            recurrent=recurrent,
            **uploaded,
        )

    def _score_prompts(self, step: Step, hidden_states: Tensor) -> dict[int, list[PendingLogprobs]]:
        """Start computing the prompt logprobs that the step's chunks ask for, by request index."""
        pending, start = {}, len(step.decode_rows)
        for chunk in step.chunks:
            if scoring := chunk.scoring:
                (targets,) = upload_ints([scoring.tokens], self._device)
                states = hidden_states[start + scoring.offset :][: len(targets)]
                pending[chunk.request_index] = [
                    PendingLogprobs.start(
                        self._model.logits(part), tokens, [scoring.top_logprobs] * len(tokens), self._deterministic
                    )
                    for part, tokens in zip(states.split(SCORED_AT_ONCE), targets.split(SCORED_AT_ONCE), strict=True)
                ]
            start += len(chunk.tokens)
        return pending


def allocate_caches(plan: Plan, role: Role, context: BuildContext, pages: int) -> Caches:
    """Allocate one model's KV caches. Each has the null page, then the pool's pages, then a page that stays blank."""
    sizes = plan.kv.group_pages(pages)
    caches: list[dict[str, KVCache]] = [{} for _ in sizes]
    model = plan.draft.model if plan.draft and role == "draft" else plan.model
    for binding in plan.bindings:
        if isinstance(need := binding.need, AttentionNeed) and (binding.role, need.phase) == (role, model.first_phase):
            make = resolve_name(plan.kv.factories[need.kv_layout])
            for name, own in model.cache_needs(binding.sites, need).items():
                group = plan.kv.group_of(own)
                if name not in caches[group]:  # Several backends may share a site's prefill.
                    caches[group][name] = make(own, context, sizes[group] + 2)
    return caches


def zero_pages(
    pages: Sequence[int], caches: Collection[KVCache], blank: int, page_size: int, device: torch.device
) -> None:
    """Zero pages by copying the page `blank` over them, since only a KV layout knows what its bytes mean."""
    slots = (np.array(pages, np.int64)[:, None] * page_size + np.arange(page_size)).flatten()
    for start in range(0, len(slots), _ZEROED_AT_ONCE):
        destinations = upload(slots[start : start + _ZEROED_AT_ONCE], device)
        sources = destinations % page_size + blank * page_size
        for cache in caches:
            cache.move(sources, destinations)
