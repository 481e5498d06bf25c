"""One channel for all TP ranks. Each rank gets a command at the same step, so all schedule identically."""

import msgspec
import torch

from core.engine.worker.channel import Channel
from core.layers.groups import Ranks
from core.messages import Command, Event, Request
from core.messages.wire import decode_commands, encode_commands


class SharedChannel:
    """Rank 0 broadcasts the commands that arrive, and forwards the events of each DP-attention group's first rank."""

    def __init__(self, channel: Channel, ranks: Ranks) -> None:
        self._channel = channel
        self._ranks = ranks
        self._outbox: list[Event] = []
        self._all_idle = False

    def receive(self, idle: bool) -> list[Command]:
        """Exchange events and commands with the other ranks, which must call this too. Returns this rank's commands."""
        cpu_group = self._ranks.tp_cpu_group
        if cpu_group.rank == 0:
            arrived = self._channel.receive(self._all_idle)
            payload = encode_commands(arrived) if arrived else b""
        else:
            payload, self._outbox = msgspec.msgpack.encode(self._outbox) if self._outbox else b"", []
        idles, (incoming, *outgoing) = cpu_group.all_gather(torch.tensor([[idle, len(payload)]])).T.tolist()
        self._all_idle = all(idles) and not incoming
        if any(outgoing):
            parts = cpu_group.all_gather(_padded(payload if cpu_group.rank else b"", max(outgoing))[None])[1:]
            for part, size in zip(parts.numpy(), outgoing, strict=True):
                if size and not cpu_group.rank:
                    for event in msgspec.msgpack.decode(part[:size], type=list[Event]):
                        self._channel.send(event)
        if not incoming:
            return []
        encoded = cpu_group.broadcast(_padded(b"" if cpu_group.rank else payload, incoming))
        commands = decode_commands(encoded.numpy().data)
        return [each for each in commands if not isinstance(each, Request) or each.group == self._ranks.dp_group.rank]

    def send(self, event: Event) -> None:
        """Send an event through rank 0. Only each DP-attention group's first rank sends: the rest would repeat it."""
        if self._ranks.tp_cpu_group.rank == 0:
            self._channel.send(event)
        elif self._ranks.attention.rank == 0:
            self._outbox.append(event)


def _padded(payload: bytes, size: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(payload.ljust(size, b"\0")), dtype=torch.uint8)
