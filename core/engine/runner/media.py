"""Runs the towers for a step's prompt chunks, and says which tokens their embeddings replace."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from core.engine.step import Chunk
from core.engine.transfer import upload
from core.layers.batch import Replacements
from core.messages import Media
from core.plan.description import Modality

Towers = Mapping[Modality, Callable[[Tensor], Tensor]]
"""Each goes from the bytes of `Media.data` to an embedding for every position."""


class MediaEmbedder:
    def __init__(self, towers: Towers, device: torch.device) -> None:
        self._towers = towers
        self._device = device
        self._latest: tuple[Media, Tensor] | None = None
        """The next chunk may begin within it."""

    def __call__(self, chunks: Sequence[Chunk], first: int) -> Replacements | None:
        """The chunks' tokens follow `first` others in the step."""
        indices, embeddings = [], []
        for chunk in chunks:
            for media in chunk.media:
                start, stop = max(media.start, chunk.start), min(media.stop, chunk.stop)
                indices.append(np.arange(start, stop) + (first - chunk.start))
                embeddings.append(self._embed(media)[start - media.start : stop - media.start])
            first += len(chunk.tokens)
        return Replacements(upload(np.concatenate(indices), self._device), torch.cat(embeddings)) if indices else None

    def _embed(self, media: Media) -> Tensor:
        if not self._latest or self._latest[0] is not media:
            data = upload(np.frombuffer(media.data, np.uint8).copy(), self._device)
            self._latest = media, self._towers[media.kind](data)
        return self._latest[1]
