"""Declares the `flashinfer`, `trtllm_mla` and `trtllm_mha` attention backends. This module imports no kernel."""

from itertools import product
from typing import Any

from core.api import (
    ANY,
    E4M3,
    GPUS,
    LATENT,
    PAGED,
    AttentionBackend,
    AttentionNeed,
    Between,
    Flag,
    KnownDefect,
    Library,
    Offer,
    Tool,
    hookimpl,
)

CORE_API_VERSION = 1

FLOAT_WORKSPACE_BYTES = 512 * 2**20
# The MLA kernels need a smaller workspace, and prefill uses the rest for expanded keys or absorbed queries.
MLA_WORKSPACE_BYTES = 128 * 2**20
SCRATCH_BYTES = FLOAT_WORKSPACE_BYTES - MLA_WORKSPACE_BYTES
MHA_WORKSPACE_BYTES = 128 * 2**20
# Each FlashInfer wrapper keeps 8 MiB of its own, and decode has one wrapper per captured batch size.
_WRAPPER_BYTES = 24 * 8 * 2**20
_HALVES = {"bfloat16", "float16"}
_REQUIRES: list[Library | Tool] = [Library("flashinfer-python", ">=0.6.12,<0.7.9"), Tool("nvcc")]
_CUBINS = Library("flashinfer-cubin", same_version_as="flashinfer-python", index_url="https://flashinfer.ai/whl")
_UNBUILT = ["MissingJITCacheError"]
_DEEPSEEK: dict[str, Any] = {
    "variant": "mla",
    "kv_layout": LATENT,
    "kv_heads": 1,
    "head_dim": 192,
    "latent_dim": 512,
    "rope_dim": 64,
    "value_dim": 128,
}

# A chain of draft tokens is verified as a short prefill. That needs exact lengths on the host, so the speculative step
# cannot use a CUDA graph.
_VERIFY: dict[str, Any] = {"phase": "verify", "priority": 30}
_UNTRIED: dict[str, Any] = {"priority": 30, "has_run_on": set()}
_TRTLLM_PHASES: list[dict[str, Any]] = [
    {"phase": "prefill"},
    {"phase": {"decode", "verify"}, "graph": "device_lengths"},
]


def _flashinfer() -> AttentionBackend:
    shared: dict[str, Any] = {
        "device": GPUS,
        "dtype": _HALVES,
        "group_size": ANY,
        "page_size": ANY,
        "check": AttentionNeed.require_uniform_dtype,
    }
    gqa: dict[str, Any] = {**shared, "kv_layout": PAGED, "kv_heads": ANY, "head_dim": {64, 128, 256}, "window": ANY}
    gqa |= {"kv_scaled": ANY}
    mla: dict[str, Any] = {**shared, **_DEEPSEEK, "kv_dtype": _HALVES}
    return AttentionBackend(
        name="flashinfer",
        updatable=True,
        priority=60,
        offers=[
            Offer(**gqa, phase="prefill", kv_dtype={*_HALVES, E4M3}),
            Offer(**mla, phase="prefill"),
            # FlashInfer's decode plans on the host at every step, which the built-in kernels avoid. It ranks no higher
            # on Blackwell: it is the same fa2 kernel there, and a draft model would lose its CUDA graphs.
            Offer(**gqa, phase="decode", kv_dtype={*_HALVES, E4M3}, graph="host_planned", priority=40),
            Offer(**mla, phase="decode", graph="host_planned", priority=40),
            Offer(**gqa, **_VERIFY, kv_dtype={*_HALVES, E4M3}),
            Offer(**mla, **_VERIFY),
            # Sinks cost several more launches here, so the built-in kernels rank higher.
            Offer(**gqa, phase={"prefill", "verify"}, kv_dtype={*_HALVES, E4M3}, sinks=True, **_UNTRIED),
            Offer(**gqa, phase="decode", kv_dtype={*_HALVES, E4M3}, sinks=True, graph="host_planned", **_UNTRIED),
        ],
        factory="core_attn_flashinfer.factory:make_kernel",
        requires=_REQUIRES,
        unbuilt_errors=_UNBUILT,
        workspace_bytes=FLOAT_WORKSPACE_BYTES + _WRAPPER_BYTES,
        flags=[
            Flag(
                name="flashinfer_prefill_kernel",
                help="auto is fa3 on sm90, unless the cache is e4m3 or heads are 256 wide, and otherwise fa2",
                choices=("auto", "fa2"),
                default="auto",
            )
        ],
        has_run_on={"sm90"},
        measured_on={"sm90"},
    )


