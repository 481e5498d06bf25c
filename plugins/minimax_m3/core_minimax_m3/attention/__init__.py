"""Declares the backends and the KV layout of block-sparse attention. This module imports no kernel."""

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
    dtype_bytes,
)

SCORES_BYTES = 128 * 2**20
"""The most memory that block scores take. A step whose scores would take more is run in several passes."""
_OTHER_SCRATCH_BYTES = 96 * 2**20
_MOST_BLOCKS = 64

_FLOATS = {"float32", "float16", "bfloat16"}
_HEAD_SIZES = {16, 32, 64, 128}


def _bytes_per_token(need: AttentionNeed) -> int:
    return 2 * need.kv_heads * need.head_dim * dtype_bytes(need.kv_dtype) + need.index_dim * dtype_bytes(need.dtype)


def _check_triton(need: AttentionNeed) -> list[str]:
    if need.kv_dtype == E4M3 and need.device in GPUS_WITHOUT_FP8:
        return [f"cannot read an {E4M3} cache on {need.device} (it needs sm89 or later)"]
    if (blocks := need.index_topk // need.index_block) > _MOST_BLOCKS:
        return [f"cannot pick {blocks} blocks (it takes up to {_MOST_BLOCKS})"]
    return need.require_uniform_dtype()


LAYOUT = KVLayout(
    name="indexed_paged",
    variants={"block_sparse"},
    bytes_per_token=_bytes_per_token,
    factory=f"{__name__}.cache:IndexedCache",
    offers=[Offer(rope="partial", rotary_dim=ANY, kv_scaled=ANY), Offer(kv_scaled=ANY)],
    has_buffers=True,
)
# Neither backend offers a tree: a node's block would follow from its depth, not from its place in the cache.
_SHARED: dict[str, Any] = {
    "variant": "block_sparse",
    "kv_layout": LAYOUT.name,
    "phase": {"prefill", "decode", "verify"},
    "dtype": _FLOATS,
    "kv_dtype": {*_FLOATS, E4M3},
    **dict.fromkeys(["kv_heads", "page_size", "index_topk", "kv_scaled"], ANY),
}
TRITON = AttentionBackend(
    name="msa",
    updatable=True,
    priority=50,
    offers=[
        Offer(
            **_SHARED,
            device=GPUS,
            group_size=Between(1, 64),
            head_dim=_HEAD_SIZES,
            index_dim=_HEAD_SIZES,
            index_block=Between(1, 128),
            check=_check_triton,
            graph="device_lengths",
        )
    ],
    factory=f"{__name__}.launcher:TritonBlockSparse",
    requires=[Library("triton", ">=3.6")],
    has_run_on={"sm90"},
    workspace_bytes=SCORES_BYTES + _OTHER_SCRATCH_BYTES,
)
TORCH = AttentionBackend(
    name="msa_torch",
    updatable=True,
    priority=0,
    offers=[Offer(**_SHARED, device=ANY, group_size=ANY, head_dim=ANY, index_dim=ANY, index_block=ANY)],
    factory=f"{__name__}.reference:TorchBlockSparse",
    auto_on_gpu=False,
    has_run_on={CPU},
)
