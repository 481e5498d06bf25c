"""The launcher of the Triton kernels for the decode and verify phases of a recurrent layer."""

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from core.api import BuildContext, RecurrentBatch, RecurrentInputs, RecurrentNeed, RecurrentState
from core.api.kernels.launch import Launch, ceil_div
from core.backends.triton.attention.tiling import block
from core.backends.triton.recurrent import decode_kernels as kernels
from core.backends.triton.recurrent.layer import Packed, TritonRecurrent, gate_arguments, snapshot_arguments, wide_rows

_STATE_PER_WARP = 2048
"""How many values of the state a warp holds: 64 registers of each thread."""
_REGISTERS = 128
"""The most registers of a thread. An SM then fits two of the largest programs: one computes while the other loads."""


class Decode(TritonRecurrent):
    """Runs the decode or the verify phase, and reads each state once.

    `tile` is the most values of a state that one program holds. If that is a whole head of Gated DeltaNet, a layer
    takes one launch. Otherwise, as always for Mamba-2, whose norm spans several heads, the norm takes a second one.
    """

    def __init__(self, need: RecurrentNeed, context: BuildContext, tile: int = 128 * 128) -> None:
        super().__init__(need, context)
        rows = min(block(need.value_dim), tile // self.shape.key_block)
        self._programs = need.heads * ceil_div(need.value_dim, rows)
        self._fuses_norm = self.shape.is_delta and rows >= need.value_dim
        shared = {"SHAPE": self.shape, "ROWS": rows, "num_stages": 1, "maxnreg": _REGISTERS}
        shared["num_warps"] = ceil_div(rows * self.shape.key_block, _STATE_PER_WARP)
        self._step = Launch(kernels.step, **shared, VERIFY=need.phase == "verify", NORMALIZE=self._fuses_norm)
        dtypes = {"DTYPE": getattr(tl, need.dtype), "STATE_DTYPE": getattr(tl, need.state_dtype)}
        self._commit = Launch(kernels.commit, **shared, **dtypes)
        self._tables: dict[tuple[int, ...], Tensor] = {}

    def run(
        self,
        weights: Packed,
        inputs: RecurrentInputs,
        state: RecurrentState,
        batch: RecurrentBatch[Tensor],
        out: Tensor,
    ) -> None:
        if not (sequences := batch.slots.shape[0]):
            return
        self._step(
            (self._programs, sequences, 1),
            *wide_rows(inputs.conv_input),
            *wide_rows(inputs.z),
            *gate_arguments(inputs),
            *(weights.taps, weights.rates, weights.norm),
            *(state.conv, state.ssm, state.draft_gates),
            *(batch.slots, batch.prefix_lengths),
            out,
            out.shape[0] // sequences,
        )
        if not self._fuses_norm:
            self._normalize(weights, inputs.z, out)

    def commit(
        self, layers: Sequence[tuple[Packed, RecurrentState]], batch: RecurrentBatch[Tensor], accepted: Tensor
    ) -> None:
        if sequences := batch.slots.shape[0]:
            grid, table = (self._programs, sequences, len(layers)), self._address_table(layers)
            self._commit(grid, table, batch.slots, batch.prefix_lengths, accepted, *snapshot_arguments(batch))

    def _address_table(self, layers: Sequence[tuple[Packed, RecurrentState]]) -> Tensor:
        """Return the addresses of the layers' tensors, on the device.

        A table is uploaded by the first call, which precedes any graph capture. It is then kept for the graphs' sake,
        and cannot go stale, because its key is its contents.
        """
        tensors = ((weights.taps, state.conv, state.ssm, state.draft_gates) for weights, state in layers)
        addresses = tuple(each.data_ptr() for layer in tensors for each in layer)
        if addresses not in self._tables:
            self._tables[addresses] = torch.tensor(addresses, dtype=torch.int64, device=self.context.device)
        return self._tables[addresses]
