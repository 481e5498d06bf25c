"""Declares the Triton recurrent backend: Gated DeltaNet and Mamba-2, for prefill, decode and verify."""

from typing import Any

from core.api import ANY, GPUS, Between, Library, MultipleOf, Offer, RecurrentBackend, hookimpl

_FLOATS = {"float32", "float16", "bfloat16"}
_SHARED: dict[str, Any] = {
    "device": GPUS,
    "dtype": _FLOATS,
    "state_dtype": _FLOATS,
    "key_heads": ANY,
    "group_size": Between(1, 64),
    "key_dim": MultipleOf(8, up_to=256),
    "value_dim": MultipleOf(8, up_to=256),
    "conv_width": Between(2, 8),
    "conv_bias": ANY,
    "output_gate": {"silu", "sigmoid"},
    "draft_tokens": ANY,
}


@hookimpl
def core_recurrent_backends() -> list[RecurrentBackend]:
    phases: list[dict[str, Any]] = [{"phase": "prefill"}, {"phase": {"decode", "verify"}, "graph": "device_lengths"}]
    return [
        RecurrentBackend(
            name="triton",
            updatable=True,
            priority=50,
            offers=[Offer(variant=each, **phase, **_SHARED) for each in ("gated_delta", "mamba2") for phase in phases],
            factory=f"{__name__}.factory:make_kernel",
            requires=[Library("triton", ">=3.6")],
            has_run_on={"sm90"},
        )
    ]
