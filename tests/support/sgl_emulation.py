"""Torch stand-ins for sgl_kernel's FP8 functions, behind the library's real signatures.

They check the layouts that the kernels read. They prove nothing about the kernels themselves.
"""

import sys

import pytest
import torch
from torch.nn.functional import silu

from core.testing.kernels.building import ON_GPU
from tests.support.emulation import E4M3, from_fp8_blocks, operand, stand_in
from tests.support.signatures import sgl_kernel_module


def _quantize(call, group):
    groups = operand(call.input, call.input.dtype, *call.output_q.shape).float().unflatten(1, (-1, group))
    call.output_s[:] = groups.abs().amax(2).clamp_min(1e-10) / 448
    call.output_q[:] = (groups / call.output_s[..., None]).clamp(-448, 448).flatten(1).to(E4M3)


def sgl_per_token_group_quant_8bit(call):
    assert (call.fp8_min, call.fp8_max) == (-448, 448)
    _quantize(call, call.group_size)


def sgl_per_token_quant_fp8(call):
    _quantize(call, call.input.shape[1])


def _block_product(a, scales_a, b, scales_b):
    assert b.mT.is_contiguous() and scales_b.mT.is_contiguous()
    return (a.float() * scales_a.repeat_interleave(128, dim=1)) @ from_fp8_blocks(b.T, scales_b.T).float().T


def fp8_blockwise_scaled_mm(call):
    assert call.scales_a.T.is_contiguous()
    return _block_product(call.mat_a, call.scales_a, call.mat_b, call.scales_b).to(call.out_dtype)


def fp8_scaled_mm(call):
    assert call.mat_b.T.is_contiguous() and call.scales_b.numel() == call.mat_b.shape[1]
    product = call.mat_a.float() @ call.mat_b.float() * call.scales_a * call.scales_b.flatten()
    return (product if call.bias is None else product + call.bias).to(call.out_dtype)


def prepare_moe_input(call):
    experts = operand(call.topk_ids, torch.int32, *call.topk_ids.shape).flatten()
    counts, order = experts.bincount(minlength=call.num_experts), experts.argsort()
    call.expert_offsets[0], call.expert_offsets[1:] = 0, counts.cumsum(0)
    call.problem_sizes1[:] = torch.tensor([[count, 2 * call.n, call.k] for count in counts])
    call.problem_sizes2[:] = torch.tensor([[count, call.k, call.n] for count in counts])
    call.input_permutation[:], call.output_permutation[:] = order // call.topk_ids.shape[1], order.argsort()


def shuffle_rows(call):
    return call.input_tensor.view(torch.uint8)[call.dst2src_map].view(E4M3).view(call.output_tensor_shape)


def fp8_blockwise_scaled_grouped_mm(call):
    assert call.scales_a.is_contiguous()
    for expert, (start, (count, n, k)) in enumerate(zip(call.expert_offsets, call.problem_sizes, strict=True)):
        assert (call.stride_a[expert], call.stride_b[expert], call.stride_c[expert]) == (k, k, n)
        rows = slice(start, start + count)
        call.output[rows] = _block_product(call.a[rows], call.scales_a[rows], call.b[expert], call.scales_b[expert])


def silu_and_mul(call):
    gate, up = call.input.chunk(2, dim=1)
    return silu(gate) * up


def apply_shuffle_mul_sum(call):
    assert call.factors.dtype == call.output.dtype
    chosen = call.input[call.permutation].unflatten(0, call.factors.shape).float()
    call.output[:] = (chosen * call.factors[..., None]).sum(1)


_BY_MODULE = {
    "gemm": [
        sgl_per_token_group_quant_8bit,
        sgl_per_token_quant_fp8,
        fp8_blockwise_scaled_mm,
        fp8_scaled_mm,
        shuffle_rows,
    ],
    "moe": [prepare_moe_input, fp8_blockwise_scaled_grouped_mm, apply_shuffle_mul_sum],
    "elementwise": [silu_and_mul],
}


def emulate_sgl_kernel(monkeypatch, user):
    """Give the module named `user` an sgl_kernel of stand-ins, for just the functions that the release has.

    Returns that release's version.
    """
    if ON_GPU:
        pytest.skip("the stand-ins are for hosts without a GPU")
    for name, emulations in _BY_MODULE.items():
        module = sgl_kernel_module(monkeypatch, name)
        for each in (each for each in emulations if hasattr(module, each.__name__)):
            stand_in(monkeypatch, module, each)
            setattr(sys.modules["sgl_kernel"], each.__name__, getattr(module, each.__name__))
    monkeypatch.setattr(f"{user}.sgl_kernel", sys.modules["sgl_kernel"])
    return sgl_kernel_module(monkeypatch, "version").__version__
