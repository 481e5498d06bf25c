"""Where the HTTP process and the ranks reach each other."""

from pathlib import Path

from msgspec import Struct


class Rendezvous(Struct, frozen=True, kw_only=True):
    """Where a replica's ranks find each other: in a file, or at a store that rank 0 keeps."""

    file: str | None = None
    host: str = ""
    port: int = 0
    listener: int | None = None
    """Rank 0's file descriptor of that port."""
    interface: str | None
    """The network interface for collectives."""


def probe_note(folder: str, pid: int) -> Path:
    """The file in which a rank keeps a `Failed` for the probe that it is running, in case the kernel kills it."""
    return Path(folder, f"probe{pid}")


def addresses(folder: str, replica: int) -> tuple[str, str]:
    """The sockets for a replica's commands, and for everyone's events."""
    return f"ipc://{folder}/commands{replica}", f"ipc://{folder}/events"
