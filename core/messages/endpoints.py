"""Where the HTTP process and the ranks reach each other."""

from pathlib import Path

from msgspec import Struct


class Rendezvous(Struct, frozen=True, kw_only=True):
    """Where a replica's ranks find each other: in a file, or at a TCP store that rank 0 hosts."""

    file: str | None = None
    host: str = ""
    port: int = 0
    listener: int | None = None
    """The file descriptor on which rank 0 listens to `port`."""
    interface: str | None
    """The network interface for collectives."""


def probe_note(folder: str, pid: int) -> Path:
    """Return the file in which a rank keeps a `Failed` for its current probe, in case the kernel kills the process."""
    return Path(folder, f"probe{pid}")


def addresses(folder: str, replica: int) -> tuple[str, str]:
    """Return the ZeroMQ addresses of one replica's command socket, and of the event socket that all replicas share."""
    return f"ipc://{folder}/commands{replica}", f"ipc://{folder}/events"
