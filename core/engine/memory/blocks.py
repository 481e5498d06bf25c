"""Address ranges whose physical memory can be given back and taken again: CUDA's virtual memory, or the host's."""

import ctypes
import mmap
import weakref
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor

_PINNED, _ON_DEVICE, _READ_WRITE, _MINIMUM_GRANULARITY, _OUT_OF_MEMORY = 1, 1, 3, 0, 2


class Block(Protocol):
    """An address range. It starts mapped, with arbitrary contents, and lives as long as any tensor on it."""

    def tensor(self) -> Tensor:
        """Return the range as a tensor of bytes. It must be mapped now, and whenever the tensor is used."""

    def map(self) -> None:
        """Give the range physical memory, unless it has some."""

    def unmap(self) -> None:
        """Give back the range's physical memory, if it has any. The device must have finished with it."""


def granularity(device: torch.device) -> int:
    """Return the size of the device's pages. A block is a whole number of them."""
    if device.type != "cuda":
        return mmap.PAGESIZE
    _call("cuMemGetAllocationGranularity", byref(size := c_size_t()), byref(_properties(device)), _MINIMUM_GRANULARITY)
    return size.value


def allocate(size: int, device: torch.device) -> Block:
    size += -size % granularity(device)
    return DeviceBlock(size, device) if device.type == "cuda" else HostBlock(size)


class HostBlock:
    """A `Block` of anonymous host memory, whose pages the kernel maps when they are first touched."""

    def __init__(self, size: int) -> None:
        self._mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)

    def tensor(self) -> Tensor:
        return torch.frombuffer(self._mapping, dtype=torch.uint8)

    def map(self) -> None:
        pass

    def unmap(self) -> None:
        self._mapping.madvise(mmap.MADV_DONTNEED)


class _Location(ctypes.Structure):
    """The driver's `CUmemLocation`."""

    _fields_ = (("type", c_int), ("id", c_int))


class _Properties(ctypes.Structure):
    """The driver's `CUmemAllocationProp`."""

    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location", _Location),
        ("win32_metadata", c_void_p),
        ("flags", c_uint64),
    )


class _Access(ctypes.Structure):
    """The driver's `CUmemAccessDesc`."""

    _fields_ = (("location", _Location), ("flags", c_int))


class DeviceBlock:
    """A `Block` of GPU memory. It bypasses torch's allocator, so it works with any setting of that."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._device = device
        self._address, self._size = c_uint64(), c_size_t(size)
        self._handles: list[c_uint64] = []
        """The handle of the physical memory while there is any. The finalizer shares this list."""
        _call("cuMemAddressReserve", byref(self._address), self._size, c_size_t(0), c_uint64(0), c_uint64(0))
        weakref.finalize(self, _free, device, self._address, self._size, self._handles).atexit = False
        self.map()

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"shape": (self._size.value,), "typestr": "|u1", "data": (self._address.value, False), "version": 2}

    def tensor(self) -> Tensor:
        return torch.as_tensor(self, device=self._device)  # The tensor's storage keeps a reference to this block.

    def map(self) -> None:
        if self._handles:
            return
        properties, handle = _properties(self._device), c_uint64()
        _call("cuMemCreate", byref(handle), self._size, byref(properties), c_uint64(0))
        try:
            _call("cuMemMap", self._address, self._size, c_size_t(0), handle, c_uint64(0))
        except RuntimeError:
            _call("cuMemRelease", handle)
            raise
        self._handles.append(handle)
        access = _Access(properties.location, _READ_WRITE)
        _call("cuMemSetAccess", self._address, self._size, byref(access), c_size_t(1))

    def unmap(self) -> None:
        _unmap(self._address, self._size, self._handles)


def _unmap(address: c_uint64, size: c_size_t, handles: list[c_uint64]) -> None:
    if handles:
        _call("cuMemUnmap", address, size)
        _call("cuMemRelease", handles.pop())


def _free(device: torch.device, address: c_uint64, size: c_size_t, handles: list[c_uint64]) -> None:
    torch.cuda.synchronize(device)
    _unmap(address, size, handles)
    _call("cuMemAddressFree", address, size)


def _properties(device: torch.device) -> _Properties:
    index = torch.cuda.current_device() if device.index is None else device.index
    return _Properties(type=_PINNED, location=_Location(_ON_DEVICE, index))


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: Any) -> None:
    """Call a function of the CUDA driver, which torch has already initialized."""
    if status := getattr(_driver(), function)(*arguments):
        if status == _OUT_OF_MEMORY:
            raise torch.OutOfMemoryError(f"{function} found too little free GPU memory")
        raise RuntimeError(f"{function} failed with the CUDA driver's error {status}")
