"""The time of exchanges between ranks, from the links' nominal speeds. None of it has been measured."""

import math
from dataclasses import dataclass

from core.planning.estimate import efficiencies as known
from core.planning.estimate.duration import Duration
from core.planning.inputs.machine.hardware import Device


@dataclass(frozen=True, slots=True)
class Links:
    """The links among the ranks of a replica, of which each node has `local_ranks` consecutive ones."""

    device: Device
    local_ranks: int

    def all_gather(self, size: float, ranks: int) -> Duration:
        """Gather `size` bytes in all, which cross to each node once. A reduce-scatter takes as long."""
        local, nodes = self._spread(ranks)
        moving = size * (1 - 1 / local) / self._inside + size * (1 - 1 / nodes) / (local * self._across)
        return Duration(collectives=self._latency(ranks) + moving)

    def all_reduce(self, size: float, ranks: int) -> Duration:
        """Sum `size` bytes: a reduce-scatter and an all-gather, in one launch."""
        return self.all_gather(2 * size, ranks)

    def all_to_all(self, size: float, ranks: int) -> Duration:
        """Send `size` bytes from each rank, spread evenly over all."""
        _, nodes = self._spread(ranks)
        moving = max(size / nodes / self._inside, size * (1 - 1 / nodes) / self._across)
        return Duration(collectives=self._latency(ranks) + moving)

    def send(self, size: float, *, across_nodes: bool) -> Duration:
        """Send `size` bytes from one rank to another."""
        hop, speed = (known.NETWORK_HOP_US, self._across) if across_nodes else (known.LINK_HOP_US, self._inside)
        return Duration(collectives=hop * known.MICROSECOND + size / speed)

    @property
    def _inside(self) -> float:
        return known.LINK * self.device.link

    @property
    def _across(self) -> float:
        return known.LINK * min(known.NETWORK_BYTES_A_SECOND, self.device.link)

    def _spread(self, ranks: int) -> tuple[int, int]:
        """Return how many of a group's ranks are on one node, and the number of its nodes."""
        return min(ranks, self.local_ranks), -(-ranks // self.local_ranks)

    def _latency(self, ranks: int) -> float:
        local, nodes = self._spread(ranks)
        return (known.LINK_HOP_US * math.log2(local) + known.NETWORK_HOP_US * math.log2(nodes)) * known.MICROSECOND
