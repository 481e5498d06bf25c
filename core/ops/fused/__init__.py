"""The operations as Triton kernels. Each can be captured in a CUDA graph."""
