"""Multimodal RoPE (M-RoPE), under which an image takes fewer RoPE positions than it takes KV slots.

Text needs only plain RoPE, at its position in the sequence plus an offset that each earlier image lowers. So a step
with no image's tokens runs the usual kernels and CUDA graphs. A step with some gets a RoPE table of its own, with a row
for each token, which the same kernels read. A draft model keeps plain RoPE at the positions in the sequence.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from core.api.models import MRope
from core.engine.step import Chunk, Ints
from core.engine.transfer import upload, upload_ints
from core.layers.batch import StepRope
from core.messages import Media


class MRopeTables:
    """Computes the RoPE positions of prompt chunks, and keeps the offsets with which their requests then decode."""

    def __init__(self, mrope: MRope, offsets: Tensor) -> None:
        """`offsets` is `DeviceSequences.rope_offsets`."""
        self._device = offsets.device
        self._offsets, self._host_offsets = offsets, np.zeros(len(offsets), np.int32)
        self._frequencies = upload(np.array(mrope.rope.frequencies, np.float32), self._device)
        self._axes = upload(np.array(mrope.axes, np.int64), self._device)
        self._magnitude = mrope.rope.magnitude

    def prefill(self, chunks: Sequence[Chunk]) -> Ints:
        """Return the chunks' RoPE positions, end to end, and store the offset of each request whose prompt ends.

        Every token of an image gets the position at which the image begins, which is its time.
        """
        runs, changed = [], []
        for chunk in chunks:
            offset = chunk.rope_offset
            positions = np.arange(chunk.start, chunk.stop, dtype=np.int32) + offset
            for media in chunk.media:
                if media.columns:
                    positions[max(media.start - chunk.start, 0) : media.stop - chunk.start] = media.start + offset
                    positions[media.stop - chunk.start :] += media.rope_offset
                    offset += media.rope_offset
            runs.append(positions)
            if chunk.is_last and offset != self._host_offsets[chunk.request_index]:
                self._host_offsets[chunk.request_index] = offset
                changed.append(chunk.request_index)
        if changed:
            rows, offsets = upload_ints([changed, self._host_offsets[changed]], self._device)
            self._offsets[rows] = offsets
        return np.concatenate(runs)

    def for_images(self, pieces: Sequence[tuple[Media, range]], indices: Tensor) -> Callable[[Tensor], StepRope]:
        """Return the function that makes a step's table. Its tokens at `indices` are these ranges of media's tokens."""
        places = np.zeros((len(indices), 3), np.float32)
        stop = 0
        for media, tokens in pieces:
            stop += len(tokens)
            if media.columns:
                places[stop - len(tokens) : stop, 1:] = np.stack(np.divmod(tokens, media.columns), axis=1)
        return partial(self._table, indices, upload(places, self._device))

    def _table(self, indices: Tensor, places: Tensor, positions: Tensor) -> StepRope:
        by_axis = positions[:, None].float().repeat(1, 3).index_add_(0, indices, places)
        angles = by_axis.index_select(1, self._axes) * self._frequencies
        rows = torch.arange(len(positions), dtype=positions.dtype, device=self._device)
        return StepRope(torch.cat([angles.cos(), angles.sin()], dim=1) * self._magnitude, rows)
