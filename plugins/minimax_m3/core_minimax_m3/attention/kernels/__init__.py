"""The Triton kernels of block-sparse attention, in the order in which they run: write, score, select, attend."""
