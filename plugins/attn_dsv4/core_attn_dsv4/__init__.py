"""Declares the backends for DeepSeek-V4's compressed attention, and their KV layout. This module imports no kernel."""

from typing import Any

from core.api import ANY, CPU, E4M3, AttentionBackend, KVLayout, Offer, hookimpl
from core_attn_dsv4 import layout

CORE_API_VERSION = 2

_FLOATS = {"float32", "float16", "bfloat16"}
_SHARED: dict[str, Any] = {
    "variant": "compressed",
    "phase": {"prefill", "decode", "verify"},
    "kv_layout": layout.NAME,
    "kv_heads": 1,
    "dtype": _FLOATS,
    "kv_dtype": {*_FLOATS, E4M3},
    **dict.fromkeys(["group_size", "page_size", "window"], ANY),
}


def _torch_backend() -> AttentionBackend:
    shapes: dict[str, Any] = dict.fromkeys(["device", "head_dim", "rope_dim", "compress_ratio"], ANY)
    indexer: dict[str, Any] = dict.fromkeys(["index_topk", "index_heads", "index_dim"], ANY)
    return AttentionBackend(
        name="dsv4_torch",
        priority=0,
        offers=[Offer(**_SHARED, **shapes), Offer(**_SHARED, **shapes, **indexer)],
        factory=f"{__name__}.reference:TorchCompressed",
        has_run_on={CPU},
        auto_on_gpu=False,
    )


@hookimpl
def core_attention_backends() -> list[AttentionBackend | KVLayout]:
    return [
        _torch_backend(),
        KVLayout(
            name=layout.NAME,
            variants={"compressed"},
            bytes_per_token=layout.bytes_per_token,
            factory=f"{__name__}.cache:make_cache",
        ),
    ]
