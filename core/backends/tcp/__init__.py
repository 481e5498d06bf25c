"""The built-in transfer backend, `tcp`, which needs nothing installed."""

from core.api import CPU, TransferBackend, hookimpl


@hookimpl
def core_transfer_backends() -> list[TransferBackend]:
    factory = f"{__name__}.transport:TCPTransport"
    return [TransferBackend(name="tcp", priority=0, factory=factory, has_run_on={CPU, "sm90"})]
