"""Decodes audio files for a tower's processor."""

import re
from io import BytesIO
from pkgutil import resolve_name

import numpy as np
import soundfile
from numpy.typing import NDArray

from core.api.models import AudioProcessor, Processed, Tower
from core.errors import RequestError

# The accepted formats. libsndfile supports many more, and looks on disk for a companion file if it does not recognize
# one.
_SIGNATURES = re.compile(rb"RIFF....WAVE|fLaC|OggS|ID3|\xff[\xe0-\xff]", re.DOTALL)
_MAX_CHANNELS, _HIGHEST_RATE = 8, 192_000


class Reader:
    """Reads audio clips. Its methods raise `RequestError`."""

    def __init__(self, tower: Tower) -> None:
        self._tokens = tower.tokens
        self._processor: AudioProcessor = resolve_name(tower.processor)(tower)

    def count_tokens(self, file: bytes) -> int:
        return self._tokens

    def read(self, file: bytes) -> Processed:
        """Decode and resample an audio file, and process it."""
        samples, rate = _read(file, self._processor.max_seconds)
        with np.errstate(all="ignore"):
            if rate != self._processor.sample_rate:
                count = round(len(samples) * self._processor.sample_rate / rate)
                samples = _resampled(samples, count) if count else samples[:0]
            processed = self._processor(samples)
        if not np.isfinite(processed.data).all():
            raise RequestError("it has samples that are not finite")
        return processed


def _resampled(samples: NDArray[np.floating], count: int) -> NDArray[np.floating]:
    return np.fft.irfft(np.fft.rfft(samples, norm="forward"), count, norm="forward")


def _read(data: bytes, max_seconds: int) -> tuple[NDArray[np.floating], int]:
    """Decode an audio file, and return its samples, mixed down to mono, and its sample rate."""
    if not _SIGNATURES.match(data):
        raise RequestError("it is none of WAV, MP3, FLAC, OGG")
    try:
        with soundfile.SoundFile(BytesIO(data)) as file:
            if file.channels > _MAX_CHANNELS or file.samplerate > _HIGHEST_RATE:
                limits = f"{_MAX_CHANNELS} and {_HIGHEST_RATE}"
                raise RequestError(f"it has {file.channels} channels at {file.samplerate} Hz; the limits are {limits}")
            # Read one frame past the limit, which detects excess length even if the header gives no length.
            most = max_seconds * file.samplerate
            if len(frames := file.read(most + 1, dtype="float32", always_2d=True)) > most:
                raise RequestError(f"it lasts longer than the limit of {max_seconds} seconds")
            return frames.mean(axis=1), file.samplerate
    except soundfile.LibsndfileError as error:
        raise RequestError(f"it cannot be decoded: {error.error_string}") from error
