"""The machine that a plan is for, with its GPUs and libraries. Start at `host`."""
