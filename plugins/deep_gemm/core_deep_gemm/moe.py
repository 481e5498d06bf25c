"""The MoE kernel on DeepGEMM. It compiles one kernel for each of its two GEMMs, whatever the size of the step."""

from collections.abc import Sequence

import torch
from torch import Tensor
from triton import next_power_of_2

from core.api import BuildContext, ExpertWeights, MoEKernel, MoENeed, QuantizedInput
from core.api.kernels.block_fp8 import BlockMatrix
from core.api.kernels.launch import Launch, aligned, ceil_div
from core.api.kernels.moe import Experts
from core_deep_gemm import kernels
from core_deep_gemm.grouped import Tiling, as_groups, multiply

_TILING = Tiling(tokens=128, expected_tokens=512, compiled_dims="nk")
_ACTIVATED_ROWS = 16
_SUM_BLOCK = 1024


class DeepGemmMoE(MoEKernel[Experts[BlockMatrix]]):
    """The kernel for block-wise FP8 experts, which it reads as they are stored. The host never learns the routing."""

    def __init__(self, need: MoENeed, context: BuildContext) -> None:
        super().__init__(need, context)
        groups = next_power_of_2(need.hidden // QuantizedInput.GROUP)
        self._count = Launch(kernels.count_pairs, BLOCK=4096, num_warps=16)
        self._gather = Launch(
            kernels.gather_quantized,
            HIDDEN=need.hidden,
            EXPERTS=need.local_experts,
            TOP_K=need.top_k,
            TILE=_TILING.tokens,
            BLOCK_GROUPS=groups,
            BLOCK_EXPERTS=next_power_of_2(need.local_experts),
            BLOCK_CHOICES=next_power_of_2(need.top_k),
            num_warps=min(max(groups // 4, 4), 16),
        )
        self._activate = Launch(
            kernels.activate_quantized,
            WIDTH=need.intermediate,
            EXPERTS=need.local_experts,
            ACTIVATION=need.activation,
            LIMIT=need.swiglu_limit,
            BLOCK_ROWS=_ACTIVATED_ROWS,
        )
        self._sum = Launch(kernels.sum_weighted, HIDDEN=need.hidden, TOP_K=need.top_k, BLOCK=_SUM_BLOCK)

    def prepare(self, weights: ExpertWeights) -> Experts[BlockMatrix]:
        return Experts(as_groups(weights.gate_up), as_groups(weights.down), weights.first_expert, weights.routing_bias)

    def run(self, weights: Experts[BlockMatrix], x: Tensor, router_logits: Tensor) -> Tensor:
        if not x.shape[0]:
            return x.new_empty(x.shape)
        return self.run_routed(weights, x, *self.context.route(self.need, router_logits, weights.routing_bias))

    def run_routed(
        self, weights: Experts[BlockMatrix], x: Tensor, expert_ids: Tensor, expert_weights: Tensor
    ) -> Tensor:
        out = x.new_empty(x.shape)
        if not (tokens := x.shape[0]):
            return out
        inputs, rows, ends = self._gathered(aligned(x), aligned(expert_ids), weights.first)
        inputs = self._activated(multiply(weights.gate_up, inputs, ends, _TILING), ends)
        outputs = multiply(weights.down, inputs, ends, _TILING)
        self._sum((tokens, ceil_div(self.need.hidden, _SUM_BLOCK), 1), outputs, rows, aligned(expert_weights), out)
        return out

    def warm_up(self, weights: Experts[BlockMatrix], token_counts: Sequence[int]) -> None:
        """Have the library compile both kernels, which one token does."""
        need, device = self.need, self.context.device
        ids = torch.arange(need.top_k, dtype=torch.int32, device=device)[None]
        self.run_routed(weights, ids.new_zeros((1, need.hidden), dtype=self.context.dtype), ids, ids.float())

    def _gathered(self, x: Tensor, expert_ids: Tensor, first: int) -> tuple[QuantizedInput, Tensor, Tensor]:
        """Return the first GEMM's input, each token-expert pair's row in it, and the end of each expert's rows."""
        pairs, experts, tile = expert_ids.numel(), self.need.local_experts, _TILING.tokens
        # At worst every pair is this rank's, and every expert that has one has just begun a tile.
        capacity = (pairs + min(pairs, experts) * (tile - 1)) // tile * tile
        inputs = QuantizedInput.empty(x, capacity, self.need.hidden, "fp8_column_major")
        places, rows, counts, ends = (expert_ids.new_empty(size) for size in (pairs, pairs, experts, experts))
        self._count((experts, 1, 1), expert_ids, places, counts, pairs, first)
        tensors = x, expert_ids, places, counts, rows, ends, inputs.values, inputs.scales
        self._gather((x.shape[0], 1, 1), *tensors, capacity, first)
        return inputs, rows, ends

    def _activated(self, gate_up: Tensor, ends: Tensor) -> QuantizedInput:
        capacity = gate_up.shape[0]
        inputs = QuantizedInput.empty(gate_up, capacity, self.need.intermediate, "fp8_column_major")
        programs = capacity // _ACTIVATED_ROWS * inputs.scales.shape[1]
        self._activate((programs, 1, 1), gate_up, ends, inputs.values, inputs.scales, capacity)
        return inputs
