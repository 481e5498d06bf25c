"""The values of `--tool-call-parser` and `--reasoning-parser` that name no format."""

AUTO = "auto"
"""Detect the format from the chat template. This is the default of both flags."""
NONE = "none"
