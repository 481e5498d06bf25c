"""Declares the backends that are part of torch: reference kernels that run anywhere, cuBLAS, and cuBLASLt for FP8."""

from typing import Any, get_args

from core.api import (
    ANY,
    CPU,
    E4M3,
    FP8_BLOCK,
    LATENT,
    PAGED,
    AttentionBackend,
    DispatchBackend,
    Library,
    LoRABackend,
    MoEBackend,
    MultipleOf,
    Offer,
    QuantBackend,
    RecurrentBackend,
    Routing,
    hookimpl,
)

_FLOATS = {"float32", "float16", "bfloat16"}
_REFERENCE: dict[str, Any] = {"name": "torch", "priority": 0, "has_run_on": {CPU, "sm90"}, "updatable": True}
# Only on a CPU: these kernels take a few tokens at a time, so a GPU would wait for their launches.
_INVARIANT: dict[str, Any] = {"device": CPU, "batch_invariant": True}


@hookimpl
def core_quant_methods() -> list[QuantBackend]:
    shared: dict[str, Any] = {"dtype": _FLOATS, "weight_format": ANY, "rows": ANY, "columns": ANY, "bias": ANY}
    offers = [Offer(device=ANY, **shared, graph="device_lengths"), Offer(**_INVARIANT, **shared)]
    return [QuantBackend(**_REFERENCE, offers=offers, factory=f"{__name__}.linear:make_kernel"), _cublaslt()]


def _cublaslt() -> QuantBackend:
    offer = Offer(
        device="sm90",  # cuBLASLt has these block sizes on no other architecture.
        dtype={"bfloat16", "float16"},
        weight_format=FP8_BLOCK,
        rows=MultipleOf(128),
        columns=MultipleOf(128),
        bias=ANY,
        graph="device_lengths",
        activation_quant="fp8",
        packing="stored",
        takes="fp8_column_major",
    )
    return QuantBackend(
        name="cublaslt",
        updatable=True,
        priority=20,  # It runs only where it is pinned, or was timed faster.
        offers=[offer],
        factory=f"{__name__}.cublaslt:CublasLtLinear",
        # torch's CUDA 13 build brings this cuBLAS. That of its older builds has another name, and may lack the GEMM.
        requires=[Library("torch", ">=2.11"), Library("nvidia-cublas", ">=13"), Library("triton", ">=3.6")],
        has_run_on={"sm90"},
    )


@hookimpl
def core_moe_runners() -> list[MoEBackend]:
    sizes: dict[str, Any] = dict.fromkeys(
        ["hidden", "intermediate", "experts", "top_k", "groups", "kept_groups", "ep_size", "routed"], ANY
    )
    experts: dict[str, Any] = {
        "activation": {"silu", "relu2", "gelu_tanh", "swiglu_oai"},
        "swiglu_limit": ANY,
        "bias": ANY,
        "gated": ANY,
    }
    shared: dict[str, Any] = {"dtype": _FLOATS, "weight_format": ANY, "routing": get_args(Routing), **experts, **sizes}
    offers = [Offer(device=ANY, **shared), Offer(**_INVARIANT, **shared)]
    return [MoEBackend(**_REFERENCE, offers=offers, factory=f"{__name__}.moe:TorchMoE", auto_on_gpu=False)]


@hookimpl
def core_moe_dispatchers() -> list[DispatchBackend]:
    sizes: dict[str, Any] = dict.fromkeys(["hidden", "experts", "top_k", "ep_size", "nodes"], ANY)
    offer = Offer(device=ANY, dtype=_FLOATS, graph="device_lengths", **sizes)
    factory = f"{__name__}.dispatch:TorchDispatcher"
    return [DispatchBackend(name="torch", priority=0, has_run_on={CPU, "sm90"}, offers=[offer], factory=factory)]


@hookimpl
def core_attention_backends() -> list[AttentionBackend]:
    shared: dict[str, Any] = {
        "device": ANY,
        "dtype": _FLOATS,
        "group_size": ANY,
        "head_dim": ANY,
        "kv_dtype": {*_FLOATS, E4M3},
        "page_size": ANY,
    }
    gqa: dict[str, Any] = {**shared, "kv_layout": PAGED, "kv_heads": ANY, "sinks": ANY, "kv_scaled": ANY}
    mla: dict[str, Any] = {**shared, "variant": "mla", "kv_layout": LATENT, "kv_heads": 1}
    mla |= dict.fromkeys(["latent_dim", "rope_dim", "value_dim"], ANY)
    offers = [
        Offer(**gqa, phase={"prefill", "decode"}, window=ANY),
        Offer(**mla, phase={"prefill", "decode"}),
        Offer(**gqa, phase="verify", window=ANY, mask={"chain", "block"}),
        # No sliding window with a tree: it would have to count a node's depth, not its index.
        Offer(**gqa, phase="verify", mask="tree"),
        Offer(**mla, phase="verify", mask={"chain", "tree"}),
        Offer(**gqa, phase="prefill", window=ANY, bidirectional=True),
        Offer(**gqa | _INVARIANT, phase={"prefill", "decode"}, window=ANY),
        Offer(**mla | _INVARIANT, phase={"prefill", "decode"}),
        Offer(**gqa | _INVARIANT, phase="verify", window=ANY),
        Offer(**mla | _INVARIANT, phase="verify"),
    ]
    return [
        AttentionBackend(
            **_REFERENCE,
            aliases=["torch_native"],
            offers=offers,
            factory=f"{__name__}.attention:make_kernel",
            auto_on_gpu=False,
        )
    ]


@hookimpl
def core_recurrent_backends() -> list[RecurrentBackend]:
    sizes = ["key_heads", "group_size", "key_dim", "value_dim", "conv_width", "draft_tokens"]
    shared: dict[str, Any] = dict.fromkeys(["device", "phase", "conv_bias", "output_gate", *sizes], ANY)
    offers = [
        Offer(variant=variant, dtype=_FLOATS, state_dtype=_FLOATS, **traits)
        for traits in (shared, shared | _INVARIANT | {"phase": {"prefill", "decode"}})
        for variant in ("gated_delta", "mamba2")
    ]
    factory = f"{__name__}.recurrent:TorchRecurrent"
    return [
        RecurrentBackend(
            name="torch",
            priority=0,
            has_run_on={CPU},
            offers=offers,
            factory=factory,
            auto_on_gpu=False,
            updatable=True,
        )
    ]


@hookimpl
def core_lora_backends() -> list[LoRABackend]:
    offer = Offer(device=ANY, dtype=_FLOATS, rows=ANY, columns=ANY, parts=ANY, rank=ANY, slots=ANY)
    return [
        LoRABackend(
            name="torch",
            aliases=["torch_native"],
            priority=0,
            has_run_on={CPU},
            offers=[offer],
            factory=f"{__name__}.lora:TorchLoRA",
            auto_on_gpu=False,
        )
    ]
