"""Getting a step's host arrays to FlashInfer without waiting for the GPU."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from core.api import AttentionNeed, BuildContext, HostBatch


def wrapper_backend(need: AttentionNeed, requested: str = "auto") -> str:
    """The `backend` to give a FlashInfer wrapper: fa2, except on sm90, where the library may take fa3.

    On Blackwell, `auto` in FlashInfer 0.7 may take other kernels, with other rules for layouts and CUDA graphs.
    """
    return requested if need.device == "sm90" else "fa2"


def staged(array: np.ndarray, device: torch.device) -> Tensor:
    """An int32 copy on the host, from which an upload to `device` does not block."""
    tensor = torch.tensor(array, dtype=torch.int32)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def uploaded(array: np.ndarray, device: torch.device) -> Tensor:
    return staged(array, device).to(device, non_blocking=True)


class PlanGuard:
    """Encloses a wrapper's `plan`, which overwrites a pinned buffer that its last upload may still be reading.

    That upload was queued ahead of the running step, so the wait is over at once.
    """

    def __init__(self) -> None:
        self._uploaded = torch.cuda.Event()

    def __enter__(self) -> None:
        self._uploaded.synchronize()

    def __exit__(self, *exception: object) -> None:
        self._uploaded.record()


@dataclass(frozen=True, slots=True)
class PageLists:
    """A batch's page table in FlashInfer's compressed-row form."""

    indptr: Tensor
    indices: Tensor
    last_page_len: Tensor


def within_window(batch: HostBatch, window: int, page_size: int) -> HostBatch:
    """Without the leading pages that no query sees. Masks count from a sequence's end, so they stay as they were."""
    skipped = np.maximum(batch.lengths - np.diff(batch.query_starts) + 1 - window, 0) // page_size
    lengths = batch.lengths - skipped * page_size
    columns = np.minimum(skipped[:, None] + np.arange(-(-lengths.max() // page_size)), batch.page_table.shape[1] - 1)
    table = batch.page_table[batch.rows[:, None], columns]
    return replace(batch, page_table=table, rows=np.arange(len(table), dtype=np.int32), lengths=lengths)


def page_lists(batch: HostBatch, page_size: int, device: torch.device) -> PageLists:
    """`plan` reads `indptr` and `last_page_len` on the host, and would wait for the GPU if they were there."""
    counts = -(-batch.lengths // page_size)
    widest = counts.max()
    indices = batch.page_table[batch.rows, :widest][np.arange(widest) < counts[:, None]]
    return PageLists(
        indptr=staged(np.append(0, counts.cumsum()), device),
        indices=uploaded(indices, device),
        last_page_len=staged(batch.lengths - (counts - 1) * page_size, device),
    )


def graph_buffers(context: BuildContext, page_size: int) -> PageLists:
    """Large enough for any batch. Only one graph runs at a time, so they can all share these."""
    most = context.max_sequences
    lengths = most + 1, most * -(-context.context_length // page_size), most
    return PageLists(*(torch.zeros(n, dtype=torch.int32, device=context.device) for n in lengths))
