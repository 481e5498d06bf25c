"""Reads tensor names, dtypes and shapes from checkpoint headers, without reading any weight data."""

import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import msgspec

from core.api import E4M3, E8M0, dtype_bytes
from core.checkpoint.pickled import PICKLED, read_outline
from core.errors import CheckpointError
from core.plan import Source

_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_TORCH_NAMES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": E4M3,
    "F8_E8M0": E8M0,
    "I64": "int64",
    "I32": "int32",
    "I8": "int8",
    "U8": "uint8",
}


# `gc=False`, because DeepSeek has 92,000 tensors, which the garbage collector would walk repeatedly.
class TensorHeader(msgspec.Struct, frozen=True, gc=False):
    dtype: str
    shape: tuple[int, ...]


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def read_headers(source: Source, files: tuple[str, ...]) -> dict[str, TensorHeader]:
    """Return the dtype and shape of every tensor in these files, by name. The files may still be on the hub."""
    if files == (PICKLED,):
        with _open(source, PICKLED) as (file, label):
            return {name: TensorHeader(*outline) for name, outline in read_outline(file, label).items()}
    with ThreadPoolExecutor(16) as pool:
        return {
            name: TensorHeader(_TORCH_NAMES.get(entry.dtype, entry.dtype), entry.shape)
            for entries in pool.map(partial(_read_safetensors, source), files)
            for name, entry in entries.items()
        }


@contextmanager
def _open(source: Source, name: str) -> Iterator[tuple[IO[bytes], str]]:
    """Open a weight file on disk, or on the hub if it is not downloaded yet. Also yields its name for messages."""
    path = Path(source.folder, name)
    if source.repo and not path.exists():
        from core.checkpoint.hub import open_remote

        try:
            remote = open_remote(source, name)
        except FileNotFoundError as error:
            raise CheckpointError(f"{source.repo} has no {name}; only safetensors weights are loaded") from error
        with remote:
            yield remote, f"{name} of {source.repo}"
        return
    try:
        with path.open("rb", buffering=0) as file:  # Buffering would read ahead into the weights.
            yield file, str(path)
    except FileNotFoundError as error:
        raise CheckpointError(f"{path} is missing") from error
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error


def _read_safetensors(source: Source, name: str) -> dict[str, _Entry]:
    with _open(source, name) as (file, path):
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        length = int.from_bytes(file.read(8), "little")
        header = file.read(length) if length <= _MAX_HEADER_BYTES else None
    if header is None:
        hint = "; it may be a Git LFS pointer (run `git lfs pull`)" if size < 1024 else ""
        raise CheckpointError(f"{path} is not a safetensors file{hint}")
    if size < 8 + length:
        raise CheckpointError(f"{path} is truncated: its {size:,} bytes end inside the header")
    try:
        raw = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        raw.pop("__metadata__", None)
        entries = dict(zip(raw, map(msgspec.json.Decoder(_Entry).decode, raw.values()), strict=True))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise CheckpointError(f"{path} has a damaged header: {error}") from error
    expected = 8 + length + max((entry.data_offsets[1] for entry in entries.values()), default=0)
    if size < expected:
        raise CheckpointError(f"{path} is truncated: it has {size:,} of {expected:,} bytes")
    if size > expected:
        raise CheckpointError(f"{path} is damaged: it has {size:,} bytes, and its header accounts for {expected:,}")
    if misplaced := _first_misplaced(entries):
        raise CheckpointError(f"{path} has a damaged header: the data_offsets of {misplaced} do not fit")
    return entries


def _first_misplaced(entries: dict[str, _Entry]) -> str | None:
    """Return a tensor that safetensors would reject: one of the wrong size, or after a gap or an overlap."""
    end, widths = 0, {stored: dtype_bytes(name) for stored, name in _TORCH_NAMES.items()}
    for name, entry in sorted(entries.items(), key=lambda each: each[1].data_offsets):
        start, stop = entry.data_offsets
        if start != end or (entry.dtype in widths and stop - start != math.prod(entry.shape) * widths[entry.dtype]):
            return name
        end = stop
    return None
