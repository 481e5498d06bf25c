"""The staging buffers through which KV passes, each with its CUDA stream and its transport."""

import math
import socket
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pkgutil import resolve_name
from queue import LifoQueue

import numpy as np
import torch
from torch import Tensor

from core.api import Transport
from core.engine.disaggregation.regions import Region
from core.engine.step import Ints
from core.errors import CoreError
from core.plan import DisaggregationPlan

LANES = 4
"""How many reads a rank works on at once, so that one gathers while another is on the wire."""
STAGING_BYTES = 2**25
"""The size of a read, unless one row of a region is larger."""


@dataclass(frozen=True, slots=True)
class Selection:
    """The bytes of one `Part` on this rank: `rows` of a region's tensor, narrowed to the part's heads."""

    tensor: Tensor
    rows: Ints


class Lane:
    """One staging buffer. Its methods return once the device has done their work."""

    def __init__(self, plan: DisaggregationPlan, size: int, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._buffer = torch.empty(size, dtype=torch.uint8, device=device)
        self._make_transport = resolve_name(plan.factory)
        self._transport: Transport | None = self._make_transport(self._buffer)

    def gather(self, selections: Sequence[Selection]) -> None:
        for tensor, rows, staged in self._staged(selections):
            torch.index_select(tensor, 0, rows, out=staged)
        self._wait()

    def scatter(self, selections: Sequence[Selection]) -> None:
        for tensor, rows, staged in self._staged(selections):
            tensor.index_copy_(0, rows, staged)
        self._wait()

    def send(self, connection: socket.socket, size: int) -> None:
        with self._fresh_after_failure() as transport:
            transport.send(connection, size)

    def receive(self, connection: socket.socket, size: int) -> None:
        with self._fresh_after_failure() as transport:
            transport.receive(connection, size)

    def close(self) -> None:
        transport, self._transport = self._transport, None
        if transport:
            transport.close()

    @contextmanager
    def _fresh_after_failure(self) -> Iterator[Transport]:
        """Close a transport that fails, so that no copy which it has left unfinished can spoil a later one."""
        self._transport = transport = self._transport or self._make_transport(self._buffer)
        try:
            yield transport
        except BaseException:
            self.close()
            raise

    def _staged(self, selections: Sequence[Selection]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield each selection's tensor, its rows on the device, and its place in the buffer."""
        joined = torch.from_numpy(np.concatenate([each.rows for each in selections], dtype=np.int64))
        uploaded, offset = joined.to(self._buffer.device).split([len(each.rows) for each in selections]), 0
        for each, rows in zip(selections, uploaded, strict=True):
            size = math.prod(shape := (len(rows), *each.tensor.shape[1:]))
            yield each.tensor, rows, self._buffer[offset : offset + size].view(shape)
            offset += size

    def _wait(self) -> None:
        if self.stream:
            self.stream.synchronize()


class Lanes:
    """A rank's lanes, which its transfer threads borrow."""

    def __init__(self, plan: DisaggregationPlan, regions: Iterable[Region], device: torch.device) -> None:
        self.size = max([STAGING_BYTES, *(each.heads * each.head_bytes for each in regions)])
        try:
            self._all = [Lane(plan, self.size, device) for _ in range(LANES)]
        except (ImportError, OSError) as error:
            hint = "--disaggregation-transfer-backend chooses another"
            raise CoreError(f"the transfer backend {plan.backend} cannot start: {error}; {hint}") from error
        self._free: LifoQueue[Lane] = LifoQueue()
        for lane in self._all:
            self._free.put(lane)

    @contextmanager
    def borrow(self) -> Iterator[Lane]:
        """Wait for a free lane, and make its stream the calling thread's current one."""
        lane = self._free.get()
        try:
            with torch.inference_mode(), torch.cuda.stream(lane.stream) if lane.stream else nullcontext():
                yield lane
        finally:
            self._free.put(lane)

    def close(self) -> None:
        for lane in self._all:
            lane.close()
