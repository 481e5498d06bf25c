"""The sampler, which keeps each running request's sampling state on the device."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from core.api import BuildContext
from core.engine.step import Admission, Ints
from core.engine.transfer import upload
from core.ops import Ops
from core.ops import sampling_tables as column
from core.ops.sampling_tables import SamplingTables


class Sampler:
    """Samples tokens with each request's own `SamplingParams`. The arithmetic is in `Ops.sample`."""

    def __init__(self, context: BuildContext, ops: Ops, vocab_size: int) -> None:
        self._device = context.device
        self._sample = ops.sample
        self._vocab_size = vocab_size
        self.tables = SamplingTables.allocate(context.max_sequences + 1, vocab_size, context.device)
        self.faults: Ints = self.tables.faults.numpy()
        """By request index, the first position whose logits were not finite. See `SamplingTables.faults`."""

    def admit(self, admissions: Sequence[Admission]) -> None:
        """Upload the sampling parameters, seeds, penalty counts, logit biases and stop tokens of new requests."""
        if not admissions:
            return
        rows = upload(np.array([each.request_index for each in admissions]), self._device)
        knobs = np.array([self._knobs(each) for each in admissions], np.float32)
        self.tables.knobs[rows] = upload(knobs, self._device)
        self.tables.seeds[rows] = upload(np.array([each.seed for each in admissions], np.int64), self._device)
        for each in admissions:
            self.faults[each.request_index] = column.NO_FAULT  # No step in flight uses this request index.
            if each.params.penalized:
                occurrences = 2 * np.bincount(each.generated, minlength=self._vocab_size).astype(np.int32)
                occurrences[each.prompt] |= 1
                self.tables.occurrences[each.request_index] = upload(occurrences, self._device)
            if bias := each.params.logit_bias:
                biases = np.zeros(self._vocab_size, np.float32)
                biases[list(bias)] = list(bias.values())
                self.tables.biases[each.request_index] = upload(biases, self._device)
            if stops := self._held_off(each):
                on_device = upload(np.array(stops, np.int32), self._device)
                self.tables.stop_tokens[each.request_index, : len(stops)] = on_device

    def sample(self, logits: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        """Sample one token for each request index in `rows`, and count it for that request's penalties."""
        return self._sample(logits, rows, positions, self.tables)

    def retract(self, rows: Tensor, tokens: Tensor, drawn: Tensor) -> None:
        """Remove tokens from the penalty counts. `tokens` is `[requests, any]`, and `drawn` marks those to remove."""
        occurrences = self.tables.occurrences
        flat_indices = torch.add(tokens, rows[:, None].long(), alpha=occurrences.shape[1])
        occurrences.view(-1).index_add_(0, flat_indices.flatten(), drawn.flatten().int(), alpha=-2)

    def _held_off(self, admission: Admission) -> list[int]:
        """Return the tokens that a request may not sample before it has `min_tokens`."""
        stops = admission.stop_tokens if admission.params.min_tokens else ()
        return [token for token in stops if 0 <= token < self._vocab_size]

    def _knobs(self, admission: Admission) -> list[float]:
        """Encode one request's parameters as an entry of `SamplingTables.knobs`."""
        params = admission.params
        knobs = {
            column.TEMPERATURE: 0 if params.greedy else params.temperature,
            column.TOP_K: params.top_k if params.top_k > 0 else self._vocab_size,
            # A top-p of 1 is stored as 2, so that rounding in a sum of probabilities cannot drop the tail.
            column.TOP_P: params.top_p if params.top_p < 1 else 2,
            column.LOG_MIN_P: math.log(params.min_p) if params.min_p else -math.inf,
            column.FREQUENCY: params.frequency_penalty,
            column.PRESENCE: params.presence_penalty,
            column.REPETITION: params.repetition_penalty,
            column.PENALIZED: params.penalized,
            column.BIASED: bool(params.logit_bias),
            column.MIN_LENGTH: len(admission.prompt) + params.min_tokens if params.min_tokens else 0,
            column.STOPS: len(self._held_off(admission)),
        }
        return [knobs[index] for index in range(column.KNOBS)]
