"""The autotuner behind `core tune`: finds the fastest tiles of a plan's kernels, and times the backends that fit."""
