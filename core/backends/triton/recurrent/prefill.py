"""The launcher of the Triton kernels for the prefill phase of a recurrent layer."""

import torch
from torch import Tensor

from core.api import SNAPSHOT_INTERVAL, BuildContext, RecurrentBatch, RecurrentInputs, RecurrentNeed, RecurrentState
from core.api.kernels.launch import Launch, ceil_div
from core.backends.triton.attention.tiling import block
from core.backends.triton.recurrent.chunk_kernels import convolve_chunks, solve_chunks
from core.backends.triton.recurrent.layer import Packed, TritonRecurrent, gate_arguments, snapshot_arguments, wide_rows
from core.backends.triton.recurrent.scan_kernel import scan

_DEEP_PIPELINES = {"sm90", "sm100", "sm103"}
"""Architectures whose shared memory holds three chunks' operands."""
_CONV_TILE = 2048


class Prefill(TritonRecurrent):
    """Runs the prefill phase in four launches: the convolution, each chunk's matrices, the scan, and the norm.

    Only the scan is sequential. It keeps the state in registers, and stores it only for snapshots and at the end.
    """

    def __init__(self, need: RecurrentNeed, context: BuildContext) -> None:
        super().__init__(need, context)
        key_block, is_float32 = self.shape.key_block, context.dtype == torch.float32
        # Wider operands need smaller tiles to fit in registers and shared memory.
        pressure = (2 if is_float32 else 1) * (2 if key_block > 128 else 1)
        self._chunk = chunk = SNAPSHOT_INTERVAL // pressure
        rows = min(block(need.value_dim), 64 // pressure)
        stages = 1 if is_float32 else 3 if need.device in _DEEP_PIPELINES else 2
        self._scan_programs = need.heads * ceil_div(need.value_dim, rows)
        shared = {"SHAPE": self.shape, "CHUNK": chunk, "num_warps": 4, "num_stages": 1}
        self._convolve = Launch(convolve_chunks, **shared, BLOCK_TOKENS=min(chunk, _CONV_TILE // key_block))
        self._solve = Launch(solve_chunks, **shared, LEVELS=chunk.bit_length() - 1)
        self._scan = Launch(scan, **shared, ROWS=rows, STAGES=stages)

    def run(
        self,
        weights: Packed,
        inputs: RecurrentInputs,
        state: RecurrentState,
        batch: RecurrentBatch[Tensor],
        out: Tensor,
    ) -> None:
        need, tokens, sequences = self.need, out.shape[0], batch.slots.shape[0]
        if not sequences:
            return
        chunks = (tokens - 1) // self._chunk + sequences
        mixed = out.new_empty((tokens, need.channels))
        matrices = out.new_empty((tokens, need.heads, 2 if self.shape.is_delta else 1, self._chunk))
        decays = out.new_empty((chunks, need.heads, 2, self._chunk), dtype=torch.float32)
        scratch, conv_input, snapshots = (
            (mixed, matrices, decays),
            wide_rows(inputs.conv_input),
            snapshot_arguments(batch),
        )
        origins = batch.slots if batch.sources is None else batch.sources, batch.prefix_lengths, batch.query_starts

        grid = chunks * ceil_div(need.channels, need.key_dim), 1, 1
        self._convolve(grid, *conv_input, weights.taps, state.conv, *origins, sequences, mixed)
        self._solve(
            (chunks * need.key_heads, 1, 1),
            *conv_input,
            *gate_arguments(inputs),
            *(weights.rates, state.conv),
            *(batch.slots, *origins, sequences, *snapshots),
            *scratch,
        )
        self._scan((self._scan_programs, sequences, 1), *scratch, state.ssm, batch.slots, *origins, *snapshots, out)
        self._normalize(weights, inputs.z, out)
