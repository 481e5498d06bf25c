"""The Triton kernels of compressed attention."""
