"""Runs the vision and audio encoders for a step's prompt chunks, and says which tokens their outputs replace."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from core.api.models import Modality, Replacements
from core.engine.step import Chunk
from core.engine.transfer import upload
from core.messages import Media

Towers = Mapping[Modality, Callable[[Tensor], Tensor]]
"""The encoder of each modality. It takes the bytes of `Media.data`, and returns an embedding for each position."""


class MediaEmbedder:
    """Embeds the images and audio clips that a step's prompt chunks overlap."""

    def __init__(self, towers: Towers, device: torch.device) -> None:
        self._towers = towers
        self._device = device
        self._latest: tuple[Media, Tensor] | None = None
        """The latest media item and its embeddings, kept because the next chunk may begin inside that item."""

    def __call__(self, chunks: Sequence[Chunk], first: int) -> Replacements | None:
        """Return the embeddings for the chunks' placeholder tokens. `first` other tokens precede the chunks."""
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
