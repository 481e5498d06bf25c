from dataclasses import dataclass

import torch
from torch import Tensor

# The columns of `SamplingTables.knobs`.
TEMPERATURE, TOP_K, TOP_P, LOG_MIN_P, FREQUENCY, PRESENCE, REPETITION, PENALIZED, BIASED = range(9)
KNOBS = 9
NO_FAULT = 2**31 - 1


@dataclass(frozen=True, slots=True)
class SamplingTables:
    """Every request's sampling state, on the device, by row."""

    knobs: Tensor
    """A temperature of 0 is greedy. `PENALIZED` and `BIASED` say whether a row of the tables below is in use."""
    seeds: Tensor
    occurrences: Tensor
    """For each token: twice the times that it was generated, plus one if the prompt has it."""
    biases: Tensor
    faults: Tensor
    """The first position that had no token to draw: its logits held a NaN or an infinity, or all were `-inf`.

    This one is in host memory. The device writes there only on a fault, so a step has nothing more to copy.
    """

    @classmethod
    def allocate(cls, rows: int, vocab_size: int, device: torch.device) -> "SamplingTables":
        return cls(
            knobs=torch.zeros((rows, KNOBS), device=device),
            seeds=torch.zeros(rows, dtype=torch.int64, device=device),
            occurrences=torch.empty((rows, vocab_size), dtype=torch.int32, device=device),
            biases=torch.empty((rows, vocab_size), device=device),
            faults=torch.full([rows], NO_FAULT, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda"),
        )
