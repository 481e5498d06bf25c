"""What `Media.data` holds. These are the settings of Gemma 3n's published processor."""

IMAGE_SIDE = 768
"""An image is uint8 `[IMAGE_SIDE, IMAGE_SIDE, 3]`."""
MEL_BINS = 128
"""Audio is a log-mel spectrogram, float32 `[frames, MEL_BINS]`."""
SAMPLE_RATE = 16_000
MOST_SECONDS = 30
FRAMES_PER_SECOND = 100
