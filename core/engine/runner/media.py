"""Runs the vision and audio encoders for a step's prompt chunks, and says where their outputs go."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from core.api.models import Modality, Replacements
from core.engine.runner.mrope import MRopeTables
from core.engine.step import Chunk, Ints
from core.engine.transfer import upload
from core.layers.batch import StepRope
from core.messages import Media

Towers = Mapping[Modality, Callable[[Tensor], Tensor]]
"""The encoder of each modality. It takes `Media.data` as a tensor, and returns an embedding for each position."""


@dataclass(frozen=True, slots=True)
class StepMedia:
    """The images and audio of one step, on the device."""

    replacements: Replacements
    rope: Callable[[Tensor], StepRope] | None
    """For a model with M-RoPE, makes the step's RoPE table from the positions of all its tokens."""


def image_lookahead(chunks: Sequence[Chunk]) -> Ints | None:
    """Return `AttentionBatch.lookahead` for images whose tokens see each other, or None if the chunks have no image."""
    counts = [np.zeros(len(chunk.tokens), np.int32) for chunk in chunks]
    images = [(own, chunk, media) for own, chunk in zip(counts, chunks, strict=True) for media in chunk.media]
    images = [each for each in images if each[2].kind == "image"]
    for own, chunk, media in images:
        covered = own[max(media.start - chunk.start, 0) : media.stop - chunk.start]
        covered[::-1] = np.arange(len(covered))
    return np.concatenate(counts) if images else None


class MediaEmbedder:
    """Embeds the images and audio clips that a step's prompt chunks overlap."""

    def __init__(self, towers: Towers, mrope: MRopeTables | None, device: torch.device) -> None:
        self._towers = towers
        self._mrope = mrope
        self._device = device
        self._latest: tuple[Media, Tensor] | None = None
        """The latest media item and its embeddings, kept because the next chunk may begin inside that item."""

    def __call__(self, chunks: Sequence[Chunk], first: int) -> StepMedia | None:
        """Return the embeddings for the chunks' placeholder tokens. `first` other tokens precede the chunks."""
        indices, embeddings, pieces = [], [], []
        for chunk in chunks:
            for media in chunk.media:
                start, stop = max(media.start, chunk.start), min(media.stop, chunk.stop)
                indices.append(np.arange(start, stop) + (first - chunk.start))
                if self._towers:
                    embeddings.append(self._embed(media)[start - media.start : stop - media.start])
                pieces.append((media, range(start - media.start, stop - media.start)))
            first += len(chunk.tokens)
        if not indices:
            return None
        places = upload(np.concatenate(indices), self._device)
        # A later pipeline stage has no towers, and needs only the places, for RoPE.
        replacements = Replacements(places, torch.cat(embeddings) if embeddings else places.new_empty(len(places), 0))
        return StepMedia(replacements, self._mrope.for_images(pieces, replacements.indices) if self._mrope else None)

    def forget(self) -> None:
        """Drop the kept embeddings, since the weights that computed them have been replaced."""
        self._latest = None

    def _embed(self, media: Media) -> Tensor:
        if not self._latest or self._latest[0].digest != media.digest:
            self._latest = None  # Frees its memory for the encoder.
            data = upload(np.frombuffer(media.data, media.dtype).reshape(media.shape).copy(), self._device)
            self._latest = media, self._towers[media.kind](data)
        return self._latest[1]
