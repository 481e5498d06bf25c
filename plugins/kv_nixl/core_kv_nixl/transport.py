"""Copies a staging buffer by a one-sided read, which UCX does over RDMA, CUDA IPC, shared memory or TCP.

Three things cross the TCP connection. The sender says where its buffer is. The receiver says when it has read it. The
sender then confirms that it was still waiting, and so had not reused the buffer during the read.

NIXL's own serialization of descriptors is pickle, so it is not used.
"""

import logging
import select
import struct
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from socket import socket
from typing import Any

from nixl import nixl_agent, nixl_agent_config
from torch import Tensor

from core.api import Transport, receive_into

_LOCATION = struct.Struct("!QII")
"""A buffer's address, its GPU's number or `_HOST`, and the size of the agent's metadata, which follows."""
_HOST = 2**32 - 1
_MAX_METADATA_BYTES = 2**20
_MAX_REMOTE_AGENTS = 256
_DONE = b"\x01"
_PAUSE_S = 0.00005
"""The pause between two polls of UCX, which leaves the GIL to the model's thread."""

logging.getLogger("nixl").setLevel(logging.WARNING)


class NixlTransport(Transport):
    """One NIXL agent, with its staging buffer registered.

    It has no progress thread, which would spin on a core. Both ends drive UCX for as long as a copy lasts.
    """

    def __init__(self, buffer: Tensor) -> None:
        super().__init__(buffer)
        self._gpu = buffer.get_device() if buffer.is_cuda else _HOST
        with _as_os_error():
            self._agent = nixl_agent(f"core-{uuid.uuid4().hex}", nixl_agent_config(enable_prog_thread=False))
            self._registered = self._agent.register_memory(buffer)
            metadata = self._agent.get_agent_metadata()
        self._location = _LOCATION.pack(buffer.data_ptr(), self._gpu, len(metadata)) + metadata
        self._remotes: dict[bytes, str] = {}
        """The name of each known remote agent by its metadata, the least recently used first."""

    def send(self, connection: socket, size: int) -> None:
        connection.sendall(self._location)
        with _as_os_error():
            _poll(connection, self._make_progress)
        _expect_done(connection)
        connection.sendall(_DONE)

    def receive(self, connection: socket, size: int) -> None:
        address, gpu, metadata_size = _LOCATION.unpack(_read(connection, _LOCATION.size))
        if metadata_size > _MAX_METADATA_BYTES:
            raise OSError(f"NIXL's metadata cannot be {metadata_size:,} bytes")
        metadata = _read(connection, metadata_size)
        with _as_os_error():
            own, remote = self._span(self.buffer.data_ptr(), size, self._gpu), self._span(address, size, gpu)
            handle = self._agent.initialize_xfer("READ", own, remote, self._remote(metadata))
            try:
                if not (_is_done(self._agent.transfer(handle)) or _poll(connection, lambda: self._has_read(handle))):
                    raise ConnectionResetError("the sender gave up")
            finally:
                handle.release()
        connection.sendall(_DONE)
        _expect_done(connection)

    def close(self) -> None:
        for name in self._remotes.values():
            self._forget(name)
        with suppress(Exception):
            self._agent.deregister_memory(self._registered)
        del self._agent

    def _forget(self, name: str) -> None:
        with suppress(Exception):  # NIXL has already dropped an agent whose connection failed.
            self._agent.remove_remote_agent(name)

    def _make_progress(self) -> bool:
        """Let UCX answer reads, which over TCP it does in software. Only the receiver knows when they are finished."""
        self._agent.get_new_notifs()
        return False

    def _has_read(self, handle: Any) -> bool:
        return _is_done(self._agent.check_xfer_state(handle))

    def _span(self, address: int, size: int, gpu: int) -> Any:
        on_host = gpu == _HOST
        return self._agent.get_xfer_descs([(address, size, 0 if on_host else gpu)], "DRAM" if on_host else "VRAM")

    def _remote(self, metadata: bytes) -> str:
        """Return a remote agent's name, and connect to it if it is new."""
        name = self._remotes[metadata] = self._remotes.pop(metadata, "") or self._agent.add_remote_agent(metadata)
        if len(self._remotes) > _MAX_REMOTE_AGENTS:
            self._forget(self._remotes.pop(next(iter(self._remotes))))
        return name


def _poll(connection: socket, is_finished: Callable[[], bool]) -> bool:
    """Call `is_finished` until it returns True, which is then returned, or until the other end speaks or hangs up."""
    readable = select.poll()
    readable.register(connection, select.POLLIN)
    deadline = time.monotonic() + (connection.gettimeout() or float("inf"))
    while not is_finished():
        if readable.poll(0):
            return False
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(_PAUSE_S)
    return True


def _is_done(state: str) -> bool:
    if state == "ERR":
        raise OSError("NIXL could not read the remote buffer")
    return state == "DONE"


def _read(connection: socket, size: int) -> bytes:
    receive_into(connection, memoryview(data := bytearray(size)))
    return bytes(data)


def _expect_done(connection: socket) -> None:
    if _read(connection, len(_DONE)) != _DONE:
        raise OSError("the other end does not speak NIXL's handshake")


@contextmanager
def _as_os_error() -> Iterator[None]:
    """Raise NIXL's errors, which have no common base class, as the `OSError` that core expects."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise OSError(f"NIXL failed: {error}") from error
