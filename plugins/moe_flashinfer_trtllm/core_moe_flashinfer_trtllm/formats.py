"""For each weight format, the operands of FlashInfer's `trtllm_*_moe` functions, which both kernels share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import flashinfer
import torch
from flashinfer import fused_moe
from torch import Tensor

from core.api import FP8_BLOCK, FP8_TENSOR_STATIC, MXFP4, NVFP4, UNQUANTIZED, ExpertWeights, MoENeed
from core.api.kernels.quantize import quantize_fp8
from core_moe_flashinfer_trtllm import MX_HIDDEN_TILE, MX_INTERMEDIATE_TILE
from core_moe_flashinfer_trtllm.layouts import padded, shuffled, shuffled_in_blocks, up_first

Arguments = dict[str, Any]
_Tensors = Mapping[str, Tensor]

_E4M3 = torch.float8_e4m3fn
_OAI_ALPHA = 1.702
_MX_BLOCK = 32
# The FP4 functions have no defaults for these.
_FP4_UNUSED = dict.fromkeys(
    [
        *("gemm1_bias", "gemm2_bias", "gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit"),
        *("output1_scale_gate_scalar", "output1_scale_scalar", "output2_scale_scalar"),
    ]
)


@dataclass(frozen=True, slots=True)
class Operands:
    """One layer's experts as the library takes them. It must not refer to tensors that have been repacked."""

    prefix: str
    """The start of the names of the library's functions for this format."""
    weights: Arguments
    activations: Callable[[Tensor], Arguments]
    """Turns a step's activations into the library's arguments, quantizing them if the format calls for it."""
    intermediate: int
    """The intermediate size, with any padding."""


def prepare_operands(need: MoENeed, weights: ExpertWeights) -> Operands:
    """Reorder one layer's experts for the library."""
    by_format = {
        UNQUANTIZED: _bf16,
        FP8_BLOCK: _block_fp8,
        FP8_TENSOR_STATIC: _static_fp8,
        NVFP4: _nvfp4,
        MXFP4: _mxfp4,
    }
    return by_format[need.weight_format](need, weights)


def _bf16(need: MoENeed, weights: ExpertWeights) -> Operands:
    gate_up, down = weights.gate_up.tensors["weight"], weights.down.tensors["weight"]
    arguments = {
        "gemm1_weights": shuffled_in_blocks(gate_up, gated=True),
        "gemm2_weights": shuffled_in_blocks(down, gated=False),
        "use_shuffled_weight": True,
        "weight_layout": fused_moe.WeightLayout.BlockMajorK.value,
        **_swiglu(need, gate_up.device),
    }
    return Operands("trtllm_bf16", arguments, lambda x: {"hidden_states": x}, need.intermediate)


def _block_fp8(need: MoENeed, weights: ExpertWeights) -> Operands:
    gate_up, down = weights.gate_up.tensors, weights.down.tensors
    arguments = {
        "gemm1_weights": up_first(gate_up["weight"]),
        "gemm1_weights_scale": up_first(gate_up["weight_scale"]),
        "gemm2_weights": down["weight"],
        "gemm2_weights_scale": down["weight_scale"],
        "use_shuffled_weight": False,
        "weight_layout": fused_moe.WeightLayout.MajorK.value,
        **_swiglu(need, down["weight"].device),
    }

    def activations(x: Tensor) -> Arguments:
        values, scales = quantize_fp8(x)
        return {"hidden_states": values, "hidden_states_scale": scales}

    return Operands("trtllm_fp8_block_scale", arguments, activations, need.intermediate)


def _static_fp8(need: MoENeed, weights: ExpertWeights) -> Operands:
    gate_up, down = weights.gate_up.tensors, weights.down.tensors
    input_scale, gate_scales, up_scales, down_scales = _static_scales(gate_up, down, "weight_scale")
    arguments = {
        "gemm1_weights": shuffled(gate_up["weight"], gated=True),
        "gemm2_weights": shuffled(down["weight"], gated=False),
        "output1_scales_gate_scalar": gate_scales,
        "output1_scales_scalar": up_scales,
        "output2_scales_scalar": down_scales,
        "use_routing_scales_on_input": False,
    }

    def activations(x: Tensor) -> Arguments:
        return {"hidden_states": quantize_fp8(x, input_scale)[0]}

    return Operands("trtllm_fp8_per_tensor_scale", arguments, activations, need.intermediate)


def _nvfp4(need: MoENeed, weights: ExpertWeights) -> Operands:
    gate_up, down = weights.gate_up.tensors, weights.down.tensors
    if need.swiglu_limit or need.activation != "silu":
        gate_up = _with_one_global_scale(gate_up)
    input_scale, gate_scales, up_scales, down_scales = _static_scales(gate_up, down, "weight_scale_2")
    arguments = {
        **_FP4_UNUSED,
        **_fp4_matrices(gate_up, down),
        "output1_scale_gate_scalar": gate_scales,
        "output1_scale_scalar": up_scales,
        "output2_scale_scalar": down_scales,
        **_swiglu(need, gate_scales.device, gate_scales),
    }
    inverse_scale = 1 / input_scale

    def activations(x: Tensor) -> Arguments:
        values, scales = flashinfer.fp4_quantize(input=x, global_scale=inverse_scale, is_sf_swizzled_layout=False)
        return {"hidden_states": values, "hidden_states_scale": scales.view(_E4M3)}

    return Operands("trtllm_fp4_block_scale", arguments, activations, need.intermediate)


