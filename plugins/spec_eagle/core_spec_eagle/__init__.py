"""Declares EAGLE, EAGLE3 and MTP (NEXTN) speculative decoding. This module imports no torch.

These algorithms use a draft model that reads the target's hidden states.
"""

from typing import Any

from core.api import ANY, CPU, Between, Offer, SpeculativeBackend, SpeculativeNeed, hookimpl

CORE_API_VERSION = 2


def _check_size(need: SpeculativeNeed) -> list[str]:
    """Decline a need for more draft tokens than the beam search generates candidates."""
    most = 1 + need.top_k + (need.steps - 1) * need.top_k**2
    return [f"makes at most {most} draft tokens with these steps and top k"] if need.draft_tokens > most else []


@hookimpl
def core_speculative_workers() -> list[SpeculativeBackend]:
    shared: dict[str, Any] = {
        "device": ANY,
        "dtype": ANY,
        "steps": Between(1, 16),
        "top_k": Between(1, 16),
        "draft_tokens": Between(2, 128),
        "overlap": ANY,
        "check": _check_size,
        "graph": "device_lengths",
    }
    offers = [
        Offer(algorithm={"EAGLE", "NEXTN"}, draft_kind={"mtp", "eagle"}, **shared),
        Offer(algorithm="EAGLE3", draft_kind="eagle3", **shared),
    ]
    factory = f"{__name__}.worker:EagleWorker"
    return [
        SpeculativeBackend(
            name="eagle", priority=50, offers=offers, factory=factory, has_run_on={CPU, "sm90"}, adaptive=True
        )
    ]
