"""The one place that reads weight data."""

from collections.abc import Iterator, Sequence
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

# torch's threads spin until the last is done. On busy cores, that makes many small copies twenty times slower.
_STAGED_FROM_BYTES = 2**24


class Fill(Protocol):
    def __call__(self, names: Sequence[str], destination: Tensor, index: Index = ()) -> None:
        """Copy the tensor that has one of the names, or a part of it, converting its dtype and repeating a scalar.

        `index` and the axes of `destination` are in the file's order. Several threads may call it at once.
        """


@contextmanager
def open_weights(weights: WeightsPlan) -> Iterator[Fill]:
    with ExitStack() as stack:
        if weights.dummy:
            fill: Fill = _fill_at_random
        else:
            fetch(weights.source, weights.files)
            fill = _open_files([Path(weights.source.folder, file) for file in weights.files], stack)
        bar = stack.enter_context(progress("Loading weights", total=weights.size, unit="B", unit_scale=True))

        def fill_and_count(names: Sequence[str], destination: Tensor, index: Index = ()) -> None:
            fill(names, destination, index)
            bar.update(min(destination.nbytes, bar.total - bar.n))

        yield fill_and_count
        bar.update(bar.total - bar.n)


class _Pickled:
    """A `torch.save` file, read as a safetensors one is."""

    def __init__(self, path: Path) -> None:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        self.keys = tensors.keys
        self.get_tensor = tensors.__getitem__


def _open_files(paths: list[Path], stack: ExitStack) -> Fill:
    holders: dict[str, Any] = {}
    for path in paths:
        try:
            file = _Pickled(path) if path.name == PICKLED else stack.enter_context(safe_open(path, "pt"))
        except (OSError, RuntimeError, SafetensorError, UnpicklingError) as error:
            raise CheckpointError(f"cannot load {path}: {error}") from error
        holders.update(dict.fromkeys(file.keys(), file))

    def fill(names: Sequence[str], destination: Tensor, index: Index = ()) -> None:
        name = next(name for name in names if name in holders)
        source = holders[name].get_tensor(name)  # A view of the mapped file: only what is copied is read.
        if index and source.dim() != destination.dim() + sum(isinstance(each, int) for each in index):
            # Exporters disagree on which axes of size one a scale has.
            source = source.reshape(len(source), -1) if destination.dim() > 1 else source.flatten()
        source = source[index]
        if not destination.is_contiguous():  # A transposition, which a GPU does far sooner than the host.
            source = source.to(destination.device)
        source = source.reshape(destination.shape if source.numel() > 1 else ())
        if destination.is_cuda and not source.is_cuda and source.nbytes >= _STAGED_FROM_BYTES:
            copy_in_stages(source, destination)
        else:
            destination.copy_(source)

    return fill


def copy_in_stages(source: Tensor, destination: Tensor, stage_bytes: int = 2**26) -> None:
    """All of torch's threads read the file into pinned memory, while the GPU takes the stage before.

    Left to itself, the driver reads pageable memory on one thread.
    """
    rows = max(stage_bytes * len(source) // source.nbytes, 1)
    device = destination.device
    # A new thread's current device is GPU 0, where pinning memory or waiting would create a context.
    with torch.cuda.device(device) if destination.is_cuda else nullcontext():
        for read, written in zip(source.split(rows), destination.split(rows), strict=True):
            stage = torch.empty(read.shape, dtype=read.dtype, pin_memory=destination.is_cuda).copy_(read)
            torch.get_device_module(device).synchronize(device)  # Or pinned stages would pile up behind a slow bus.
            written.copy_(stage, non_blocking=True)


def _fill_at_random(names: Sequence[str], destination: Tensor, index: Index = ()) -> None:
    if destination.is_floating_point():
        # e4m3 cannot be drawn in place, and a float32 copy of the whole could outweigh a layer.
        for piece in torch.atleast_1d(destination).chunk(8):
            piece.copy_(torch.empty_like(piece, dtype=torch.float32).uniform_(-0.03, 0.03))
    elif destination.dtype == torch.int64:
        destination.zero_()  # These are indices, not packed weights.
    else:
        limits = torch.iinfo(destination.dtype)
        destination.random_(limits.min, limits.max + 1)
