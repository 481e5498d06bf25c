"""Gemma 3, and Gemma 3n with its AltUp streams, per-layer embeddings and shared KV."""
