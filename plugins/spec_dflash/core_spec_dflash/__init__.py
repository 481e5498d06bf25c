"""Declares DFlash speculative decoding: its family of draft models, and its worker. This module imports no torch."""

from core.api import ANY, CPU, Between, Offer, SpeculativeBackend, hookimpl
from core.api.models import DraftFamily
from core_spec_dflash.description import FAMILY, KIND

CORE_API_VERSION = 2


@hookimpl
def core_draft_families() -> list[DraftFamily]:
    return [FAMILY]


@hookimpl
def core_speculative_workers() -> list[SpeculativeBackend]:
    offer = Offer(
        algorithm="DFLASH",
        draft_kind=KIND,
        device=ANY,
        dtype=ANY,
        steps=Between(1, 63),
        draft_tokens=Between(2, 64),
        overlap=ANY,
        graph="device_lengths",
    )
    factory = f"{__name__}.worker:DFlashWorker"
    return [
        SpeculativeBackend(
            name="dflash", priority=50, offers=[offer], factory=factory, has_run_on={CPU, "sm90"}, adaptive=True
        )
    ]
