"""The tensors in which the device keeps each request's sampling state."""

from dataclasses import dataclass

import torch
from torch import Tensor

from core.messages.sampling_params import MAX_STOP_AND_END_TOKENS

# The columns of `SamplingTables.knobs`.
TEMPERATURE, TOP_K, TOP_P, LOG_MIN_P, FREQUENCY, PRESENCE, REPETITION, PENALIZED, BIASED, MIN_LENGTH, STOPS = range(11)
KNOBS = 11
HELD_OFF = -1e20
"""The logit of a stop token before `MIN_LENGTH`. It is finite, so that the token wins if a grammar allows no other."""
NO_FAULT = 2**31 - 1
"""The entry of `SamplingTables.faults` for a request whose logits have always been finite."""


@dataclass(frozen=True, slots=True)
class SamplingTables:
    """Every request's sampling state on the device. Each tensor is indexed by request index."""

    knobs: Tensor
    """Each request's scalar sampling parameters, in the columns that this module's constants name.

    A temperature of 0 is greedy. `PENALIZED` and `BIASED` say whether its `occurrences` and `biases` are in use.
    At positions before `MIN_LENGTH`, the first `STOPS` of its `stop_tokens` are held off.
    """
    seeds: Tensor
    occurrences: Tensor
    """The penalty counts. For each token: twice the times that it was generated, plus one if the prompt has it."""
    biases: Tensor
    stop_tokens: Tensor
    faults: Tensor
    """Each request's first position that could not be sampled: its logits held NaN or infinity, or were all `-inf`.

    This tensor is in host memory. The device writes to it only on a fault, so a step has nothing more to copy.
    """

    @classmethod
    def allocate(cls, rows: int, vocab_size: int, device: torch.device) -> "SamplingTables":
        return cls(
            knobs=torch.zeros((rows, KNOBS), device=device),
            seeds=torch.zeros(rows, dtype=torch.int64, device=device),
            occurrences=torch.empty((rows, vocab_size), dtype=torch.int32, device=device),
            biases=torch.empty((rows, vocab_size), device=device),
            stop_tokens=torch.zeros((rows, MAX_STOP_AND_END_TOKENS), dtype=torch.int32, device=device),
            faults=torch.full([rows], NO_FAULT, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda"),
        )
