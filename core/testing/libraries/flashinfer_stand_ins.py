"""Stand-ins and checks for the parts of FlashInfer that several kinds of backend call."""

from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from core.testing.libraries.formulas import E4M3_MAX, swizzle, to_fp4
from core.testing.libraries.stand_ins import operand

if TYPE_CHECKING:
    from pytest import MonkeyPatch


def block_scale_interleave(call: SimpleNamespace) -> Tensor:
    """The stand-in for `flashinfer.block_scale_interleave`."""
    return swizzle(operand(call.unswizzled_sf, torch.uint8, *call.unswizzled_sf.shape))


def fp4_quantize(call: SimpleNamespace) -> tuple[Tensor, Tensor]:
    """The stand-in for `flashinfer.fp4_quantize`. It supports NVFP4 only."""
    assert (call.sf_vec_size, call.sf_use_ue8m0, call.is_sf_8x4_layout) == (16, False, False)
    assert call.input.dtype in (torch.bfloat16, torch.float16)
    x = operand(call.input, call.input.dtype, *call.input.shape)
    values, scales = to_fp4(x, operand(call.global_scale, torch.float32, 1))
    scales = scales.view(torch.uint8)
    return values, swizzle(scales).view(-1, -(-scales.shape[1] // 4) * 4) if call.is_sf_swizzled_layout else scales


def mxfp8_quantize(call: SimpleNamespace) -> tuple[Tensor, Tensor]:
    """The stand-in for `flashinfer.mxfp8_quantize`. It supports unswizzled scales only, which it returns flat."""
    assert not call.is_sf_swizzled_layout and call.input.shape[1] % 32 == call.alignment % 32 == 0
    x = operand(call.input, torch.bfloat16, *call.input.shape).float()
    blocks = pad(x, (0, -x.shape[1] % call.alignment)).unflatten(1, (-1, 32))
    exponents = (blocks.abs().amax(dim=2, keepdim=True) / E4M3_MAX).log2().ceil().clamp(min=-126)
    return (blocks / exponents.exp2()).flatten(1).to(torch.float8_e4m3fn), (exponents + 127).byte().flatten()


def interpreted_quantize_fp8(x: Tensor, static_scale: Tensor | None = None, pad_to: int = 1) -> tuple[Tensor, Tensor]:
    """`quantize_fp8` for Triton's interpreter, which gets both bfloat16 and e4m3 wrong: torch does the casts."""
    from core.api.kernels.quantize import quantize_fp8

    values, scales = quantize_fp8(x.float(), static_scale, torch.float32, pad_to)
    return values.to(torch.float8_e4m3fn), scales


def autotuned_token_counts(
    monkeypatch: "MonkeyPatch", autotuner: ModuleType, module: ModuleType, function: str, argument: str
) -> list[int]:
    """Return a list that records `len(argument)` for each call of `module.function` that FlashInfer would autotune.

    `autotuner` is the module `flashinfer.autotuner`. The function must be called with keywords only.
    """
    counts: list[int] = []
    real = getattr(module, function)

    def call(**arguments: Any) -> object:
        if autotuner.AutoTuner.get().is_tuning_mode:
            counts.append(len(arguments[argument]))
        return real(**arguments)

    monkeypatch.setattr(module, function, call)
    return counts


def check_trtllm_mla_shapes(
    mla: ModuleType, query: Tensor, kv_cache: Tensor, latent_dim: int, rope_dim: int, top_k: int, block_tables: Tensor
) -> None:
    """Run FlashInfer's own check of the operands of TensorRT-LLM's MLA decode. `mla` is `flashinfer.mla`."""
    # FlashInfer 0.7 renamed the check.
    check = getattr(mla._core, "_check_mla_functional_shape", None) or mla._core._check_trtllm_gen_mla_shape
    check(query, kv_cache, latent_dim, rope_dim, top_k, block_tables, kv_cache.shape[1])
