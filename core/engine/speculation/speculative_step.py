"""The speculative step: propose draft tokens, verify them, and keep the accepted ones.

Like `Forward`, it never syncs with the host, so a CUDA graph can capture it.
"""

from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from torch import Tensor

from core.api import BuildContext, DecodeBatch, DraftTokens, PrefillBatch, SpeculativeWorker, VerifyResult
from core.engine.runner.attention_planner import AttentionPlanner
from core.engine.runner.forward import Forward, ForwardOutput, PrefillInputs
from core.engine.runner.sequences import Caches
from core.engine.sampling.acceptance import accept_draft_tokens, tree_mask
from core.engine.speculation.extension import BlockDraft, Draft, Extender
from core.engine.step import Admission, Chunk, Ints
from core.engine.transfer import upload, upload_ints
from core.layers.batch import Batch
from core.plan import Plan, SpeculationPlan


class SpeculativeStep:
    """Drives a plugin's `SpeculativeWorker` and verifies its draft tokens. It implements `SpeculativeDecode`."""

    def __init__(
        self,
        plan: Plan,
        speculation: SpeculationPlan,
        context: BuildContext,
        network: Any,
        forward: Forward,
        planner: AttentionPlanner,
        draft_caches: Caches,
    ) -> None:
        """Make the worker. `network` is what the draft's family built, or None if the algorithm has no draft."""
        self._need = speculation.need
        self._device = context.device
        self._forward = forward
        self._planner_ahead = None if speculation.host_planned else planner
        exact = planner if speculation.host_planned else None
        self._target = Extender("target", forward.caches, forward.state, exact)
        self._is_captured = bool(plan.graph_batch_sizes)
        draft: Draft | BlockDraft | None = None
        self._reader_of_target_kv: Draft | None = None
        if network and speculation.draft:
            model = speculation.draft.model
            caches = forward.caches if model.reads_target_kv else draft_caches
            has_decode = any((each.role, each.phase) == ("draft", "decode") for each in plan.bindings)
            extender = Extender("draft", caches, forward.state, exact, has_decode)
            draft = BlockDraft(network, extender) if model.block_size else Draft(network, model.hidden_size, extender)
            if isinstance(draft, Draft) and model.reads_target_kv:
                self._reader_of_target_kv = draft
        self._worker: SpeculativeWorker = resolve_name(speculation.factory)(self._need, context, draft)
        self._resampled: dict[int, int] = {}
        """By request index, how many tokens of its latest step survived resampling, until the worker is told."""
        # A draft's MoE layers gather from every DP-attention group, so one group cannot run an extra pass alone.
        self._corrects = not (plan.draft and plan.draft.model.experts and plan.layout.attention_dp > 1)

    def admit(self, admissions: Sequence[Admission]) -> None:
        """Give the worker the tokens of each newly admitted request."""
        for each in admissions:
            self._resampled.pop(each.request_index, None)
            self._worker.admit(each.request_index, upload(np.append(each.prompt, each.generated), self._device))

    def before_shared_pass(self, rows: Ints, lengths: Ints, on_device: Tensor) -> DecodeBatch:
        """Prepare for requests that decode without a draft, in the prompt chunks' pass. Returns their state so far."""
        self.plan(rows, lengths, captured=False)
        requests = self._forward.state.requests(on_device)
        if exact := self._target.planner:
            exact.uniform("verify", rows, requests.lengths.cpu().numpy() + 1, 1, False, "target")
        return requests

    def after_shared_pass(self, requests: DecodeBatch, result: ForwardOutput) -> None:
        """Give the worker the token that each of those requests gained. They come first in the pass."""
        count = len(requests.rows)
        tokens, hidden_states = result.tokens[:count, None], result.aux_hidden_states[:count, None]
        self._worker.after_verify(requests, VerifyResult(tokens, torch.ones_like(requests.rows), hidden_states))

    def after_prefill(self, chunks: Sequence[Chunk], inputs: PrefillInputs, result: ForwardOutput) -> None:
        """Give the worker a step's prompt chunks, with the target's hidden states and each token's successor."""
        shifted = np.concatenate([np.append(chunk.tokens[1:], chunk.following) for chunk in chunks])
        (following,) = upload_ints([shifted], self._device)
        decoded = len(inputs.sampled_rows) - len(inputs.sampled_lengths)
        last_indices = inputs.sampled_indices[decoded:] - decoded if decoded else inputs.sampled_indices
        following[last_indices] = result.tokens[decoded:]
        self._worker.after_prefill(
            PrefillBatch(
                positions=inputs.positions,
                slots=inputs.slots[0],
                sequences=inputs.sequences(self._forward.state.page_table),
                hidden_states=result.aux_hidden_states[decoded:],
                following=following,
                last_indices=last_indices,
                last_rows=inputs.sampled_rows[decoded:],
                dp_max_tokens=inputs.dp_max_tokens,
                group_slots=inputs.slots,
            )
        )

    def note_resampled(self, rows: Ints, counts: Tensor) -> None:
        """Remember which requests a grammar resampled. This syncs with the device, to spare the others a draft pass."""
        if self._corrects:
            self._resampled |= {index: n for index, n in zip(rows.tolist(), counts.tolist(), strict=True) if n}

    def correct(self, rows: Ints, lengths: Ints) -> None:
        """Tell the worker which of the requests that are about to decode were resampled. `lengths` are upper bounds.

        It is not told sooner, because only now are there pages past each request's length for its draft to write to.
        """
        if self._resampled and (stale := np.isin(rows, list(self._resampled))).any():
            rows = rows[stale]
            self.plan(rows, lengths[stale], captured=False)
            on_device, counts = upload_ints([rows, list(map(self._resampled.pop, rows.tolist()))], self._device)
            self._worker.correct(self._forward.state.requests(on_device), counts)

    def plan(self, rows: Ints, lengths: Ints, captured: bool) -> None:
        """Have the attention backends prepare for the step's passes, from upper bounds on the requests' lengths."""
        if planner := self._planner_ahead:
            planner.uniform("decode", rows, lengths, 1, captured)
            most = min(max(self._need.draft_tokens, self._need.top_k), self._need.width)
            planner.uniform("verify", rows, lengths, most, captured)

    def __call__(self, rows: Tensor, width: int) -> tuple[Tensor, Tensor, Tensor]:
        """Run one speculative step for these request indices, which verifies `width` tokens of each.

        Returns the tokens as `[requests, depth]`, the hidden state that each was sampled from, and how many of each
        request's tokens are real.
        """
        forward, state, depth = self._forward, self._forward.state, min(self._need.depth, width)
        requests = state.requests(rows)
        proposed = self._propose(requests, width)
        if (shape := tuple(proposed.tokens.shape)) != (wanted := (len(rows), width - 1)):
            raise ValueError(f"propose must return tokens of [requests, draft_tokens - 1] = {wanted}, not {shape}")
        is_tree = proposed.parents is not None
        parents = state.arange[None, : width - 1] if proposed.parents is None else proposed.parents
        batch = self._target.batch(requests, width, 0, tree_mask(parents, depth) if is_tree else None)
        tokens = torch.cat([requests.last_tokens[:, None], proposed.tokens], dim=1)
        hidden_states, aux_hidden_states = self._run_target(tokens.flatten(), batch)
        logits = forward.model.logits(hidden_states).view(*tokens.shape, -1)

        path = accept_draft_tokens(forward.sampler, rows, requests.lengths, logits, proposed.tokens, parents, depth)
        hidden_states, aux_hidden_states = (each.view(*tokens.shape, -1) for each in (hidden_states, aux_hidden_states))
        if is_tree:
            for group in batch.groups:  # All hold KV, since recurrent layers cannot verify a tree.
                slots = group.slots.view(tokens.shape).long()
                sources, destinations = slots.gather(1, path.nodes)[:, 1:].flatten(), slots[:, 1:depth].flatten()
                for cache in group.caches.values():
                    cache.move(sources, destinations)
            nodes = path.nodes[:, :, None]
            hidden_states, aux_hidden_states = (
                each.take_along_dim(nodes, dim=1) for each in (hidden_states, aux_hidden_states)
            )
        self._worker.after_verify(requests, VerifyResult(path.tokens, path.counts, aux_hidden_states))
        state.advance(rows, requests.lengths + path.counts, path.last_tokens)
        return path.tokens, hidden_states, path.counts

    def _propose(self, requests: DecodeBatch, width: int) -> DraftTokens:
        """Return the whole draft, a shorter chain or no tokens, whichever leaves `width` tokens to verify."""
        if width == 1:
            return DraftTokens(requests.rows.new_empty((len(requests.rows), 0)), parents=None)
        if draft := self._reader_of_target_kv:
            draft.stays_at_end = True
        if width == self._need.draft_tokens:
            proposed = self._worker.propose(requests)
        else:
            proposed = DraftTokens(self._worker.propose_chain(requests, width - 1), parents=None)
        if draft:
            draft.stays_at_end = False
        return proposed

    def _run_target(self, tokens: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Run the verify pass. If no graph can hold the whole step, the prefill graphs hold all but its attention."""
        forward = self._forward
        if self._is_captured or len(tokens) > forward.piecewise.largest:
            return forward.model(tokens, batch, forward.aux_hidden_state_layers)
        slots = torch.stack([group.slots for group in batch.groups[: len(forward.state.page_tables)]])
        hidden_states, aux_hidden_states = forward.piecewise.run(tokens, slots, batch)
        # Logprobs and grammars read these after the step's prompt chunks have run in the same graphs.
        return hidden_states.clone(), aux_hidden_states
