"""Declares the backends for DeepSeek-V4's compressed attention, and their KV layout. This module imports no kernel."""

from typing import Any

from core.api import (
    ANY,
    CPU,
    E4M3,
    GPUS,
    GPUS_WITHOUT_FP8,
    AttentionBackend,
    AttentionNeed,
    Between,
    KVLayout,
    Library,
    Offer,
    hookimpl,
)
from core_attn_dsv4 import layout

CORE_API_VERSION = 2

SCORE_BYTES = 256 * 2**20
"""The most memory that one phase's index scores take, whatever the sequences' lengths."""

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


def _check_cache(need: AttentionNeed) -> list[str]:
    if need.kv_dtype == E4M3 and need.device in GPUS_WITHOUT_FP8:
        return [f"cannot write an {E4M3} cache on {need.device}"]
    return need.require_uniform_dtype()


def _triton_backend() -> AttentionBackend:
    common: dict[str, Any] = _SHARED | {"device": GPUS, "check": _check_cache, "graph": "device_lengths"}
    common |= {"head_dim": {32, 64, 128, 256, 512}, "rope_dim": ANY, "compress_ratio": ANY}
    indexer: dict[str, Any] = {
        "index_topk": Between(1, 2048),
        "index_heads": {16, 32, 64},
        "index_dim": {16, 32, 64, 128},
    }
    return AttentionBackend(
        name="dsv4",
        updatable=True,
        priority=50,
        offers=[Offer(**common), Offer(**common, **indexer, workspace_bytes=SCORE_BYTES)],
        factory=f"{__name__}.attention:TritonCompressed",
        requires=[Library("triton", ">=3.6")],
        has_run_on={"sm90"},
    )


def _torch_backend() -> AttentionBackend:
    shapes: dict[str, Any] = dict.fromkeys(["device", "head_dim", "rope_dim", "compress_ratio"], ANY)
    indexer: dict[str, Any] = dict.fromkeys(["index_topk", "index_heads", "index_dim"], ANY)
    return AttentionBackend(
        name="dsv4_torch",
        updatable=True,
        priority=0,
        offers=[Offer(**_SHARED, **shapes), Offer(**_SHARED, **shapes, **indexer)],
        factory=f"{__name__}.reference:TorchCompressed",
        has_run_on={CPU},
        auto_on_gpu=False,
    )


@hookimpl
def core_attention_backends() -> list[AttentionBackend | KVLayout]:
    return [
        _triton_backend(),
        _torch_backend(),
        KVLayout(
            name=layout.NAME,
            variants={"compressed"},
            bytes_per_token=layout.bytes_per_token,
            factory=f"{__name__}.factory:make_cache",
            has_buffers=True,
        ),
    ]
