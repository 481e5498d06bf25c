"""Finds the fastest of the candidates that a Plan's linear and MoE kernels list."""
