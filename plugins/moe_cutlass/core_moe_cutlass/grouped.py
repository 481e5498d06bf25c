"""Block-FP8 experts from sgl_kernel's parts: sort the tokens by expert, run two grouped GEMMs, and sum."""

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
class _Product:
    """One of the two GEMMs, described expert by expert."""

    in_strides: Tensor
    out_strides: Tensor
    sizes: Tensor
    """(tokens, rows, columns) for the experts of all ranks, rewritten at every call."""


class GroupedExperts(MoEKernel[ExpertWeights]):
    def __init__(self, need: MoENeed, context: BuildContext) -> None:
        super().__init__(need, context)
        local, zeros = need.local_experts, partial(torch.zeros, device=context.device)

        def product(rows: int, columns: int) -> _Product:
            strides = zeros(local, dtype=torch.int64)
            return _Product(strides + columns, strides + rows, zeros(need.experts, 3, dtype=torch.int32))

        self._gate_up = product(2 * need.intermediate, need.hidden)
        self._down = product(need.hidden, need.intermediate)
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
        need, out = self.need, x.new_empty(x.shape)
        if not len(x):
            return out
        experts, shares = self.context.route(need, router_logits, weights.routing_bias)
        # The sort leaves an expert number that it does not know unplaced, so it is given those of all ranks.
        token_of_row, row_of_choice = experts.new_empty(experts.numel()), experts.new_empty(experts.numel())
        sgl_kernel.prepare_moe_input(
            topk_ids=experts,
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

        # No GEMM writes the rows of other ranks' experts, and the sum reads them.
        down = (x.new_empty if need.ep_size == 1 else x.new_zeros)((rows, need.hidden))
        values, scales = _quantize(sgl_kernel.silu_and_mul(gate_up))
        self._multiply(self._down, ours, weights.down, values, scales, down)
        sgl_kernel.apply_shuffle_mul_sum(down, out, row_of_choice, shares.to(x.dtype))
        return out

    def _multiply(
        self, product: _Product, experts: slice, weights: Weights, values: Tensor, scales: Tensor, out: Tensor
    ) -> None:
        sgl_kernel.fp8_blockwise_scaled_grouped_mm(
            output=out,
            a=values,
            scales_a=scales,
            # Views: the library takes its sizes from the transposed shape, and reads the memory as stored.
            b=weights.tensors["weight"].mT,
            scales_b=weights.tensors["weight_scale"].mT,
            stride_a=product.in_strides,
            stride_b=product.in_strides,
            stride_c=product.out_strides,
            problem_sizes=product.sizes[experts],
            expert_offsets=self._offsets[experts],
            **self._scratch,
        )


def _quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    values = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scales = x.new_empty((len(x), x.shape[1] // _GROUP), dtype=torch.float32)
    sgl_kernel.sgl_per_token_group_quant_8bit(x, values, scales, _GROUP, 1e-10, _E4M3.min, _E4M3.max)
    return values, scales
