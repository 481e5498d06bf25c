"""FlashInfer's paged attention. This module is the declaration; it imports no kernel."""

from core.api import ANY, GPUS, PAGED, AttentionBackend, AttentionNeed, Flag, Library, Offer, Tool, hookimpl

FLOAT_WORKSPACE_BYTES = 512 * 2**20
# Each wrapper keeps 8 MiB of its own, and decoding has one for each captured batch size.
_WRAPPER_BYTES = 24 * 8 * 2**20
_HALVES = {"bfloat16", "float16"}


def _offer(phase: str, priority: int | None) -> Offer:
    return Offer(
        device=GPUS,
        dtype=_HALVES,
        phase=phase,
        kv_heads=ANY,
        group_size=ANY,
        head_dim={64, 128, 256},
        kv_dtype=_HALVES,
        kv_layout=PAGED,
        page_size=ANY,
        window=ANY,
        check=AttentionNeed.require_uniform_dtype,
        graph="host_planned",
        priority=priority,
    )


@hookimpl
def core_attention_backends() -> list[AttentionBackend]:
    return [
        AttentionBackend(
            name="flashinfer",
            priority=60,
            # Its decode plans on the host at every step, which the built-in kernel does without.
            offers=[_offer("prefill", None), _offer("decode", 40)],
            factory="core_attn_flashinfer.paged:make_kernel",
            requires=[Library("flashinfer-python", ">=0.6.12,<0.6.13"), Tool("nvcc")],
            workspace_bytes=FLOAT_WORKSPACE_BYTES + _WRAPPER_BYTES,
            flags=[
                Flag(
                    name="flashinfer_prefill_kernel",
                    help="auto is FlashInfer's fa3 on sm90 and its fa2 elsewhere",
                    choices=("auto", "fa2"),
                    default="auto",
                )
            ],
            has_run_on={"sm90"},
        )
    ]
