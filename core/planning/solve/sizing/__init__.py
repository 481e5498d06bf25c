"""Divides the memory of the device, the host and each pipeline stage. Start at `memory`."""
