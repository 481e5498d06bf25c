"""Copies tensors from checkpoint files, or fills them with dummy values. No other module reads weight data."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from core.checkpoint.pickled import PICKLED
from core.checkpoint.source import fetch
from core.errors import CheckpointError
from core.plan import WeightsPlan
from core.utils.progress import progress

Index = tuple[int | slice, ...]

# Only tensors of at least this size are staged through pinned memory. torch's threads spin until the last one finishes,
# which makes many small copies twenty times slower on busy cores.
_STAGED_FROM_BYTES = 2**24


class Fill(Protocol):
    """A function that fills a destination tensor from the checkpoint."""

    def __call__(self, names: Sequence[str], destination: Tensor, index: Index = ()) -> str:
        """Copy the checkpoint tensor that has one of `names`, or its slice `index`, into `destination`.

        The dtype is converted, except that bytes are copied as they are, and a scalar is broadcast. `index` and the
        axes of `destination` are in the file's order. Several threads may call this at once. Returns the name found.
        """


@contextmanager
def open_weights(weights: WeightsPlan) -> Iterator[Fill]:
    """Download and open the weight files, and yield a `Fill` that reads from them and shows progress."""
    with ExitStack() as stack:
        if weights.dummy:
            fill: Fill = _fill_at_random
        else:
            fetch(weights.source, weights.files)
            files = open_files([Path(weights.source.folder, file) for file in weights.files], stack)
            fill = filling_from(files, weights.names_on_disk)
        bar = stack.enter_context(progress("Loading weights", total=weights.size, unit="B", unit_scale=True))

        def fill_and_count(names: Sequence[str], destination: Tensor, index: Index = ()) -> str:
            found = fill(names, destination, index)
            bar.update(min(destination.nbytes, bar.total - bar.n))
            return found

        yield fill_and_count
        bar.update(bar.total - bar.n)


class _Pickled:
    """Gives a `torch.save` file the interface of an open safetensors file."""

    def __init__(self, path: Path) -> None:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        self.keys = tensors.keys
        self.get_tensor = tensors.__getitem__


class _Files(Mapping[str, Tensor]):
    """The tensors of open weight files. Each is a view of its mapped file, so only what is copied is read."""

    def __init__(self, holders: Mapping[str, Any]) -> None:
        self._holders = holders

    def __getitem__(self, name: str) -> Tensor:
        tensor: Tensor = self._holders[name].get_tensor(name)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._holders

    def __iter__(self) -> Iterator[str]:
        return iter(self._holders)

    def __len__(self) -> int:
        return len(self._holders)


def open_files(paths: Sequence[Path], stack: ExitStack) -> Mapping[str, Tensor]:
    """Open weight files until `stack` closes, and return their tensors by name."""
    holders: dict[str, Any] = {}
    for path in paths:
        try:
            file = _Pickled(path) if path.name == PICKLED else stack.enter_context(safe_open(path, "pt"))
        except (OSError, RuntimeError, SafetensorError, UnpicklingError) as error:
            raise CheckpointError(f"cannot load {path}: {error}") from error
        holders.update(dict.fromkeys(file.keys(), file))
    return _Files(holders)


def filling_from(tensors: Mapping[str, Tensor], names_on_disk: Mapping[str, str] | None = None) -> Fill:
    """Return a `Fill` that copies from whole tensors. `names_on_disk` has the keys of those that are renamed."""
    keys = names_on_disk or {}

    def fill(names: Sequence[str], destination: Tensor, index: Index = ()) -> str:
        found = next(name for name in names if keys.get(name, name) in tensors)
        source = tensors[keys.get(found, found)]
        if index and source.dim() != (axes := destination.dim() + sum(isinstance(each, int) for each in index)):
            # Exporters differ in which size-one axes a scale tensor has, and some split the last axis into blocks.
            source = source.reshape(*source.shape[: axes - 1], -1)
        source = source[index]
        if destination.dtype == torch.uint8 and source.itemsize == 1:
            source = source.view(torch.uint8)
        elif source.dtype == torch.float8_e8m0fnu:
            source = source.float()
        # The copy transposes, which is much faster on the GPU than on the host.
        if not destination.is_contiguous():
            source = source.to(destination.device)
        source = source.reshape(destination.shape if source.numel() > 1 else ())
        if destination.is_cuda and not source.is_cuda and source.nbytes >= _STAGED_FROM_BYTES:
            copy_in_stages(source, destination)
        else:
            destination.copy_(source)
        return found

    return fill


def copy_in_stages(source: Tensor, destination: Tensor, stage_bytes: int = 2**26) -> None:
    """Copy a large tensor to the GPU in stages, through pinned memory.

    All of torch's threads read one stage from the file while the GPU receives the previous one. In a direct copy, the
    driver would read pageable memory on a single thread.
    """
    rows = max(stage_bytes * len(source) // source.nbytes, 1)
    device = destination.device
    # A new thread's current device is GPU 0, where pinning memory or synchronizing would create a CUDA context.
    with torch.cuda.device(device) if destination.is_cuda else nullcontext():
        for read, written in zip(source.split(rows), destination.split(rows), strict=True):
            stage = torch.empty(read.shape, dtype=read.dtype, pin_memory=destination.is_cuda).copy_(read)
            # Wait for the previous stage, or pinned buffers would pile up behind a slow bus.
            torch.get_device_module(device).synchronize(device)
            written.copy_(stage, non_blocking=True)


def _fill_at_random(names: Sequence[str], destination: Tensor, index: Index = ()) -> str:
    if destination.is_floating_point():
        # Fill in chunks: e4m3 has no in-place random fill, and a float32 copy of the whole tensor could exceed a
        # layer's size.
        for piece in torch.atleast_1d(destination).chunk(8):
            piece.copy_(torch.empty_like(piece, dtype=torch.float32).uniform_(-0.03, 0.03))
    elif destination.dtype == torch.int64:
        destination.zero_()  # These are indices, not packed weights.
    else:
        limits = torch.iinfo(destination.dtype)
        destination.random_(limits.min, limits.max + 1)
    return names[0]
