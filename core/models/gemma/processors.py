"""Prepares images and audio for Gemma 3n's towers, as its published processor does."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from core.api.models import Processed, RequestError, Tower

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_SIDE = 768
MEL_BINS = 128
MAX_SECONDS = 30
FRAMES_PER_SECOND = 100
_BILINEAR = 2


class SquareImages:
    """Resizes every image to uint8 `[IMAGE_SIDE, IMAGE_SIDE, 3]`."""

    def __init__(self, tower: Tower) -> None:
        self._tokens = tower.tokens

    def count_tokens(self, width: int, height: int) -> int:
        return self._tokens

    def __call__(self, image: Image) -> Processed:
        return Processed(np.asarray(image.resize((IMAGE_SIDE, IMAGE_SIDE), _BILINEAR)), self._tokens)


class Spectrograms:
    """Turns audio into a log-mel spectrogram, float32 `[frames, MEL_BINS]`."""

    sample_rate, max_seconds = 16_000, MAX_SECONDS

    def __init__(self, tower: Tower) -> None:
        from transformers import Gemma3nAudioFeatureExtractor  # Imported late: it takes seconds.

        self._tokens = tower.tokens
        self._extractor = Gemma3nAudioFeatureExtractor(feature_size=MEL_BINS, sampling_rate=self.sample_rate)

    def __call__(self, samples: NDArray[Any]) -> Processed:
        if len(samples) <= self._extractor.frame_length:
            raise RequestError(f"it must last more than {self._extractor.frame_length / self.sample_rate} seconds")
        return Processed(np.asarray(self._extractor([samples])["input_features"][0], np.float32), self._tokens)
