"""Checks of attention kernels and KV layouts. `paged` has the base class of their cases."""
