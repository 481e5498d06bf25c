"""The layout of `Media.data` for images and audio. The values are those of Gemma 3n's published processor."""

IMAGE_SIDE = 768
"""An image is uint8 `[IMAGE_SIDE, IMAGE_SIDE, 3]`."""
MEL_BINS = 128
"""Audio is a log-mel spectrogram, float32 `[frames, MEL_BINS]`."""
SAMPLE_RATE = 16_000
MAX_SECONDS = 30
FRAMES_PER_SECOND = 100