def _mxfp4(need: MoENeed, weights: ExpertWeights) -> Operands:
    """Pad both sizes with zeros to the kernels' tiles, as gpt-oss's 2,880 needs. Activations become MXFP8."""
    hidden = need.hidden + -need.hidden % MX_HIDDEN_TILE
    inner = need.intermediate + -need.intermediate % MX_INTERMEDIATE_TILE

    def pad(tensors: _Tensors, rows: int, columns: int, gated: bool) -> _Tensors:
        widths = {"weight": columns // 2, "weight_scale": columns // _MX_BLOCK}
        return {
            name: padded(tensors[name].view(torch.uint8), rows, width, gated=gated) for name, width in widths.items()
        }

    gate_up, down = pad(weights.gate_up.tensors, inner, hidden, True), pad(weights.down.tensors, hidden, inner, False)
    arguments = {**_FP4_UNUSED, **_fp4_matrices(gate_up, down), **_swiglu(need, down["weight"].device)}
    biases = ("gemm1_bias", weights.gate_up.bias, inner, True), ("gemm2_bias", weights.down.bias, hidden, False)
    for name, bias, rows, gated in biases:
        if bias is not None:
            arguments[name] = shuffled(padded(bias.float()[..., None], rows, 1, gated=gated), gated=gated).squeeze(2)

    def activations(x: Tensor) -> Arguments:
        values, scales = flashinfer.mxfp8_quantize(
            input=x, is_sf_swizzled_layout=False, alignment=hidden, enable_pdl=False
        )
        return {"hidden_states": values, "hidden_states_scale": scales.view(_E4M3).view(len(x), -1)}

    return Operands("trtllm_fp4_block_scale", arguments, activations, inner)


def _swiglu(need: MoENeed, device: torch.device, dequantization: Tensor | float = 1.0) -> Arguments:
    """Return the per-expert vectors that turn SwiGLU into the need's activation. Plain SwiGLU takes none.

    The kernel clamps, and adds beta, before it multiplies by the first GEMM's `dequantization` scale.
    """
    ones = torch.ones(need.local_experts, dtype=torch.float32, device=device)
    arguments = {"gemm1_clamp_limit": need.swiglu_limit * ones / dequantization} if need.swiglu_limit else {}
    if need.activation == "swiglu_oai":
        arguments |= {"gemm1_alpha": _OAI_ALPHA * ones, "gemm1_beta": ones / dequantization}
    return arguments


def _with_one_global_scale(gate_up: _Tensors) -> _Tensors:
    """Give each NVFP4 expert's gate and up the larger of their global scales, because one limit clamps both.

    If the two differ, the block scales of the other half are rounded to e4m3 again.
    """
    own = gate_up["weight_scale_2"]
    shared = own.amax(dim=1, keepdim=True).expand_as(own)
    if torch.equal(own, shared):
        return gate_up
    block_scales = gate_up["weight_scale"].float().mul_(own / shared).to(_E4M3)
    return {**gate_up, "weight_scale": block_scales, "weight_scale_2": shared}


def _static_scales(gate_up: _Tensors, down: _Tensors, suffix: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the input scale, and the per-expert factors for the outputs of the gate, up and down GEMMs.

    A token is quantized once for all its experts, so the largest input scale is used. The up factor also converts the
    activation to the down GEMM's input scale.
    """
    outer, inner = gate_up["input_scale"].amax().reshape(1), down["input_scale"].amax()
    gate, up = gate_up[suffix][:, 0, 0], gate_up[suffix][:, -1, 0]
    return outer, outer * gate, outer * up / inner, inner * down[suffix][:, 0, 0]


def _fp4_matrices(gate_up: _Tensors, down: _Tensors) -> Arguments:
    return {
        "gemm1_weights": shuffled(gate_up["weight"], gated=True),
        "gemm1_weights_scale": _swizzled(shuffled(gate_up["weight_scale"], gated=True)),
        "gemm2_weights": shuffled(down["weight"], gated=False),
        "gemm2_weights_scale": _swizzled(shuffled(down["weight_scale"], gated=False)),
    }


def _swizzled(block_scales: Tensor) -> Tensor:
    """Arrange block scales in tiles. The launcher wants them typed as e4m3, even if they are E8M0 bytes."""
    tiles: Tensor = flashinfer.block_scale_interleave(unswizzled_sf=block_scales.view(torch.uint8))
    return tiles.view(_E4M3).view(block_scales.shape)