def _trtllm_mla() -> AttentionBackend:
    shared: dict[str, Any] = {
        **_DEEPSEEK,
        "device": {"sm100", "sm103"},
        "dtype": "bfloat16",
        "group_size": {8, 16, 32, 64, 128},  # It must be divisible by the kernels' head tile size.
        "page_size": {32, 64},
    }
    # The absorbed kernel takes its queries in the cache's dtype.
    caches: list[dict[str, Any]] = [{"kv_dtype": "bfloat16"}, {"kv_dtype": E4M3, "activation_quant": "fp8"}]
    return AttentionBackend(
        name="trtllm_mla",
        updatable=True,
        priority=100,
        offers=[Offer(**shared, **cache, **phase) for cache in caches for phase in _TRTLLM_PHASES],
        factory="core_attn_flashinfer.trtllm_mla:make_kernel",
        requires=[*_REQUIRES, _CUBINS],
        unbuilt_errors=_UNBUILT,
        workspace_bytes=MLA_WORKSPACE_BYTES + SCRATCH_BYTES,
    )


def _check_trtllm_mha(need: AttentionNeed) -> list[str]:
    """Decline the combinations of traits for which FlashInfer has no cubin."""
    wide = need.head_dim == 512
    missing = {
        "pages of 128 with one query head per KV head": need.page_size == 128 and need.group_size == 1,
        "heads of 512 with pages of 128": wide and need.page_size == 128,
        "heads of 512 with a sliding window in prefill": wide and need.window > 0 and need.phase == "prefill",
    }
    return [*need.require_uniform_dtype(), *(f"has no kernel for {what}" for what, holds in missing.items() if holds)]


def _wide_head_defect(**traits: object) -> KnownDefect:
    """Return the defect of the decode kernels whose tiles hold more than 32 (query, head) pairs, at heads of 512.

    Early releases cannot find these kernels, and later ones find them but misplace their results. With the fix,
    `seqOffsetQ` in `fmhaReduction.cu` counts in `mMaxSeqLenQ`.
    """
    return KnownDefect(
        library=Library("flashinfer-python", "<0.6.18"),
        fixed_in="0.6.18",
        link="https://github.com/flashinfer-ai/flashinfer/pull/4382",
        summary="with heads of 512, decoding fails or is wrong if a KV head has more than 32 queries in a step",
        traits={"head_dim": 512, **traits},
    )


def _trtllm_mha() -> AttentionBackend:
    shared: dict[str, Any] = {
        "device": {"sm100", "sm103"},
        "dtype": _HALVES,
        "kv_layout": PAGED,
        "kv_heads": ANY,
        "group_size": Between(1, 128),  # A group must fit in the decode kernels' largest tile.
        "head_dim": {64, 128, 256, 512},
        "window": ANY,
        "sinks": ANY,
        "kv_scaled": ANY,
        "check": _check_trtllm_mha,
    }
    # Queries take the cache's dtype. Prefill has no kernel for 16-bit queries on an e4m3 cache, and decode's is wrong
    # when it verifies with a window: https://github.com/flashinfer-ai/flashinfer/issues/3864
    caches: list[dict[str, Any]] = [{"kv_dtype": _HALVES}, {"kv_dtype": E4M3, "activation_quant": "fp8"}]
    # Every layer gathers its rows of the page table, so the plan prefers the largest page that every shape can have.
    # Above 128, prefill skips keys: https://github.com/flashinfer-ai/flashinfer/issues/4347
    pages: list[dict[str, Any]] = [{"page_size": 64}, {"page_size": {16, 32, 128}, "priority": 99}]
    return AttentionBackend(
        name="trtllm_mha",
        updatable=True,
        priority=100,
        offers=[
            Offer(**shared, **cache, **page, **phase) for cache, page, phase in product(caches, pages, _TRTLLM_PHASES)
        ],
        factory="core_attn_flashinfer.trtllm_mha:make_kernel",
        requires=[*_REQUIRES, _CUBINS],
        defects=[_wide_head_defect(phase="verify"), _wide_head_defect(phase="decode", group_size=Between(33, 128))],
        unbuilt_errors=_UNBUILT,
        workspace_bytes=MHA_WORKSPACE_BYTES,
        auto_on_gpu=False,  # Plans that were saved on Blackwell before this backend existed must stay valid.
    )


@hookimpl
def core_attention_backends() -> list[AttentionBackend]:
    return [_flashinfer(), _trtllm_mla(), _trtllm_mha()]
