"""Copies pages and recurrent states between the device and the host tier's pinned memory, beside the running steps.

On the device a page is spread over every layer's tensors, and on the host it is one row of bytes. A kernel packs pages
into a staging buffer, and the GPU's copy engines move that, so a copy takes almost no compute from the steps.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from core.engine.runner.buffers import CacheBuffers
from core.engine.step import CacheGroup, HostCopy, Ints
from core.engine.transfer import upload
from core.errors import CoreError
from core.ops.packing import RowPacker, make_packer
from core.plan import HostPlan

SLAB_BYTES = 2**28
"""Host memory is allocated in pieces of this size, because torch rounds pinned memory up to a power of two."""
_HIGH_PRIORITY = -1


class HostPool:
    """One cache group's rows in host memory. They are numbered from 1, like pages, and may span two slabs."""

    def __init__(self, rows: int, row_bytes: int, pinned: bool) -> None:
        self._row_bytes, size = row_bytes, rows * row_bytes
        try:
            self._slabs = [
                torch.empty(min(size - start, SLAB_BYTES), dtype=torch.uint8, pin_memory=pinned)
                for start in range(0, size, SLAB_BYTES)
            ]
        except RuntimeError as error:
            raise CoreError(f"the host tier's memory cannot be allocated; lower --hicache-size: {error}") from error

    def spans(self, rows: Ints) -> Iterator[Tensor]:
        """Yield the memory of these rows in order, in as few pieces as possible."""
        for run in np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1):
            start, stop = (int(run[0]) - 1) * self._row_bytes, int(run[-1]) * self._row_bytes
            while start < stop:
                slab, offset = divmod(start, SLAB_BYTES)
                yield (span := self._slabs[slab][offset : offset + stop - start])
                start += len(span)


class HostCopier:
    """Owns the host tier's memory, and a stream and a staging buffer for each direction. It implements `Copier`."""

    def __init__(self, plan: HostPlan, buffers: CacheBuffers, device: torch.device, fused: bool) -> None:
        """Allocate the memory, and copy once in each direction so that nothing compiles while serving."""
        self._buffers = buffers
        self._device = device
        self._runtime = torch.get_device_module(device)
        self._packers = {
            group: make_packer([each.rows for each in own], fused) for group, own in buffers.groups.items() if own
        }
        sizes, on_gpu = (
            {"full": plan.pages, "sliding": plan.swa_pages, "state": plan.state_slots},
            device.type == "cuda",
        )
        self._pools = {group: HostPool(sizes[group], each.row_bytes, on_gpu) for group, each in self._packers.items()}
        staged = max([plan.staging_bytes, *(each.row_bytes for each in self._packers.values())])
        self._lanes: dict[bool, tuple[Any, Tensor]] = {}
        null: dict[CacheGroup, Ints] = {group: np.zeros(1, np.int32) for group in self._packers}
        for to_host in (True, False):
            stream = self._runtime.Stream(priority=_HIGH_PRIORITY)
            self._lanes[to_host] = stream, (staging := torch.empty(staged, dtype=torch.uint8, device=device))
            if on_gpu:
                staging.record_stream(stream)
            self.start(HostCopy(to_host, null, {group: rows + 1 for group, rows in null.items()}), ()).synchronize()

    def start(self, copy: HostCopy, after: Sequence[Any]) -> Any:
        self._buffers.settle()
        stream, staging = self._lanes[copy.to_host]
        stream.wait_stream(self._runtime.current_stream())
        for event in after:
            event.wait(stream)
        with self._runtime.stream(stream):
            for group, packer in self._packers.items():
                if group in copy.device:
                    self._copy_group(copy, group, packer, staging)
        done = self._runtime.Event()
        done.record(stream)
        return done

    def is_done(self, event: Any) -> bool:
        return bool(event.query())

    def hold_steps(self, event: Any) -> None:
        event.wait(self._runtime.current_stream())

    def _copy_group(self, copy: HostCopy, group: CacheGroup, packer: RowPacker, staging: Tensor) -> None:
        order = np.argsort(copy.host[group])  # Neighbours on the host then take one copy together.
        host_rows = copy.host[group][order]
        device_rows = upload(copy.device[group][order].astype(np.int64), self._device)
        at_once = len(staging) // packer.row_bytes
        for first in range(0, len(order), at_once):
            rows = device_rows[first : first + at_once]
            staged = staging[: len(rows) * packer.row_bytes]
            spans = list(self._pools[group].spans(host_rows[first : first + at_once]))
            pieces = zip(spans, staged.split([len(each) for each in spans]), strict=True)
            if copy.to_host:
                packer.pack(rows, staged)
                for span, piece in pieces:
                    span.copy_(piece, non_blocking=True)
            else:
                for span, piece in pieces:
                    piece.copy_(span, non_blocking=True)
                packer.unpack(rows, staged)
