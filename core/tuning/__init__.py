"""The autotuner behind `core tune`: finds the fastest configurations of a plan's linear and MoE kernels."""
