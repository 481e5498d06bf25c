"""A plugin that brings only a transfer backend."""

from core.api import TransferBackend, Transport, hookimpl, receive_into

CORE_API_VERSION = 2


class Plain(Transport):
    def send(self, connection, size):
        connection.sendall(self.buffer.numpy().data[:size])

    def receive(self, connection, size):
        receive_into(connection, self.buffer.numpy().data[:size])


@hookimpl
def core_transfer_backends():
    return [TransferBackend(name=__name__, priority=-1, factory=f"{__name__}:Plain")]
