"""The MoE kernel on FlashInfer's `cutlass_fused_moe`, which infers the quantization mode from its arguments' dtypes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import flashinfer
import torch
from flashinfer import fused_moe
from torch import Tensor

from core.api import FP8_BLOCK, FP8_TENSOR_STATIC, NVFP4, UNQUANTIZED, ExpertWeights, MoEKernel

Tensors = Mapping[str, Tensor]

_E4M3 = torch.finfo(torch.float8_e4m3fn)


@dataclass(frozen=True, slots=True)
class Layer:
    """One MoE layer's weights, as `cutlass_fused_moe` takes them."""

    up_gate: Tensor
    down: Tensor
    scales: list[Tensor]
    """The library's `quant_scales`, whose meaning differs by format."""
    rank: int
    routing_bias: Tensor | None


class FusedExperts(MoEKernel[Layer]):
    """Routes with core's top-k, and runs everything after routing in one FlashInfer call."""

    def prepare(self, weights: ExpertWeights) -> Layer:
        gate_up, down = weights.gate_up.tensors, weights.down.tensors
        dtype = torch.int64 if self.need.weight_format == NVFP4 else down["weight"].dtype
        return Layer(
            up_gate=_up_first(gate_up["weight"]).view(dtype),
            down=down["weight"].view(dtype),
            scales=_SCALES[self.need.weight_format](gate_up, down),
            rank=weights.first_expert // self.need.local_experts,
            routing_bias=weights.routing_bias,
        )

    def run(self, weights: Layer, x: Tensor, router_logits: Tensor) -> Tensor:
        if not len(x):
            return x.new_empty(x.shape)
        return self.run_routed(weights, x, *self.context.route(self.need, router_logits, weights.routing_bias))

    def run_routed(self, weights: Layer, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        need, out = self.need, x.new_empty(x.shape)
        if not len(x):
            return out
        if need.weight_format == FP8_TENSOR_STATIC:
            # Only in this mode must the caller quantize the input. Giving the scale an axis makes the division float32.
            x = (x / weights.scales[-1][None]).clamp_(_E4M3.min, _E4M3.max).to(torch.float8_e4m3fn)
        fused_moe.cutlass_fused_moe(
            input=x.contiguous(),
            token_selected_experts=expert_ids,
            token_final_scales=expert_weights,
            fc1_expert_weights=weights.up_gate,
            fc2_expert_weights=weights.down,
            quant_scales=weights.scales,
            use_deepseek_fp8_block_scale=need.weight_format == FP8_BLOCK,
            activation_type=fused_moe.ActivationType.Swiglu,
            ep_size=need.ep_size,
            ep_rank=weights.rank,
            output=out,
            output_dtype=out.dtype,
            tune_max_num_tokens=self.context.max_tokens,
        )
        return out

    def warm_up(self, weights: Layer, token_counts: Sequence[int]) -> None:
        """Run FlashInfer's autotuner, without which every call takes a fallback tactic.

        The library keeps its choices for the life of the process. The first call tunes every bucket of token counts.
        """
        need, device = self.need, self.context.device
        with flashinfer.autotune():
            for tokens in sorted(token_counts, reverse=True):
                x = torch.randn(tokens, need.hidden, dtype=self.context.dtype, device=device)
                self.run(weights, x, torch.randn(tokens, need.experts, dtype=torch.float32, device=device))


def _block_fp8_scales(gate_up: Tensors, down: Tensors) -> list[Tensor]:
    # Clamp the scales: the kernel produces NaN from the even smaller scales of a dead expert.
    return [scales.clamp_min(1e-10) for scales in (_up_first(gate_up["weight_scale"]), down["weight_scale"])]


def _static_fp8_scales(gate_up: Tensors, down: Tensors) -> list[Tensor]:
    input_scale, gemm1_scale, activation, gemm2_scale = _static_scales(gate_up, down, "weight_scale")
    return [gemm1_scale, activation, gemm2_scale, input_scale]


def _nvfp4_scales(gate_up: Tensors, down: Tensors) -> list[Tensor]:
    input_scale, gemm1_scale, activation, gemm2_scale = _static_scales(gate_up, down, "weight_scale_2")
    first_blocks, second_blocks = _swizzled(_up_first(gate_up["weight_scale"])), _swizzled(down["weight_scale"])
    return [1 / input_scale, first_blocks, gemm1_scale, activation, second_blocks, gemm2_scale]


_SCALES: Mapping[str, Callable[[Tensors, Tensors], list[Tensor]]] = {
    UNQUANTIZED: lambda gate_up, down: [],
    FP8_BLOCK: _block_fp8_scales,
    FP8_TENSOR_STATIC: _static_fp8_scales,
    NVFP4: _nvfp4_scales,
}


def _static_scales(gate_up: Tensors, down: Tensors, suffix: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the input scale, and the per-expert factors for the first GEMM, the activation and the second GEMM.

    The kernel takes one factor for gate and up together, and is given the gate's. The activation is linear in the up
    half, so the activation's factor makes up the difference, and no weight has to be requantized.
    """
    outer, inner = gate_up["input_scale"].amax(), down["input_scale"].amax()
    gate, up = gate_up[suffix][:, 0, 0], gate_up[suffix][:, -1, 0]
    gate = gate.clamp_min(1e-20)  # A gate of zeros may have a scale of zero.
    return outer, outer * gate, up / gate / inner, inner * down[suffix][:, 0, 0]


def _up_first(gate_up: Tensor) -> Tensor:
    """Swap the gate and up halves of the output features, because the library expects up first."""
    return gate_up.view(torch.uint8).roll(gate_up.shape[1] // 2, dims=1).view(gate_up.dtype)


def _swizzled(block_scales: Tensor) -> Tensor:
    tiles: Tensor = flashinfer.block_scale_interleave(unswizzled_sf=block_scales.view(torch.uint8))
    return tiles.view(block_scales.shape).view(torch.int32)
