"""`MemoryPool`: tensors whose memory is released and resumed together. They keep their addresses, so graphs do too."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from core.engine.memory.blocks import Block, allocate, granularity
from core.errors import RequestError


@dataclass(slots=True)
class _Entry:
    block: Block
    data: Tensor
    """The block's bytes."""
    backup: Tensor | None = None
    """A buffer in host memory. It is kept between releases, because pinning memory is slow."""


class MemoryPool:
    """Holds the large tensors of one tag, such as the weights. A tensor smaller than a page stays where it is."""

    def __init__(self, device: torch.device) -> None:
        self.is_released = False
        self._device = device
        self._is_backed_up = False
        self._entries: list[_Entry] = []
        self._wait()  # This also starts the CUDA driver.
        self._page = granularity(device)

    @property
    def nbytes(self) -> int:
        return sum(each.data.nbytes for each in self._entries)

    def relocate(self, tensors: Sequence[Tensor]) -> bool:
        """Move tensors into the pool, and return whether any was large enough. Unlisted views stay behind."""
        views: defaultdict[torch.UntypedStorage, list[Tensor]] = defaultdict(list)
        for tensor in tensors:
            if tensor.device.type == self._device.type and tensor.untyped_storage().nbytes() >= self._page:
                views[tensor.untyped_storage()].append(tensor)
        for storage, own in views.items():
            data = self._allocate(storage.nbytes())
            data.copy_(data.new_empty(0).set_(storage))
            for tensor in own:
                tensor.set_(data.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
        return bool(views)

    @contextmanager
    def taking_zeros(self) -> Iterator[None]:
        """Within this block, `torch.zeros` allocates from the pool. That serves any KV layout, whoever wrote it."""
        first = len(self._entries)
        with _ZerosFrom(self):
            yield
        # Resuming gives zeros, so a tensor that was then given other values must keep its memory.
        self._entries[first:] = [each for each in self._entries[first:] if not each.data.any()]

    def zeros(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if device.type != self._device.type or size < self._page:
            return torch.zeros(shape, dtype=dtype, device=device)
        return self._allocate(size).zero_().view(dtype).view(shape)

    def prepare_backup(self) -> None:
        """Allocate the host memory that `release` needs for a backup. Raises `RequestError` if there is too little."""
        try:
            for each in self._entries:
                if each.backup is None:
                    each.backup = torch.empty(len(each.data), dtype=torch.uint8, pin_memory=each.data.is_cuda)
        except RuntimeError as error:
            raise RequestError(f"the host has no room for a backup of {self.nbytes / 2**30:.1f} GiB") from error

    def release(self, backs_up: bool = False) -> None:
        """Give back the pool's physical memory, after copying it to the host if `backs_up` is set."""
        if self.is_released:
            return
        for each in self._entries if backs_up else ():
            assert each.backup is not None, "prepare_backup comes first"
            each.backup.copy_(each.data, non_blocking=True)
        self._wait()
        self.is_released, self._is_backed_up = True, backs_up
        self.unmap()

    def map(self) -> None:
        """Take physical memory again, as the first half of resuming. If that fails, undo it with `unmap`."""
        self._wait()
        for each in self._entries:
            each.block.map()

    def unmap(self) -> None:
        for each in self._entries if self.is_released else ():
            each.block.unmap()

    def restore(self) -> None:
        """Finish resuming: fill the mapped memory from its backup, or else with zeros."""
        for each in self._entries if self.is_released else ():
            if self._is_backed_up and each.backup is not None:
                each.data.copy_(each.backup, non_blocking=True)
            else:
                each.data.zero_()
        self._wait()
        self.is_released = False

    def _allocate(self, size: int) -> Tensor:
        try:
            block = allocate(size, self._device)
        except torch.OutOfMemoryError:
            torch.cuda.empty_cache()
            block = allocate(size, self._device)
        self._entries.append(entry := _Entry(block, block.tensor()))
        entry.data[size:].zero_()
        return entry.data[:size]

    def _wait(self) -> None:
        torch.get_device_module(self._device).synchronize(self._device)


class _ZerosFrom(TorchFunctionMode):
    def __init__(self, pool: MemoryPool) -> None:
        super().__init__()
        self._pool = pool

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not torch.zeros or not args or kwargs.keys() - {"dtype"} != {"device"}:
            return func(*args, **kwargs)
        shape = args[0] if isinstance(args[0], Sequence) else args
        return self._pool.zeros(shape, kwargs.get("dtype") or torch.get_default_dtype(), torch.device(kwargs["device"]))
