"""Declares the `triton` backends for NVIDIA GPUs. They require nothing beyond torch's CUDA build."""

from core.backends.triton.attention import core_attention_backends
from core.backends.triton.gemm import core_moe_runners, core_quant_methods
from core.backends.triton.lora import core_lora_backends
from core.backends.triton.recurrent import core_recurrent_backends

__all__ = [
    "core_attention_backends",
    "core_lora_backends",
    "core_moe_runners",
    "core_quant_methods",
    "core_recurrent_backends",
]
