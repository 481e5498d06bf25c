"""Multimodal input: turns a request's inline images and audio into embeddings for the prompt's placeholder tokens."""
