"""The interface of KV transfer between a prefill worker and a decode worker.

Core decides which bytes move. It gathers pages into a staging buffer on the prefill rank, and scatters them from one on
the decode rank, so a transport knows nothing of KV layouts, cache groups or TP sizes. It only copies one staging buffer
to another.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import TYPE_CHECKING

from core.api.requirements import Library, Tool

if TYPE_CHECKING:
    from socket import socket

    from torch import Tensor


@dataclass(frozen=True, slots=True, kw_only=True)
class TransferBackend:
    """The declaration of a way to move KV between workers."""

    name: str
    """The value of `--disaggregation-transfer-backend`. Both workers of a pair must use the same backend."""
    priority: int
    """The backend's rank. `auto` picks the highest priority whose requirements the host meets. `tcp` has 0."""
    factory: str
    """The `module:attribute` path of the callable that makes a `Transport` from a staging buffer."""
    requires: Sequence[Library | Tool] = ()
    """The libraries and programs that must be installed for the backend to run."""
    has_run_on: Set[str] = frozenset()
    """The devices on which the backend has been run, such as `cpu` or `sm90`. On others the plan has a note."""


class Transport(ABC):
    """Copies the start of a prefill rank's staging buffer to a decode rank's.

    A rank has a few staging buffers, each with its own transport, which one thread uses at a time. For each copy, core
    opens a TCP connection between the two ranks, and calls `send` on one end and `receive` on the other. A transport
    may send the bytes themselves over it, or only addresses.

    Both methods must raise `OSError` if the connection closes, or if there is no progress within its timeout. After any
    exception, core closes the transport and makes a new one.
    """

    def __init__(self, buffer: Tensor) -> None:
        self.buffer = buffer
        """The staging buffer: a contiguous uint8 vector on the rank's device."""

    @abstractmethod
    def send(self, connection: socket, size: int) -> None:
        """Deliver the buffer's first `size` bytes, which are already written. Afterwards core overwrites them."""

    @abstractmethod
    def receive(self, connection: socket, size: int) -> None:
        """Fill the buffer's first `size` bytes. Return only if they are all there, and are the ones that were sent."""

    def close(self) -> None:  # noqa: B027
        """Release what the transport holds. Once this returns, nothing of its own may read or write the buffer."""


def receive_into(connection: socket, target: memoryview) -> None:
    """Fill `target` from a socket. Raises `OSError` if the socket closes or times out first."""
    while target.nbytes:
        if not (count := connection.recv_into(target)):
            raise ConnectionResetError("the connection was closed")
        target = target[count:]
