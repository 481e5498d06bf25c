"""Plain torch: the reference that runs anywhere, and cuBLAS for unquantized linear layers on a GPU."""

from core.api import ANY, CPU, PAGED, AttentionBackend, AttentionNeed, Offer, QuantBackend, hookimpl

_FLOATS = {"float32", "float16", "bfloat16"}
_HAS_RUN_ON = {CPU, "sm90"}


@hookimpl
def core_quant_methods() -> list[QuantBackend]:
    offer = Offer(device=ANY, dtype=_FLOATS, weight_format=ANY, rows=ANY, columns=ANY, bias=ANY, graph="device_lengths")
    return [
        QuantBackend(
            name="torch", priority=0, offers=[offer], factory=f"{__name__}.linear:make_kernel", has_run_on=_HAS_RUN_ON
        )
    ]


@hookimpl
def core_attention_backends() -> list[AttentionBackend]:
    offer = Offer(
        device=ANY,
        dtype=_FLOATS,
        phase={"prefill", "decode"},
        kv_heads=ANY,
        group_size=ANY,
        head_dim=ANY,
        kv_dtype=_FLOATS,
        kv_layout=PAGED,
        page_size=ANY,
        window=ANY,
        check=AttentionNeed.require_uniform_dtype,
    )
    return [
        AttentionBackend(
            name="torch",
            priority=0,
            offers=[offer],
            factory=f"{__name__}.attention:TorchAttention",
            auto_on_gpu=False,
            has_run_on=_HAS_RUN_ON,
        )
    ]
