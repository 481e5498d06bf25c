"""Helpers that pass a step's attention metadata to FlashInfer without synchronizing with the GPU."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from core.api import AttentionNeed, BuildContext, HostBatch

_TILE_TOKENS = 128
"""The number of keys in a tile of TensorRT-LLM's kernels."""


def wrapper_backend(need: AttentionNeed, requested: str = "auto") -> str:
    """Return the `backend` argument for a FlashInfer wrapper: fa2, except on sm90, where the library may choose fa3.

    On Blackwell, `auto` in FlashInfer 0.7 may choose other kernels, with other rules for layouts and CUDA graphs.
    """
    return requested if need.device == "sm90" else "fa2"


def staged(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy `array` to an int32 host tensor, in pinned memory if `device` is a GPU so that uploading it does not
    block.
    """
    tensor = torch.tensor(array, dtype=torch.int32)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def uploaded(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy `array` to `device` as int32, without blocking."""
    return staged(array, device).to(device, non_blocking=True)


class PlanGuard:
    """A context around a wrapper's `plan` that first waits for the previous plan's upload to finish.

    `plan` overwrites a pinned buffer that the upload may still be reading. That upload was queued before the running
    step, so the wait is very short.
    """

    def __init__(self) -> None:
        self._uploaded = torch.cuda.Event()

    def __enter__(self) -> None:
        self._uploaded.synchronize()

    def __exit__(self, *exception: object) -> None:
        self._uploaded.record()


@dataclass(frozen=True, slots=True)
class PageLists:
    """A batch's page table in FlashInfer's CSR format."""

    indptr: Tensor
    indices: Tensor
    last_page_len: Tensor


def within_window(batch: HostBatch, window: int, page_size: int) -> HostBatch:
    """Drop the leading pages that are outside every query's sliding window.

    The attention mask is unchanged, because FlashInfer aligns it to the end of a sequence.
    """
    skipped = np.maximum(batch.lengths - np.diff(batch.query_starts) + 1 - window, 0) // page_size
    lengths = batch.lengths - skipped * page_size
    columns = np.minimum(skipped[:, None] + np.arange(-(-lengths.max() // page_size)), batch.page_table.shape[1] - 1)
    table = batch.page_table[batch.rows[:, None], columns]
    return replace(batch, page_table=table, rows=np.arange(len(table), dtype=np.int32), lengths=lengths)


def page_lists(batch: HostBatch, page_size: int, device: torch.device) -> PageLists:
    """Convert a batch's page table to CSR format.

    `indptr` and `last_page_len` stay on the host, because `plan` reads them there and would otherwise synchronize.
    """
    counts = -(-batch.lengths // page_size)
    widest = counts.max()
    indices = batch.page_table[batch.rows, :widest][np.arange(widest) < counts[:, None]]
    return PageLists(
        indptr=staged(np.append(0, counts.cumsum()), device),
        indices=uploaded(indices, device),
        last_page_len=staged(batch.lengths - (counts - 1) * page_size, device),
    )


def in_whole_tiles(table: Tensor, page_size: int) -> Tensor:
    """Pad a page table with the null page, so that each row covers whole tiles of TensorRT-LLM's kernels."""
    missing = -table.shape[1] % (_TILE_TOKENS // page_size)
    return pad(table, (0, missing)) if missing else table


def graph_buffers(context: BuildContext, page_size: int) -> PageLists:
    """Allocate CSR buffers large enough for any batch. All CUDA graphs share them, since only one runs at a time."""
    most = context.max_sequences
    lengths = most + 1, most * -(-context.context_length // page_size), most
    return PageLists(*(torch.zeros(n, dtype=torch.int32, device=context.device) for n in lengths))
