"""Declares the Triton attention backend: GQA and MLA, for prefill, decode and verify."""

from typing import Any

from core.api import (
    ANY,
    E4M3,
    GPUS,
    GPUS_WITHOUT_FP8,
    LATENT,
    PAGED,
    AttentionBackend,
    AttentionNeed,
    Between,
    Library,
    MultipleOf,
    Offer,
    hookimpl,
)

SCRATCH_BYTES = 512 * 2**20
"""The size of MLA prefill's scratch buffer, which holds one pass's expanded keys or absorbed queries."""

_FLOATS = {"float32", "float16", "bfloat16"}
_GQA: dict[str, Any] = {
    "kv_layout": PAGED,
    "kv_heads": ANY,
    "group_size": Between(1, 64),
    "head_dim": MultipleOf(8, up_to=512),
    "sinks": ANY,
    "kv_scaled": ANY,
}
_MLA: dict[str, Any] = {
    "variant": "mla",
    "kv_layout": LATENT,
    "kv_heads": 1,
    "group_size": ANY,
    "head_dim": MultipleOf(8, up_to=256),
    "latent_dim": MultipleOf(8, up_to=512),
    "rope_dim": MultipleOf(8, up_to=64),
    "value_dim": MultipleOf(8, up_to=256),
}


def _check_cache(need: AttentionNeed) -> list[str]:
    if need.kv_dtype == E4M3 and need.device in GPUS_WITHOUT_FP8:
        return [f"cannot read an {E4M3} cache on {need.device} (it needs sm89 or later)"]
    return need.require_uniform_dtype()


@hookimpl
def core_attention_backends() -> list[AttentionBackend]:
    shared: dict[str, Any] = {
        "device": GPUS,
        "dtype": _FLOATS,
        "kv_dtype": {*_FLOATS, E4M3},
        "page_size": ANY,
        "check": _check_cache,
    }
    verify: dict[str, Any] = {**shared, "phase": "verify", "graph": "device_lengths"}
    invariant: dict[str, Any] = {**_GQA, "window": ANY, "batch_invariant": True}
    return [
        AttentionBackend(
            name="triton",
            updatable=True,
            priority=50,
            measured_on={"sm90"},
            offers=[
                Offer(**shared, **_GQA, phase={"prefill", "decode"}, window=ANY, graph="device_lengths"),
                Offer(**shared, **_MLA, phase="decode", graph="device_lengths"),
                Offer(**shared, **_MLA, phase="prefill", workspace_bytes=SCRATCH_BYTES),
                Offer(**verify, **_GQA, window=ANY, mask={"chain", "block"}),
                # No sliding window with a tree: it would have to count a node's depth, not its index.
                Offer(**verify, **_GQA, mask="tree"),
                Offer(**verify, **_MLA, mask={"chain", "tree"}),
                Offer(**shared, **_GQA, phase="prefill", window=ANY, bidirectional=True),
                Offer(**shared, **invariant, phase={"prefill", "decode"}, graph="device_lengths"),
                Offer(**verify, **invariant),
            ],
            factory=f"{__name__}.factory:make_kernel",
            requires=[Library("triton", ">=3.6")],
            has_run_on={"sm90"},
        )
    ]
