"""The built-in KV layouts and weight formats.

This entry point also registers the model families, chat formats, GPU profiles and the `tcp` transfer backend.
"""

from core.backends.chat import core_chat_formats
from core.backends.gpu_profiles import core_gpu_profiles
from core.backends.storage.kv_layouts import core_attention_backends
from core.backends.storage.weight_formats import core_quant_methods
from core.backends.tcp import core_transfer_backends
from core.models import core_draft_families, core_model_families

__all__ = [
    "core_attention_backends",
    "core_chat_formats",
    "core_draft_families",
    "core_gpu_profiles",
    "core_model_families",
    "core_quant_methods",
    "core_transfer_backends",
]
