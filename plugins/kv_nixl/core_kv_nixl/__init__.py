"""Declares the transfer backend `nixl`, which moves KV between workers through NVIDIA's NIXL and UCX."""

from core.api import CPU, Library, TransferBackend, hookimpl

CORE_API_VERSION = 2


@hookimpl
def core_transfer_backends() -> list[TransferBackend]:
    return [
        TransferBackend(
            name="nixl",
            priority=10,
            factory=f"{__name__}.transport:NixlTransport",
            requires=[Library("nixl", ">=1.5.1,<2")],
            has_run_on={CPU},
        )
    ]
