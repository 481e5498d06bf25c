"""The built-in KV cache layouts (`kv_layouts.py`) and weight formats (`weight_formats.py`)."""

from core.backends.storage.kv_layouts import core_attention_backends
from core.backends.storage.weight_formats import core_quant_methods

__all__ = ["core_attention_backends", "core_quant_methods"]
