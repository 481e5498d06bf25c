"""The block-wise FP8 MoE kernel on sgl_kernel's CUTLASS grouped GEMM."""

from dataclasses import dataclass
from functools import partial

import sgl_kernel
import torch
from torch import Tensor

from core.api import BuildContext, ExpertWeights, MoEKernel, MoENeed, Weights
from core_moe_cutlass import GEMM_WORKSPACE_BYTES

_GROUP = 128
_E4M3 = torch.finfo(torch.float8_e4m3fn)


@dataclass(frozen=True, slots=True)
class _GroupedGemm:
    """The per-expert strides and problem sizes of one of the two grouped GEMMs."""

    in_strides: Tensor
    out_strides: Tensor
    sizes: Tensor
    """The (M, N, K) of each expert, over all ranks. Every call rewrites it."""


class GroupedExperts(MoEKernel[ExpertWeights]):
    """Sorts the tokens by expert, runs two grouped GEMMs, and sums each token's top-k outputs."""

    def __init__(self, need: MoENeed, context: BuildContext) -> None:
        super().__init__(need, context)
        local, zeros = need.local_experts, partial(torch.zeros, device=context.device)

        def gemm(rows: int, columns: int) -> _GroupedGemm:
            strides = zeros(local, dtype=torch.int64)
            return _GroupedGemm(strides + columns, strides + rows, zeros(need.experts, 3, dtype=torch.int32))

        self._gate_up = gemm(2 * need.intermediate, need.hidden)
        self._down = gemm(need.hidden, need.intermediate)
        self._offsets = zeros(need.experts + 1, dtype=torch.int32)
        # The library fills these itself.
        pointers = ["a_ptrs", "b_ptrs", "out_ptrs", "a_scales_ptrs", "b_scales_ptrs"]
        self._scratch = {
            **{name: zeros(local, dtype=torch.int64) for name in pointers},
            **{name: zeros(local, 5, dtype=torch.int32) for name in ["layout_sfa", "layout_sfb"]},
            "workspace": zeros(GEMM_WORKSPACE_BYTES, dtype=torch.uint8),
        }

    def prepare(self, weights: ExpertWeights) -> ExpertWeights:
        return weights

    def run(self, weights: ExpertWeights, x: Tensor, router_logits: Tensor) -> Tensor:
        if not len(x):
            return x.new_empty(x.shape)
        return self.run_routed(weights, x, *self.context.route(self.need, router_logits, weights.routing_bias))

    def run_routed(self, weights: ExpertWeights, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        need, out = self.need, x.new_empty(x.shape)
        if not len(x):
            return out
        # The sort does not place expert ids that it does not know, so give it the experts of all ranks.
        token_of_row, row_of_choice = (expert_ids.new_empty(expert_ids.numel()) for _ in range(2))
        sgl_kernel.prepare_moe_input(
            topk_ids=expert_ids,
            expert_offsets=self._offsets,
            problem_sizes1=self._gate_up.sizes,
            problem_sizes2=self._down.sizes,
            input_permutation=token_of_row,
            output_permutation=row_of_choice,
            num_experts=need.experts,
            n=need.intermediate,
            k=need.hidden,
        )
        rows, ours = len(token_of_row), slice(weights.first_expert, weights.first_expert + need.local_experts)

        values, scales = _quantize(x.contiguous())
        values = sgl_kernel.shuffle_rows(values, token_of_row, (rows, need.hidden))
        scales = scales.index_select(0, token_of_row)  # `shuffle_rows` moves only multiples of 16 bytes.
        gate_up = x.new_empty((rows, 2 * need.intermediate))
        self._multiply(self._gate_up, ours, weights.gate_up, values, scales, gate_up)

        # With expert parallelism, start from zeros: the sum reads other ranks' rows, which no GEMM writes.
        down = (x.new_empty if need.ep_size == 1 else x.new_zeros)((rows, need.hidden))
        values, scales = _quantize(sgl_kernel.silu_and_mul(gate_up))
        self._multiply(self._down, ours, weights.down, values, scales, down)
        sgl_kernel.apply_shuffle_mul_sum(down, out, row_of_choice, expert_weights.to(x.dtype))
        return out

    def _multiply(
        self, gemm: _GroupedGemm, experts: slice, weights: Weights, values: Tensor, scales: Tensor, out: Tensor
    ) -> None:
        sgl_kernel.fp8_blockwise_scaled_grouped_mm(
            output=out,
            a=values,
            scales_a=scales,
            # Pass transposed views: the library takes sizes from the shape, but reads the memory as stored.
            b=weights.tensors["weight"].mT,
            scales_b=weights.tensors["weight_scale"].mT,
            stride_a=gemm.in_strides,
            stride_b=gemm.in_strides,
            stride_c=gemm.out_strides,
            problem_sizes=gemm.sizes[experts],
            expert_offsets=self._offsets[experts],
            **self._scratch,
        )


def _quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize activations to e4m3, with one scale per token and group of 128 features."""
    values = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scales = x.new_empty((len(x), x.shape[1] // _GROUP), dtype=torch.float32)
    sgl_kernel.sgl_per_token_group_quant_8bit(x, values, scales, _GROUP, 1e-10, _E4M3.min, _E4M3.max)
    return values, scales
