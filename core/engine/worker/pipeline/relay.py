"""Carries messages from one pipeline stage to all the others, without making the sender wait for them."""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from core.layers.groups import Group
from core.messages import Command, Event
from core.messages.wire import decode_commands, encode_commands

if TYPE_CHECKING:
    from core.engine.worker.channel import Channel
    from core.engine.worker.lockstep import SharedChannel


class Relay:
    """A stream of messages, in order, from one rank of a CPU group to the rest."""

    def __init__(self, group: Group, source: int) -> None:
        self._group = group
        self._source = source
        self._sending: deque[list[Callable[[], None]]] = deque()
        """The waits for the latest messages, which keep them alive until every rank has received them."""

    def send(self, message: bytes) -> None:
        group, parts = self._group, [torch.tensor([len(message)])]
        if message:
            parts.append(torch.frombuffer(bytearray(message), dtype=torch.uint8))
        self._sending.append([group.send(x, rank) for rank in range(group.size) if rank != group.rank for x in parts])
        # A stage is seldom more steps behind than there are stages, so this message has long been received.
        for wait in self._sending.popleft() if len(self._sending) > 2 * group.size else ():
            wait()

    def receive(self) -> bytes:
        self._group.receive(size := torch.empty(1, dtype=torch.int64), self._source)
        if len(message := torch.empty(int(size), dtype=torch.uint8)):
            self._group.receive(message, self._source)
        return message.numpy().tobytes()


class StageChannel:
    """A rank's channel in a pipeline. Later stages get the first stage's commands before the same step as it did."""

    def __init__(self, first_stage: "Channel | SharedChannel", stages: Group) -> None:
        """`first_stage` is the channel to use in that stage, and `stages` is `PipelineGroups.stages_cpu_group`."""
        self._channel = None if stages.rank else first_stage
        self._commands = Relay(stages, source=0)

    def receive(self, idle: bool) -> list[Command]:
        if self._channel is None:
            encoded = self._commands.receive()
            return decode_commands(encoded) if encoded else []
        commands = self._channel.receive(idle)
        self._commands.send(encode_commands(commands) if commands else b"")
        return commands

    def send(self, event: Event) -> None:
        """Send an event if this is the first stage. The others would repeat it."""
        if self._channel:
            self._channel.send(event)
