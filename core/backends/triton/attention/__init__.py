from core.api import ANY, GPUS, PAGED, AttentionBackend, AttentionNeed, Between, Library, MultipleOf, Offer, hookimpl

_FLOATS = {"float32", "float16", "bfloat16"}


@hookimpl
def core_attention_backends() -> list[AttentionBackend]:
    offer = Offer(
        device=GPUS,
        dtype=_FLOATS,
        phase={"prefill", "decode"},
        kv_heads=ANY,
        group_size=Between(1, 64),
        head_dim=MultipleOf(8, up_to=256),
        kv_dtype=_FLOATS,
        kv_layout=PAGED,
        page_size=ANY,
        window=ANY,
        check=AttentionNeed.require_uniform_dtype,
        graph="device_lengths",
    )
    return [
        AttentionBackend(
            name="triton",
            priority=50,
            offers=[offer],
            factory=f"{__name__}.gqa:make_kernel",
            requires=[Library("triton", ">=3.6")],
            has_run_on={"sm90"},
        )
    ]
