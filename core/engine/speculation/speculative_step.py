"""A decode step under speculation: propose, verify, and keep what held. Like `Forward`, it reads nothing back."""

from collections.abc import Sequence
from pkgutil import resolve_name

import numpy as np
import torch
from torch import Tensor

from core.api import BuildContext, PrefillBatch, SpeculativeWorker, VerifyResult
from core.engine.runner.attention_planner import AttentionPlanner
from core.engine.runner.forward import Forward, Forwarded, PrefillInputs
from core.engine.runner.sequences import Caches
from core.engine.sampling.acceptance import ancestry, follow
from core.engine.speculation.extension import Draft, Extender
from core.engine.step import Admission, Chunk, Ints
from core.engine.transfer import upload, upload_ints
from core.layers.batch import DraftNetwork
from core.plan import Plan, SpeculationPlan


class SpeculativeStep:
    def __init__(
        self,
        plan: Plan,
        speculation: SpeculationPlan,
        context: BuildContext,
        network: DraftNetwork | None,
        forward: Forward,
        planner: AttentionPlanner,
        draft_caches: Caches,
    ) -> None:
        self._need = speculation.need
        self._device = context.device
        self._forward = forward
        self._planner_ahead = None if speculation.host_planned else planner
        exact = planner if speculation.host_planned else None
        self._target = Extender("target", forward.caches, forward.state, exact)
        draft = None
        if network and speculation.draft:
            extender = Extender("draft", draft_caches, forward.state, exact)
            draft = Draft(network, speculation.draft.model.hidden_size, extender)
        self._worker: SpeculativeWorker = resolve_name(speculation.factory)(self._need, context, draft)
        self._resampled: dict[int, int] = {}
        """By row, how many tokens of its latest step a grammar left, until the worker has been told."""
        # A draft's experts gather from every DP-attention group, so one group cannot run an extra pass alone.
        self._corrects = not (plan.draft and plan.draft.model.experts and plan.layout.attention_dp > 1)

    def admit(self, admissions: Sequence[Admission]) -> None:
        for each in admissions:
            self._resampled.pop(each.row, None)
            self._worker.admit(each.row, upload(np.append(each.prompt, each.generated), self._device))

    def after_prefill(self, chunks: Sequence[Chunk], inputs: PrefillInputs, result: Forwarded) -> None:
        shifted = np.concatenate([np.append(chunk.tokens[1:], chunk.following) for chunk in chunks])
        (following,) = upload_ints([shifted], self._device)
        following[inputs.sampled_indices] = result.tokens
        self._worker.after_prefill(
            PrefillBatch(
                positions=inputs.positions,
                slots=inputs.slots[0],  # No draft has a window.
                sequences=inputs.sequences(self._forward.state.page_table),
                hidden_states=result.aux_hidden_states,
                following=following,
                last_indices=inputs.sampled_indices,
                last_rows=inputs.sampled_rows,
                dp_max_tokens=inputs.dp_max_tokens,
            )
        )

    def note_resampled(self, rows: Ints, counts: Tensor) -> None:
        """Remember the rows whose tokens a grammar changed. It waits for the device, to spare the others a pass."""
        if self._corrects:
            self._resampled |= {row: count for row, count in zip(rows.tolist(), counts.tolist(), strict=True) if count}

    def correct(self, rows: Ints, lengths: Ints) -> None:
        """Tell the worker which of the rows that are about to decode were resampled. `lengths` are upper bounds.

        It is not told sooner, because only now are there pages past each request's length for its draft to write to.
        """
        if self._resampled and (stale := np.isin(rows, list(self._resampled))).any():
            rows = rows[stale]
            self.plan(rows, lengths[stale], captured=False)
            on_device, counts = upload_ints([rows, list(map(self._resampled.pop, rows.tolist()))], self._device)
            self._worker.correct(self._forward.state.requests(on_device), counts)

    def plan(self, rows: Ints, lengths: Ints, captured: bool) -> None:
        """`lengths` are upper bounds."""
        if planner := self._planner_ahead:
            planner.uniform("decode", rows, lengths, 1, captured)
            most = min(max(self._need.draft_tokens, self._need.top_k), self._need.width)
            planner.uniform("verify", rows, lengths, most, captured)

    def __call__(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns `[rows, depth]` tokens, the hidden state that each was sampled from, and how many are real."""
        forward, state, need = self._forward, self._forward.state, self._need
        requests = state.requests(rows)
        guesses = self._worker.propose(requests)
        if (shape := tuple(guesses.tokens.shape)) != (wanted := (len(rows), need.draft_tokens - 1)):
            raise ValueError(f"propose must return tokens of [requests, draft_tokens - 1] = {wanted}, not {shape}")
        is_tree = guesses.parents is not None
        parents = state.counting[None, : need.draft_tokens - 1] if guesses.parents is None else guesses.parents
        batch = self._target.batch(requests, need.draft_tokens, 0, ancestry(parents, need.depth) if is_tree else None)
        tokens = torch.cat([requests.last_tokens[:, None], guesses.tokens], dim=1)
        hidden_states, aux_hidden_states = forward.model(tokens.flatten(), batch, forward.aux_hidden_state_layers)
        logits = forward.model.logits(hidden_states).view(*tokens.shape, -1)

        path = follow(forward.sampler, rows, requests.lengths, logits, guesses.tokens, parents, need.depth)
        hidden_states, aux_hidden_states = (each.view(*tokens.shape, -1) for each in (hidden_states, aux_hidden_states))
        if is_tree:
            for group in filter(None, (batch, batch.sliding)):
                slots = group.slots.view(tokens.shape).long()
                sources, destinations = slots.gather(1, path.nodes)[:, 1:].flatten(), slots[:, 1 : need.depth].flatten()
                for cache in group.caches.values():
                    cache.move(sources, destinations)
            nodes = path.nodes[:, :, None]
            hidden_states, aux_hidden_states = (
                each.take_along_dim(nodes, dim=1) for each in (hidden_states, aux_hidden_states)
            )
        self._worker.after_verify(requests, VerifyResult(path.tokens, path.counts, aux_hidden_states))
        state.advance(rows, requests.lengths + path.counts, path.last_tokens)
        return path.tokens, hidden_states, path.counts
