"""What the launchers of all phases share: the packed weights, the form of the arguments, and the output norm."""

from dataclasses import dataclass

import torch
from torch import Tensor

from core.api import BuildContext, RecurrentBatch, RecurrentInputs, RecurrentKernel, RecurrentNeed, RecurrentWeights
from core.api.kernels.launch import Launch, aligned, ceil_div
from core.backends.triton.attention.tiling import block
from core.backends.triton.recurrent.gates import normalize
from core.backends.triton.recurrent.shape import VECTOR, Shape

_NORM_TILE = 2048


@dataclass(frozen=True, slots=True)
class Packed:
    """One layer's float32 weights, as the kernels read them."""

    taps: Tensor
    """The convolution's weight as `[conv_width, channels]`, with one more row if it has a bias."""
    rates: Tensor
    """Each head's decay rate, step bias and skip weight, `[3, heads]`."""
    norm: Tensor


class TritonRecurrent(RecurrentKernel[Packed]):
    """The base of the launchers. Each of their kernels has one specialization, whatever the batch and its strides."""

    def __init__(self, need: RecurrentNeed, context: BuildContext) -> None:
        super().__init__(need, context)
        self.shape = Shape.of(need)
        groups = need.heads if self.shape.is_delta else need.key_heads
        width = need.heads * need.value_dim // groups
        at_once = max(1, _NORM_TILE // block(width))
        self._norm_programs = ceil_div(groups, at_once)
        tile = {"WIDTH": width, "BLOCK_WIDTH": block(width), "BLOCK_GROUPS": at_once}
        self._norm = Launch(normalize, SHAPE=self.shape, **tile, num_warps=4 if at_once > 1 else 8)

    def prepare(self, weights: RecurrentWeights) -> Packed:
        bias = [] if weights.conv_bias is None else [weights.conv_bias[None]]
        skip = torch.zeros_like(weights.a_log) if weights.skip is None else weights.skip
        rates = torch.stack([weights.a_log.exp(), weights.dt_bias, skip])
        return Packed(aligned(torch.cat([weights.conv.T, *bias])), rates, aligned(weights.norm))

    def _normalize(self, weights: Packed, z: Tensor, out: Tensor) -> None:
        self._norm((out.shape[0], self._norm_programs, 1), out, *wide_rows(z), weights.norm)


def wide_rows(tensor: Tensor) -> tuple[Tensor, int]:
    """Return a matrix whose rows are 16-byte aligned, a copy if need be, and its stride in units of `VECTOR`."""
    if tensor.stride(0) % VECTOR or tensor.data_ptr() % 16:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    return tensor, tensor.stride(0) // VECTOR


def gate_arguments(inputs: RecurrentInputs) -> tuple[Tensor, int, Tensor, int]:
    """Return `dt` and `beta`, each with its stride. Mamba-2 ignores `beta`, so `dt` stands in for it."""
    beta = inputs.dt if inputs.beta is None else inputs.beta
    return inputs.dt, inputs.dt.stride(0), beta, beta.stride(0)


def snapshot_arguments(batch: RecurrentBatch[Tensor]) -> tuple[Tensor, Tensor, int]:
    """Return the snapshots' lengths and slots, and how many each sequence has. With none, neither tensor is read."""
    if batch.snapshot_lengths is None or batch.snapshot_slots is None:
        return batch.slots, batch.slots, 0
    return batch.snapshot_lengths, batch.snapshot_slots, batch.snapshot_lengths.shape[1]
