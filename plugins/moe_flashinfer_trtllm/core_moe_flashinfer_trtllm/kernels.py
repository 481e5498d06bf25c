"""The MoE kernels on FlashInfer's `trtllm_*_moe` functions, which fuse routing with the experts.

All arguments are passed by keyword, because FlashInfer releases insert parameters in the middle of the list.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import flashinfer
import torch
from flashinfer import fused_moe
from torch import Tensor

from core.api import FP8_BLOCK, FP8_TENSOR_STATIC, NVFP4, UNQUANTIZED, BuildContext, ExpertWeights, MoEKernel, MoENeed
from core_moe_flashinfer_trtllm.activations import quantize_fp8
from core_moe_flashinfer_trtllm.layouts import shuffled, shuffled_in_blocks, up_first

Tensors = Mapping[str, Tensor]
Layer = Callable[[Tensor, Tensor], Tensor]
"""A prepared MoE layer: a function of the activations and router logits, with the layer's weights bound."""

# Look routing methods up by name, because releases have renumbered them.
_ROUTING_METHODS = {"softmax": "Default", "softmax_renormalized": "Renormalize", "sigmoid_biased": "DeepSeekV3"}


def make_kernel(need: MoENeed, context: BuildContext) -> MoEKernel[Layer]:
    kinds: Mapping[str, Callable[[MoENeed, BuildContext], _Experts]] = {
        UNQUANTIZED: BF16Experts,
        FP8_BLOCK: BlockFP8Experts,
        FP8_TENSOR_STATIC: StaticFP8Experts,
        NVFP4: NVFP4Experts,
    }
    return kinds[need.weight_format](need, context)


class _Experts(MoEKernel[Layer]):
    """The base of the kernels for each weight format. It supplies the routing arguments and the autotuning."""

    def __init__(self, need: MoENeed, context: BuildContext) -> None:
        super().__init__(need, context)
        # Only the DeepSeek router applies `routed_scaling_factor`.
        self._router_scales = need.routing == "sigmoid_biased"

    def prepare(self, weights: ExpertWeights) -> Layer:
        need, bias = self.need, weights.routing_bias
        return self._bind(
            weights.gate_up.tensors,
            weights.down.tensors,
            routing_method_type=fused_moe.RoutingMethodType[_ROUTING_METHODS[need.routing]].value,
            # The grouped router rounds the bias to bfloat16. Centring it saves precision, and changes no top-k.
            routing_bias=None if bias is None else bias - bias.median(),
            routed_scaling_factor=float(need.routed_scale) if self._router_scales else None,
            num_experts=need.experts,
            top_k=need.top_k,
            n_group=need.groups,
            topk_group=need.kept_groups,
            intermediate_size=need.intermediate,
            local_expert_offset=weights.first_expert,
            local_num_experts=need.local_experts,
            activation_type=fused_moe.ActivationType.Swiglu.value,
            tune_max_num_tokens=self.context.max_tokens,
            # With programmatic dependent launch, these kernels can hang while another stream is busy:
            # https://github.com/sgl-project/sglang/pull/34789, https://github.com/flashinfer-ai/flashinfer/issues/4172
            enable_pdl=False,
        )

    def run(self, weights: Layer, x: Tensor, router_logits: Tensor) -> Tensor:
        if not len(x):
            return torch.empty_like(x)
        out = weights(x.contiguous(), router_logits.contiguous())
        return out if self._router_scales or self.need.routed_scale == 1 else out.mul_(self.need.routed_scale)

    def warm_up(self, weights: Layer, token_counts: Sequence[int]) -> None:
        """Run FlashInfer's autotuner, without which every call takes a fallback tactic.

        The library keeps its choices for the life of the process. The first call tunes every bucket of token counts.
        """
        need, device = self.need, self.context.device
        with flashinfer.autotune():
            for tokens in sorted(token_counts, reverse=True):
                x = torch.randn(tokens, need.hidden, dtype=self.context.dtype, device=device)
                self.run(weights, x, torch.randn(tokens, need.experts, dtype=torch.float32, device=device))

    @abstractmethod
    def _bind(self, gate_up: Tensors, down: Tensors, **shared: Any) -> Layer:
        """Reorder one layer's weights, and bind them to the library call.

        The result must not refer to `gate_up` or `down`, or the weights would be held twice.
        """


