"""Declares the Triton LoRA backend: a shrink and an expand kernel over tiles of tokens that share an adapter."""

from core.api import ANY, GPUS, Between, Library, LoRABackend, Offer, hookimpl


@hookimpl
def core_lora_backends() -> list[LoRABackend]:
    offer = Offer(
        device=GPUS,
        dtype={"float32", "float16", "bfloat16"},
        rows=ANY,
        columns=ANY,
        parts=ANY,
        rank=ANY,
        slots=Between(1, 1024),
        graph="device_lengths",
    )
    return [
        LoRABackend(
            name="triton",
            aliases=["csgmv"],
            priority=50,
            has_run_on={"sm90"},
            offers=[offer],
            factory=f"{__name__}.layer:TritonLoRA",
            requires=[Library("triton", ">=3.6")],
        )
    ]
