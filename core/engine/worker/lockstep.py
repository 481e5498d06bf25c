"""One channel for all ranks of a replica. Each hears its commands at the same step, and so schedules alike."""

import msgspec
import torch

from core.engine.worker.channel import Channel
from core.layers.groups import Ranks
from core.messages import Command, Event, Request


class SharedChannel:
    """Rank 0 broadcasts what arrives, and passes on what the first rank of each attention group has to say."""

    def __init__(self, channel: Channel, ranks: Ranks) -> None:
        self._channel = channel
        self._ranks = ranks
        self._outbox: list[Event] = []
        self._all_idle = False

    def receive(self, idle: bool) -> list[Command]:
        cpu_group = self._ranks.cpu_group
        messages = self._channel.receive(self._all_idle) if cpu_group.rank == 0 else self._outbox
        payload, self._outbox = msgspec.msgpack.encode(messages) if messages else b"", []
        idles, (incoming, *outgoing) = cpu_group.all_gather(torch.tensor([[idle, len(payload)]])).T.tolist()
        self._all_idle = all(idles) and not incoming
        if any(outgoing):
            parts = cpu_group.all_gather(_padded(payload if cpu_group.rank else b"", max(outgoing))[None])[1:]
            for part, size in zip(parts.numpy(), outgoing, strict=True):
                for event in (
                    msgspec.msgpack.decode(part[:size], type=list[Event]) if size and not cpu_group.rank else ()
                ):
                    self._channel.send(event)
        if not incoming:
            return []
        encoded = cpu_group.broadcast(_padded(b"" if cpu_group.rank else payload, incoming))
        commands = msgspec.msgpack.decode(encoded.numpy().data, type=list[Command])
        return [each for each in commands if not isinstance(each, Request) or each.group == self._ranks.dp_group.rank]

    def send(self, event: Event) -> None:
        if self._ranks.cpu_group.rank == 0:
            self._channel.send(event)
        elif self._ranks.attention.rank == 0:
            self._outbox.append(event)


def _padded(payload: bytes, size: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(payload.ljust(size, b"\0")), dtype=torch.uint8)
