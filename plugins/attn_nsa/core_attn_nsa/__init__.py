"""Declares the `nsa` backend for DeepSeek Sparse Attention, and its KV layout. This module imports no kernel.

The `sparse_latent` layout is defined in `layout.py` (sizes), `pools.py` (tensors) and `cache.py` (writes).
"""

from collections.abc import Iterator
from typing import Any

from core.api import (
    ANY,
    CPU,
    E4M3,
    GPUS,
    AttentionBackend,
    AttentionNeed,
    Between,
    Flag,
    GraphSupport,
    KVLayout,
    Library,
    Offer,
    Phase,
    Tool,
    hookimpl,
)
from core_attn_nsa import layout

CORE_API_VERSION = 2

SCRATCH_BYTES = 512 * 2**20
"""The maximum scratch memory of one phase's kernel, regardless of sequence length."""
PREFILL_FLAG, DECODE_FLAG = "nsa_prefill_backend", "nsa_decode_backend"

_FLOATS = {"float32", "float16", "bfloat16"}
_TRITON = Library("triton", ">=3.6")  # The indexer runs in Triton even when a library runs the attention.
_SGL_KERNEL = Library("sglang-kernel", ">=0.4.4,<0.4.11")
_FLASHINFER = Library("flashinfer-python", ">=0.6.12,<0.7.9")
_CUBINS = Library("flashinfer-cubin", same_version_as="flashinfer-python", index_url="https://flashinfer.ai/whl")
_PLAIN_DIMS = (16, 32, 48, 64, 96, 128, 192)  # Masked attention reads them as one or two powers of two.
_ANY_SHAPE: dict[str, Any] = {
    "dtype": _FLOATS,
    "kv_dtype": {*_FLOATS, E4M3},
    **dict.fromkeys(["group_size", "head_dim", "latent_dim", "rope_dim", "value_dim", "page_size"], ANY),
    **dict.fromkeys(["index_topk", "index_heads", "index_dim", "index_rope", "shares_picks"], ANY),
}
_TRITON_SHAPE = _ANY_SHAPE | {
    "latent_dim": {32, 64, 128, 256, 512},
    "rope_dim": {16, 32, 64},
    "value_dim": {16, 32, 64, 128, 256},
    "index_topk": Between(1, 2048),
    "index_heads": {16, 32, 64},
    "index_dim": {32, 64, 128},
}
_PUBLISHED_SHAPE = _TRITON_SHAPE | {
    "dtype": "bfloat16",
    "kv_dtype": "bfloat16",
    "group_size": Between(1, 128),
    "head_dim": {192, 256},  # The libraries see only the latents, so DeepSeek's and GLM's heads are alike to them.
    "latent_dim": 512,
    "rope_dim": 64,
    "value_dim": {128, 256},
    "index_topk": 2048,
}


def _check_cache(need: AttentionNeed) -> list[str]:
    """Decline an FP8 cache whose latent cannot be divided into whole scale groups."""
    if need.kv_dtype == E4M3 and (need.latent_dim % layout.GROUP or need.rope_dim % 2):
        return [f"cannot pack a latent of {need.latent_dim} into {E4M3} (it takes multiples of {layout.GROUP})"]
    return []


def _check_tiles(need: AttentionNeed) -> list[str]:
    """Decline shapes and cache dtypes that the Triton kernels do not support."""
    if (plain := need.head_dim - need.rope_dim) not in _PLAIN_DIMS:
        return [f"cannot run heads with {plain} unrotated values (it takes {', '.join(map(str, _PLAIN_DIMS))})"]
    return _check_cache(need) + need.require_uniform_dtype()


_FLASHMLA = _PUBLISHED_SHAPE | {"device": {"sm90", "sm100"}, "requires": [_TRITON, _SGL_KERNEL]}
_KERNELS: dict[str, dict[str, Any]] = {
    "torch": _ANY_SHAPE | {"device": ANY, "check": _check_cache, "workspace_bytes": 0},
    "triton": _TRITON_SHAPE | {"device": GPUS, "check": _check_tiles, "requires": [_TRITON]},
    "flashmla_sparse": _FLASHMLA,
    "flashmla_kv": _FLASHMLA | {"kv_dtype": E4M3, "page_size": 64},
    "trtllm": _PUBLISHED_SHAPE
    | {
        "device": {"sm100", "sm103"},
        "group_size": {8, 16, 32, 64, 128},  # It must be divisible by the kernels' head tile size.
        "page_size": {32, 64},
        "requires": [_TRITON, _FLASHINFER, _CUBINS, Tool("nvcc")],
    },
}


def _offers(flag: str, phases: set[Phase], graph: GraphSupport) -> Iterator[Offer]:
    """Yield one offer for each kernel that `flag` can select, and one for `auto` on a CPU."""
    shared: dict[str, Any] = {
        "variant": "sparse_mla",
        "phase": phases,
        "kv_layout": layout.NAME,
        "kv_heads": 1,
        "mask": {"chain", "tree"},
    }
    for name, traits in _KERNELS.items():
        values = {name, "auto"} if name == "triton" else {name}
        yield Offer(**shared, **traits, when={flag: values}, graph="none" if name == "torch" else graph)
    on_cpu: dict[str, Any] = _KERNELS["torch"] | {"device": CPU}
    yield Offer(**shared, **on_cpu, when={flag: "auto"})


def _flag(name: str, phases: str) -> Flag:
    return Flag(
        name=name,
        aliases=[name.replace("nsa", "dsa")],
        help=f"the sparse attention kernel for {phases}; auto is triton on a GPU and torch on a CPU",
        choices=("auto", *_KERNELS),
        default="auto",
    )


@hookimpl
def core_attention_backends() -> list[AttentionBackend | KVLayout]:
    return [
        AttentionBackend(
            name="nsa",
            updatable=True,
            aliases=["dsa"],
            priority=50,
            offers=[
                *_offers(PREFILL_FLAG, {"prefill"}, "none"),
                *_offers(DECODE_FLAG, {"decode", "verify"}, "device_lengths"),
            ],
            factory=f"{__name__}.factory:make_kernel",
            workspace_bytes=SCRATCH_BYTES,
            flags=[_flag(PREFILL_FLAG, "prefill"), _flag(DECODE_FLAG, "decode and verify")],
            has_run_on={CPU, "sm90"},
        ),
        KVLayout(
            name=layout.NAME,
            variants={"sparse_mla"},
            bytes_per_token=layout.bytes_per_token,
            factory=f"{__name__}.cache:SparseCache",
            offers=[Offer(index_rope=ANY, shares_picks=ANY)],
            has_buffers=True,
        ),
    ]
