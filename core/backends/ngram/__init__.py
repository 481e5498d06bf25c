"""Declares n-gram speculative decoding (prompt lookup), which needs no draft model.

It finds an earlier occurrence of a request's last few tokens, and proposes the tokens that followed it.
"""

from core.api import ANY, CPU, Between, Offer, SpeculativeBackend, SpeculativeNeed, hookimpl


def _check_size(need: SpeculativeNeed) -> list[str]:
    """Decline a need for more draft tokens than `top_k` branches of `steps` tokens can supply."""
    most = 1 + need.top_k * need.steps
    return [f"makes at most {most} draft tokens with these steps and top k"] if need.draft_tokens > most else []


@hookimpl
def core_speculative_workers() -> list[SpeculativeBackend]:
    offer = Offer(
        device=ANY,
        dtype=ANY,
        algorithm="NGRAM",
        draft_kind="none",
        steps=Between(1, 32),
        top_k=Between(1, 8),
        draft_tokens=Between(2, 64),
        overlap=ANY,
        check=_check_size,
        graph="device_lengths",
    )
    factory = f"{__name__}.worker:PromptLookup"
    return [
        SpeculativeBackend(
            name="ngram", priority=50, offers=[offer], factory=factory, has_run_on={CPU, "sm90"}, adaptive=True
        )
    ]
