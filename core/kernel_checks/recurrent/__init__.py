"""Checks of recurrent kernels. Start at `case`."""
