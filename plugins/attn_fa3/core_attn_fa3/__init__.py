"""Declares the `fa3` attention backend. This module imports no kernel."""

from itertools import product
from typing import Any

from core.api import ANY, PAGED, AttentionBackend, Between, Library, MultipleOf, Offer, hookimpl

CORE_API_VERSION = 2


@hookimpl
def core_attention_backends() -> list[AttentionBackend]:
    shared: dict[str, Any] = {
        "device": "sm90",
        "kv_layout": PAGED,
        "page_size": ANY,
        "kv_heads": ANY,
        "group_size": Between(1, 64),
        "head_dim": MultipleOf(8, up_to=256),
        "window": ANY,
    }
    # An FP8 cache would need FP8 queries with calibrated scales. The library takes sinks in bfloat16 only.
    dtypes: list[dict[str, Any]] = [
        {"dtype": "bfloat16", "kv_dtype": "bfloat16", "sinks": ANY},
        {"dtype": "float16", "kv_dtype": "float16"},
    ]
    phases: list[dict[str, Any]] = [{"phase": "prefill"}, {"phase": {"decode", "verify"}, "graph": "device_lengths"}]
    return [
        AttentionBackend(
            name="fa3",
            updatable=True,
            priority=25,  # It runs only where it is pinned, or was timed faster.
            offers=[Offer(**shared, **dtype, **phase) for dtype, phase in product(dtypes, phases)],
            factory=f"{__name__}.kernel:FlashAttention3",
            # The library is linked against this torch, but does not declare that.
            requires=[Library("sglang-kernel", "==0.4.4"), Library("torch", "==2.11.*")],
            has_run_on={"sm90"},
        )
    ]
