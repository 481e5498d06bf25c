"""Triton kernels for NVIDIA GPUs. They need nothing that torch's CUDA build does not bring."""

from core.backends.triton.attention import core_attention_backends

__all__ = ["core_attention_backends"]
