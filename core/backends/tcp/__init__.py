"""The built-in transfer backend, `tcp`, which needs nothing installed."""

from core.api import CPU, TransferBackend, hookimpl


@hookimpl
def core_transfer_backends() -> list[TransferBackend]:
    return [TransferBackend(name="tcp", priority=0, factory=f"{__name__}.transport:TCPTransport", has_run_on={CPU})]
