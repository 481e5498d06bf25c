"""Converts an audio file to the log-mel spectrogram that Gemma 3n's audio encoder takes."""

import re
from io import BytesIO

import numpy as np
import soundfile
from numpy.typing import NDArray
from transformers import Gemma3nAudioFeatureExtractor

from core.errors import RequestError
from core.media.formats import MAX_SECONDS, MEL_BINS, SAMPLE_RATE

# The accepted formats. libsndfile supports many more, and looks on disk for a companion file if it does not recognize
# one.
_SIGNATURES = re.compile(rb"RIFF....WAVE|fLaC|OggS|ID3|\xff[\xe0-\xff]", re.DOTALL)
_MAX_CHANNELS, _HIGHEST_RATE = 8, 192_000
_EXTRACTOR = Gemma3nAudioFeatureExtractor(feature_size=MEL_BINS, sampling_rate=SAMPLE_RATE)


def prepare(data: bytes) -> bytes:
    """Decode and resample an audio file, and return the bytes of its spectrogram. Raises `RequestError`."""
    samples, rate = _read(data)
    if (count := round(len(samples) * SAMPLE_RATE / rate)) <= _EXTRACTOR.frame_length:
        raise RequestError(f"it must last more than {_EXTRACTOR.frame_length / SAMPLE_RATE} seconds")
    with np.errstate(all="ignore"):
        if rate != SAMPLE_RATE:
            samples = np.fft.irfft(np.fft.rfft(samples, norm="forward"), count, norm="forward")
        spectrogram = np.asarray(_EXTRACTOR([samples])["input_features"][0], np.float32)
    if not np.isfinite(spectrogram).all():
        raise RequestError("it has samples that are not finite")
    return spectrogram.tobytes()


def _read(data: bytes) -> tuple[NDArray[np.floating], int]:
    """Decode an audio file, and return its samples, mixed down to mono, and its sample rate."""
    if not _SIGNATURES.match(data):
        raise RequestError("it is none of WAV, MP3, FLAC, OGG")
    try:
        with soundfile.SoundFile(BytesIO(data)) as file:
            if file.channels > _MAX_CHANNELS or file.samplerate > _HIGHEST_RATE:
                limits = f"{_MAX_CHANNELS} and {_HIGHEST_RATE}"
                raise RequestError(f"it has {file.channels} channels at {file.samplerate} Hz; the limits are {limits}")
            # Read one frame past the limit, which detects excess length even if the header gives no length.
            most = MAX_SECONDS * file.samplerate
            if len(frames := file.read(most + 1, dtype="float32", always_2d=True)) > most:
                raise RequestError(f"it lasts longer than the limit of {MAX_SECONDS} seconds")
            return frames.mean(axis=1), file.samplerate
    except soundfile.LibsndfileError as error:
        raise RequestError(f"it cannot be decoded: {error.error_string}") from error
