"""Replaces a loaded model's weights in place, so that CUDA graphs stay valid."""
