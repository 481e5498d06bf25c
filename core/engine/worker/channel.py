"""The ZeroMQ sockets over which a rank receives commands and sends events."""

import msgspec
import zmq

from core.messages import Command, Event, addresses
from core.messages.wire import decode_commands


class Channel:
    """A rank's connection to the process that started it."""

    def __init__(self, folder: str, replica: int, takes_commands: bool) -> None:
        self._context = zmq.Context()
        self._context.setsockopt(zmq.SNDHWM, 0)
        self._context.setsockopt(zmq.LINGER, 5000)
        self._commands, self._events = self._context.socket(zmq.PULL), self._context.socket(zmq.PUSH)
        commands, events = addresses(folder, replica)
        if takes_commands:
            self._commands.connect(commands)
        self._events.connect(events)

    def receive(self, idle: bool) -> list[Command]:
        """Return the pending commands. If `idle`, wait for one, but at most a second, as other ranks wait on this."""
        commands: list[Command] = []
        while self._commands.poll(1000 if idle and not commands else 0):
            commands += decode_commands(self._commands.recv())
        return commands

    def send(self, event: Event) -> None:
        self._events.send(msgspec.msgpack.encode(event))

    def close(self) -> None:
        self._context.destroy()