class BF16Experts(_Experts):
    """The kernel for unquantized BF16 experts."""

    def _bind(self, gate_up: Tensors, down: Tensors, **shared: Any) -> Layer:
        call = partial(
            fused_moe.trtllm_bf16_moe,
            gemm1_weights=shuffled_in_blocks(gate_up["weight"], gated=True),
            gemm2_weights=shuffled_in_blocks(down["weight"], gated=False),
            use_shuffled_weight=True,
            weight_layout=fused_moe.WeightLayout.BlockMajorK.value,
            **shared,
        )
        return lambda x, logits: call(routing_logits=logits, hidden_states=x)


class BlockFP8Experts(_Experts):
    """The kernel for block-wise FP8 experts, with dynamic activation scales."""

    def _bind(self, gate_up: Tensors, down: Tensors, **shared: Any) -> Layer:
        call = partial(
            fused_moe.trtllm_fp8_block_scale_moe,
            gemm1_weights=up_first(gate_up["weight"]),
            gemm1_weights_scale=up_first(gate_up["weight_scale"]),
            gemm2_weights=down["weight"],
            gemm2_weights_scale=down["weight_scale"],
            use_shuffled_weight=False,
            weight_layout=fused_moe.WeightLayout.MajorK.value,
            **shared,
        )

        def layer(x: Tensor, logits: Tensor) -> Any:
            values, scales = quantize_fp8(x)
            return call(routing_logits=logits, hidden_states=values, hidden_states_scale=scales)

        return layer


class StaticFP8Experts(_Experts):
    """The kernel for per-tensor FP8 experts, with static activation scales."""

    def _bind(self, gate_up: Tensors, down: Tensors, **shared: Any) -> Layer:
        input_scale, gate_scales, up_scales, down_scales = _static_scales(gate_up, down, "weight_scale")
        call = partial(
            fused_moe.trtllm_fp8_per_tensor_scale_moe,
            gemm1_weights=shuffled(gate_up["weight"], gated=True),
            gemm2_weights=shuffled(down["weight"], gated=False),
            output1_scales_gate_scalar=gate_scales,
            output1_scales_scalar=up_scales,
            output2_scales_scalar=down_scales,
            use_routing_scales_on_input=False,
            **shared,
        )
        return lambda x, logits: call(routing_logits=logits, hidden_states=quantize_fp8(x, input_scale)[0])


class NVFP4Experts(_Experts):
    """The kernel for NVFP4 experts, with NVFP4 activations."""

    def _bind(self, gate_up: Tensors, down: Tensors, **shared: Any) -> Layer:
        input_scale, gate_scales, up_scales, down_scales = _static_scales(gate_up, down, "weight_scale_2")
        quantize = partial(flashinfer.fp4_quantize, global_scale=1 / input_scale, is_sf_swizzled_layout=False)
        call = partial(
            fused_moe.trtllm_fp4_block_scale_moe,
            gemm1_weights=shuffled(gate_up["weight"], gated=True),
            gemm1_weights_scale=_swizzled(shuffled(gate_up["weight_scale"], gated=True)),
            gemm2_weights=shuffled(down["weight"], gated=False),
            gemm2_weights_scale=_swizzled(shuffled(down["weight_scale"], gated=False)),
            output1_scale_gate_scalar=gate_scales,
            output1_scale_scalar=up_scales,
            output2_scale_scalar=down_scales,
            **dict.fromkeys(["gemm1_bias", "gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "gemm2_bias"]),
            **shared,
        )

        def layer(x: Tensor, logits: Tensor) -> Any:
            values, scales = quantize(input=x)
            (out,) = call(
                routing_logits=logits, hidden_states=values, hidden_states_scale=scales.view(torch.float8_e4m3fn)
            )
            return out

        return layer


def _static_scales(gate_up: Tensors, down: Tensors, suffix: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the input scale, and the per-expert factors for the outputs of the gate, up and down GEMMs.

    A token is quantized once for all its experts, so the largest input scale is used. The up factor also converts the
    activation to the down GEMM's input scale.
    """
    outer, inner = gate_up["input_scale"].amax().reshape(1), down["input_scale"].amax()
    gate, up = gate_up[suffix][:, 0, 0], gate_up[suffix][:, -1, 0]
    return outer, outer * gate, outer * up / inner, inner * down[suffix][:, 0, 0]


def _swizzled(block_scales: Tensor) -> Tensor:
    tiles: Tensor = flashinfer.block_scale_interleave(unswizzled_sf=block_scales.view(torch.uint8))
    return tiles.view(block_scales.dtype).view(block_scales.shape)
