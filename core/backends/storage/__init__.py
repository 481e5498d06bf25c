"""The built-in declarations of what checkpoints and caches hold: KV layouts, weight formats and model families."""

from core.backends.storage.kv_layouts import core_attention_backends
from core.backends.storage.weight_formats import core_quant_methods
from core.models import core_draft_families, core_model_families

__all__ = ["core_attention_backends", "core_draft_families", "core_model_families", "core_quant_methods"]
