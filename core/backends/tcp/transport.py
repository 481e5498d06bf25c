"""Moves KV over the TCP connection between two ranks."""

from socket import socket

import torch
from torch import Tensor

from core.api import Transport, receive_into

_SENT_AT_ONCE = 2**20
"""A socket's timeout covers a whole `sendall`, so a large copy takes several, and only a stalled one times out."""


class TCPTransport(Transport):
    """Sends the staging buffer's bytes as they are. On a GPU they pass through pinned host memory."""

    def __init__(self, buffer: Tensor) -> None:
        super().__init__(buffer)
        self._host = torch.empty(len(buffer), dtype=torch.uint8, pin_memory=True) if buffer.is_cuda else buffer
        self._bytes = self._host.numpy().data

    def send(self, connection: socket, size: int) -> None:
        if self._host is not self.buffer:
            self._host[:size].copy_(self.buffer[:size])
        for start in range(0, size, _SENT_AT_ONCE):
            connection.sendall(self._bytes[start : min(start + _SENT_AT_ONCE, size)])

    def receive(self, connection: socket, size: int) -> None:
        receive_into(connection, self._bytes[:size])
        if self._host is not self.buffer:
            self.buffer[:size].copy_(self._host[:size])
