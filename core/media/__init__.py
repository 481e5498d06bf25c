"""Multimodal input: decodes a request's inline images and audio, and expands their placeholder tokens in the prompt."""
